"""This pytest plugin runs a test marked `@pytest.mark.ranks(4)` on four ranks, and passes it their `group`."""

import functools
import inspect
from argparse import ArgumentTypeError
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal
from unittest import SkipTest

import pytest

from distgemm.comm.bootstrap.process_group import is_launched
from distgemm.comm.group import Group
from distgemm.spawn.external_ranks import ExternalRanks, get_external_ranks
from distgemm.spawn.modes import DEFAULT_TIMEOUT, MODES, REAL_MODES, ModeError, RankConfig, get_unsupported_reason
from distgemm.spawn.outcome import RankError
from distgemm.spawn.pool import close_pools
from distgemm.spawn.run import run_setup

_EXTERNAL_RANKS = pytest.StashKey[ExternalRanks]()  # set only under a launcher


def pytest_addoption(parser: pytest.Parser) -> None:
    options = parser.getgroup("distgemm", "tests on several ranks")
    options.addoption(
        "--rank-mode",
        action="extend",
        type=_parse_modes,
        metavar="MODE[,MODE]",
        help=f"run marked tests in these modes: {', '.join(MODES)} (default: the best that each test allows)",
    )
    options.addoption(
        "--ranks", type=_parse_world_sizes, metavar="N[,N]", help="rank counts for the tests that list several"
    )
    options.addoption(
        "--rank-timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help="timeout for each marked test"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(*counts, modes=, interpret=, env=, timeout=): run the test on several ranks, with a `group`"
    )
    for mode in config.getoption("rank_mode") or ():
        if get_unsupported_reason(mode, 1):
            raise pytest.UsageError(f"--rank-mode {mode} needs a GPU, and this machine has none")


