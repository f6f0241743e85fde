"""Find the kernels and kernel structs that communicate, so that tests can require coverage of each."""

import ast
import importlib
import inspect
import pkgutil

from distgemm import kernels
from distgemm.kernels.comm.bulk import overlapped_recv_kernel
from distgemm.kernels.comm.low_latency import ll_collective_kernel
from distgemm.kernels.comm.signal_pad import DeviceComm
from distgemm.kernels.struct import KernelStruct


def _parse_definitions():
    """Return the top-level functions and classes of every module of device code, in any subpackage."""
    definitions = {}
    for module_info in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        tree = ast.parse(inspect.getsource(importlib.import_module(module_info.name)))
        definitions[module_info.name] = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return definitions


def find_mainloop_modules():
    """Return the modules that define a GEMM main loop. Each may be given structs that communicate."""
    definitions = _parse_definitions()
    return {name for name, nodes in definitions.items() if any(node.name.endswith("gemm_kernel") for node in nodes)}


def find_defined_names():
    """Return the names of the kernels that take a DeviceComm, and of the structs that hold or take one."""
    definitions = [node for nodes in _parse_definitions().values() for node in nodes]
    callees = [node.func for definition in definitions for node in ast.walk(definition) if isinstance(node, ast.Call)]
    device_functions = {callee.id for callee in callees if isinstance(callee, ast.Name)}
    names = set()
    for definition in definitions:
        referenced = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        is_struct_or_kernel = isinstance(definition, ast.ClassDef) or definition.name not in device_functions
        if DeviceComm.__name__ in referenced and is_struct_or_kernel:
            names.add(definition.name)
    return names - {DeviceComm.__name__}


def iter_structs(value):
    """Yield the kernel structs in a launch's arguments, at any depth."""
    if isinstance(value, KernelStruct):
        yield value
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for member in value:
            yield from iter_structs(member)


def get_used_names(launch):
    """Return the names of a launch's kernel and structs, or none if it has no DeviceComm.

    A struct whose optional `comm` is None does not count.
    """
    structs = list(iter_structs(launch.args))
    if not any(isinstance(struct, DeviceComm) for struct in structs):
        return set()
    struct_names = {type(struct).__name__ for struct in structs if vars(struct).get("comm", True)}
    return {launch.kernel.__name__, *struct_names}


def get_argument(launch, name):
    """Return the launch's argument for the kernel parameter `name`, or None if the kernel has no such parameter."""
    return dict(zip(launch.kernel.arg_names, launch.args, strict=True)).get(name)


def overlaps_previous(launch):
    """Return whether some of the launch's CTAs start work before the previous kernel has ended."""
    if launch.kernel is ll_collective_kernel:
        return get_argument(launch, "source") is None
    return launch.kernel is overlapped_recv_kernel or bool(get_argument(launch, "overlap_previous"))
