"""`pytest --smoke` runs the few GPU tests in smoke.txt, and fails unless they launch every kernel and kernel struct."""

import ast
import functools
import importlib
import inspect
import json
import pkgutil
import tempfile
import weakref
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

import pytest
import wrapt
from triton.runtime.jit import KernelInterface

import distgemm
from distgemm.kernels.struct import KernelStruct
from distgemm.runtime.launch import LaunchPlan

from .kernels.comm_kernel_registry import iter_structs

SELECTION_PATH = Path(__file__).with_name("smoke.txt")
# These need an NVSwitch or a Blackwell GPU.
UNAVAILABLE_ON_ONE_HOPPER_GPU = {"NvlsReducer", "MxOperands"}
# A group launches this before any test is logged. The selection has a test that fails unless the probe succeeded.
LAUNCHED_AT_STARTUP = {"probe_peers_kernel"}

# Both are per process, and are cleared after each test. A plan must not be kept alive, since it holds a workspace.
_launched_plans = weakref.WeakSet()
_launched_names = set()


def pytest_addoption(parser):
    parser.addoption("--smoke", action="store_true", help="run the GPU tests that together launch every kernel")
    parser.addoption("--kernel-log", type=Path, metavar="FILE", help="append the kernels that each GPU test launches")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.option.kernel_log = config.workerinput["kernel_log"]
    elif config.option.smoke and not config.option.kernel_log:
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        config.option.kernel_log = Path(directory.name) / "kernels.jsonl"


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    log_path = node.config.option.kernel_log
    node.workerinput["kernel_log"] = log_path and str(log_path)


def pytest_collection_modifyitems(config, items):
    if config.option.smoke:
        selected = set(SELECTION_PATH.read_text("utf-8").splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in selected])
        items[:] = [item for item in items if item.nodeid in selected]


def pytest_runtest_setup(item):
    log_path = item.config.option.kernel_log
    if log_path and item.get_closest_marker("ranks"):
        logged_test = functools.partial(run_and_log, item.obj, item.nodeid, log_path)
        item.obj = functools.update_wrapper(logged_test, item.obj)


def pytest_sessionfinish(session):
    config = session.config
    if not config.option.smoke or hasattr(config, "workerinput"):
        return
    if missing := find_missing_kernels(config.option.kernel_log):
        config.get_terminal_writer().line(f"\nno test in {SELECTION_PATH.name} launched {', '.join(missing)}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def run_and_log(test, test_id, log_path, /, **arguments):
    """Run a test on one rank, and append the names of what it launched to `log_path`."""
    _record_launches()
    test(**arguments)
    names = _launched_names.copy()
    _launched_plans.clear()
    _launched_names.difference_update(names)
    with open(log_path, "a", encoding="utf-8") as log:
        log.write(json.dumps({"test": test_id, "names": sorted(names)}) + "\n")


@functools.cache
def _record_launches():
    def record_launch(original, plan, args, kwargs):
        if plan not in _launched_plans:
            _launched_plans.add(plan)
            _launched_names.update(_get_launched_names(plan))
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(LaunchPlan, "__call__", record_launch)


def _get_launched_names(plan):
    launches = [launch for launch in plan.launches if launch]
    structs = [struct for launch in launches for struct in iter_structs(launch.args)]
    struct_names = {base.__name__ for struct in structs for base in type(struct).__mro__}
    return struct_names | {get_kernel_name(launch.kernel) for launch in launches}


def get_kernel_name(kernel):
    return f"{kernel.__module__}.{kernel.__name__}"


def get_defined_names():
    """Return the names of the package's kernel structs, and of its kernels: the jit functions that host code uses."""
    kernels = set()
    for module_info in pkgutil.walk_packages(distgemm.__path__, "distgemm."):
        if not module_info.name.endswith("__main__"):
            module = importlib.import_module(module_info.name)
            kernels.update(_get_referenced_kernels(module, ast.parse(inspect.getsource(module))))
    return {get_kernel_name(kernel) for kernel in kernels} | set(_get_subclass_names(KernelStruct))


def _get_referenced_kernels(module, node):
    """Yield the jit functions that a module names outside of device code."""
    if any(ast.unparse(decorator).endswith(".jit") for decorator in getattr(node, "decorator_list", ())):
        return
    if isinstance(node, ast.Name | ast.Attribute):
        with suppress(AttributeError):
            if isinstance(value := attrgetter(ast.unparse(node))(module), KernelInterface):
                yield value
    for child in ast.iter_child_nodes(node):
        yield from _get_referenced_kernels(module, child)


def _get_subclass_names(base):
    for subclass in base.__subclasses__():
        if subclass.__module__.startswith("distgemm."):
            yield subclass.__name__
            yield from _get_subclass_names(subclass)


def find_missing_kernels(log_path):
    lines = log_path.read_text("utf-8").splitlines() if log_path.exists() else []
    launched = {name for line in lines for name in json.loads(line)["names"]}
    return sorted(get_defined_names() - launched - LAUNCHED_AT_STARTUP - UNAVAILABLE_ON_ONE_HOPPER_GPU)