def pytest_sessionstart(session: pytest.Session) -> None:
    if is_launched():
        session.config.stash[_EXTERNAL_RANKS] = get_external_ranks()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Parametrize `group` with a marked test's rank configurations, or with None if this machine supports none.

    Each rank later replaces the configuration with its real group.
    """
    marker = metafunc.definition.get_closest_marker("ranks")
    if marker is None:
        return
    try:
        rank_configs = list(dict.fromkeys(_generate_rank_configs(metafunc.config, *marker.args, **marker.kwargs)))
    except (TypeError, ValueError) as error:
        pytest.fail(f"{metafunc.definition.nodeid}: invalid ranks marker: {error}", pytrace=False)
    metafunc.parametrize("group", rank_configs or [None], ids=str)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Deselect marked tests that have no rank configuration, and sort the others so that they reuse processes."""
    unmarked_items = []
    deselected_items = []
    rank_configs = {}
    for item in items:
        rank_config = _get_rank_config(item)
        if not item.get_closest_marker("ranks"):
            unmarked_items.append(item)
        elif rank_config is None:
            deselected_items.append(item)
        else:
            rank_configs[item] = rank_config
    config.hook.pytest_deselected(items=deselected_items)
    items[:] = unmarked_items + sorted(rank_configs, key=rank_configs.__getitem__)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run a marked test's body on its ranks. Returning None leaves any other test to pytest."""
    rank_config = _get_rank_config(pyfuncitem)
    if rank_config is None:
        return None
    parameter_names = inspect.signature(pyfuncitem.obj).parameters.keys() - {"group"}
    arguments = {name: value for name, value in pyfuncitem.funcargs.items() if name in parameter_names}
    try:
        xfail_reasons = run_setup(functools.partial(_run_test, pyfuncitem.obj, arguments), rank_config)
    except RankError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    for reason in xfail_reasons:
        if reason is not None:
            pytest.xfail(reason)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Skip a test whose ranks are unavailable or skipped it, and end the session if a launched rank has hung."""
    try:
        return (yield)
    except (ModeError, SkipTest) as error:
        raise pytest.skip.Exception(str(error), _use_item_location=True) from None
    finally:
        external_ranks = item.config.stash.get(_EXTERNAL_RANKS, None)
        if external_ranks and external_ranks.is_hung:
            item.session.shouldfail = "a launched rank has hung, and cannot be replaced"


def pytest_sessionfinish(session: pytest.Session) -> None:
    close_pools()
    external_ranks = session.config.stash.get(_EXTERNAL_RANKS, None)
    if external_ranks:  # an unmarked test may have failed in only one process
        session.exitstatus = max(external_ranks.gather(int(session.exitstatus)))


def _generate_rank_configs(
    config: pytest.Config,
    *world_sizes: int,
    modes: Sequence[str] = REAL_MODES,
    interpret: bool | Literal["both"] = False,
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Iterator[RankConfig]:
    """Yield the configurations in which to run a test. The parameters after `config` are those of the marker."""
    if not world_sizes:
        raise ValueError("it needs a rank count, as in ranks(2)")
    unknown_modes = set(modes) - set(MODES)
    if unknown_modes:
        raise ValueError(f"modes must be a tuple drawn from {MODES}; got {sorted(unknown_modes)}")
    if interpret not in (False, True, "both"):
        raise ValueError(f"interpret must be True, False or 'both'; got {interpret!r}")

    external_ranks = config.stash.get(_EXTERNAL_RANKS, None)
    if len(world_sizes) > 1:  # a test that lists several sizes accepts any
        requested_sizes = (external_ranks.group.size,) if external_ranks else config.getoption("ranks")
        world_sizes = requested_sizes or world_sizes
    variables = tuple(sorted((env or {}).items()))
    timeout = timeout or config.getoption("rank_timeout")
    cpu_interpret_values = [False, True] if interpret == "both" else [bool(interpret)]

    for world_size in world_sizes:
        default_modes = _get_default_modes(modes, world_size, external_ranks)
        for mode in config.getoption("rank_mode") or default_modes:
            interpret_values = cpu_interpret_values if mode == "cpu" else [False]
            for interpreted in interpret_values:
                rank_config = RankConfig(
                    mode=mode, ranks=world_size, interpret=interpreted, env=variables, timeout=timeout
                )
                if mode in modes and _matches_launch(rank_config, external_ranks):
                    yield rank_config


def _get_default_modes(
    allowed_modes: Sequence[str], world_size: int, external_ranks: ExternalRanks | None
) -> list[str]:
    """Return the launched ranks' mode, or else the first allowed mode that this machine supports, if there is one."""
    if external_ranks:
        return [external_ranks.group.mode]
    supported_modes = [mode for mode in MODES if mode in allowed_modes and not get_unsupported_reason(mode, world_size)]
    return supported_modes[:1]


def _matches_launch(rank_config: RankConfig, external_ranks: ExternalRanks | None) -> bool:
    """Return whether the launched ranks can run `rank_config`. Without a launcher, any configuration matches."""
    if not external_ranks:
        return True
    if rank_config.interpret != external_ranks.interpreted:
        return False
    return not external_ranks.get_unsupported_reason(rank_config)


def _get_rank_config(item: pytest.Item) -> RankConfig | None:
    parameter = item.callspec.params.get("group") if hasattr(item, "callspec") else None
    return parameter if isinstance(parameter, RankConfig) else None


def _run_test(test: Callable[..., object], arguments: dict[str, Any], group: Group) -> str | None:
    """Run `test` on one rank. Return the reason if it calls `pytest.xfail`, and otherwise None."""
    try:
        test(group=group, **arguments)
    except pytest.skip.Exception as skip:
        raise SkipTest(skip.msg or "") from None
    except pytest.xfail.Exception as xfail:
        return xfail.msg or ""
    return None


def _parse_modes(text: str) -> list[str]:
    modes = text.split(",")
    if set(modes) - set(MODES):
        raise ArgumentTypeError(f"choose from {', '.join(MODES)}; got {text!r}")
    return modes


def _parse_world_sizes(text: str) -> list[int]:
    fields = text.split(",")
    if not all(field.isdecimal() and int(field) > 0 for field in fields):
        raise ArgumentTypeError(f"expected positive integers, as in 2,4; got {text!r}")
    return [int(field) for field in fields]
