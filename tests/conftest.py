import re
import signal

import pytest
from hypothesis import settings

pytest_plugins = ["distgemm.testing.plugin", "tests.smoke"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored. The ranks would inherit that, and never see a test's Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

ALLOWED_SKIPS = re.compile(r"needs (a|\d+) GPU|the (published times are|shared test data is) not at")


def pytest_addoption(parser):
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a skip, unless it is for a GPU or for data that the repository does not hold",
    )


def apply_strict_skips(report, config):
    """Turn a skip into a failure under --strict-skips, unless its reason is allowed."""
    if config.getoption("strict_skips") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not ALLOWED_SKIPS.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason}, but --strict-skips expects it to run"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return apply_strict_skips((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return apply_strict_skips((yield), collector.config)
