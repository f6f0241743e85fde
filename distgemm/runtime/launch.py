"""Launch kernels with little host time.

An operation is written as a *launch builder*: a function `build_*(target, *args)` that validates its arguments,
allocates its outputs with `new_empty`, and returns them with a list of `KernelLaunch`. A builder runs once for each set
of shapes, on meta tensors, so it may take views but must never compute or copy. The result is a `LaunchPlan`, with
which later calls only allocate, set addresses and launch.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from distgemm.compat.torch_api import empty_strided_cuda, get_current_device, get_raw_stream, get_storage_id
from distgemm.compat.triton_api import INTERPRETED
from distgemm.formats import QuantizedTensor
from distgemm.runtime import compiler, driver
from distgemm.runtime.target import INTERPRETER, Target, get_target

MAX_CACHED_PLANS = 4096

LaunchBuilder = Callable[..., tuple[Any, Sequence[Any]]]
LaunchHook = Callable[[], object]


@dataclass(frozen=True)
class KernelLaunch:
    """One launch of a kernel. It is false if its grid is empty.

    With programmatic dependent launch (PDL), a kernel can start before the previous one in its stream has ended. So
    every kernel begins with `ptx.pdl_wait_then_trigger`, or else documents how it depends on the previous kernel.
    """

    kernel: Any
    grid: int  # the number of CTAs
    args: tuple[Any, ...]
    num_warps: int = 4
    num_stages: int = 1  # an upper bound
    maxnreg: int | None = None  # per thread; a limit leaves registers for another kernel on the same SM
    launch_pdl: bool = True
    stream: int | None = None  # replaces the current stream
    cluster_size: int = 1  # CTAs per cluster; Triton compiles the kernel as if there were no cluster
    extra_shared_bytes: int = 0  # dynamic shared memory beyond what Triton allocates

    def __bool__(self) -> bool:
        return self.grid > 0

    def compile(self, arch: int, only_cached: bool = False) -> Any:
        """Compile the kernel with as many of `num_stages` as fit in shared memory.

        Raises:
            ValueError: a single stage does not fit.
            KernelCacheMiss: `only_cached` is set, and no cache holds the kernel.
        """
        args = compiler.lower_args(self.args)
        max_shared_bytes = Target(arch, 1).shared_bytes
        for num_stages in range(self.num_stages, 0, -1):
            options = {
                "num_warps": self.num_warps,
                "maxnreg": self.maxnreg,
                "enable_fp_fusion": True,
                "launch_pdl": self.launch_pdl and arch >= 90,
                "num_stages": num_stages,
            }
            compiled = compiler.compile_kernel(self.kernel, args, arch, options, only_cached)
            shared_bytes = compiled.metadata.shared + self.extra_shared_bytes
            if shared_bytes <= max_shared_bytes:
                return compiled
        raise ValueError(
            f"{compiled.name} needs {shared_bytes} bytes of shared memory, but sm_{arch} has {max_shared_bytes}"
        )

    @property
    def arguments(self) -> list[Any]:
        """The run-time arguments, flattened."""
        return get_runtime_args(self.args)


def get_runtime_args(args: tuple[Any, ...]) -> list[Any]:
    """Flatten `args`, and drop the compile-time constants."""
    leaves = compiler.flatten_args(compiler.lower_args(args))
    return [leaf for _, leaf in leaves if not compiler.is_constant(leaf)]


class LaunchPlan:
    """A builder's launches for one set of shapes, compiled and loaded, for one stream and thread.

    A call has a list of tensors: the arguments' tensors, then the outputs and temporaries that it allocates. Each
    pointer among the kernels' parameters is an index into that list and a byte offset.
    """

    def __init__(
        self, builder: LaunchBuilder, target: Target, args: Sequence[Any], device: torch.device, stream: int
    ) -> None:
        _, tensors = _make_cache_key(args)
        if other_devices := {str(tensor.device) for tensor in tensors if tensor.device != device}:
            raise ValueError(f"x is on {device}, but another argument is on {min(other_devices)}: move it there")
        driver.make_context_current(device.index)
        self._device = device
        self._stream = stream
        self._allocators: list[Callable[[], Tensor]] = []
        self._address_setters: list[tuple[Callable[[int], None], int, int]] = []  # with tensor index and byte offset

        meta_args = [to_meta(arg) for arg in args]
        _, meta_tensors = _make_cache_key(meta_args)
        # For each meta storage: the index of its tensor in a call, and that tensor's address within the storage.
        self._storages = {
            get_storage_id(tensor): (index, tensor.data_ptr()) for index, tensor in enumerate(meta_tensors)
        }
        # The launches are kept, since they own the real tensors whose addresses are fixed.
        outputs, self.launches = builder(target, *meta_args)
        for output in outputs:
            if output is not None:
                self._add_allocation(output, output.shape, output.dtype)
        self._output_indices = [None if output is None else self._locate_tensor(output)[0] for output in outputs]
        self._packed_launches = [self._pack_launch(launch, target) for launch in self.launches if launch]

    def __call__(self, tensors: list[Tensor], launch_hook: LaunchHook | None) -> list[Any]:
        for allocate in self._allocators:
            tensors.append(allocate())
        for set_address, index, offset in self._address_setters:
            set_address(tensors[index].data_ptr() + offset)
        if launch_hook:
            launch_hook()
        for launch in self._packed_launches:
            launch()
        if launch_hook:
            launch_hook()
        return [None if index is None else tensors[index] for index in self._output_indices]

    def _add_allocation(self, meta_tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Make every call allocate a contiguous tensor for the storage of `meta_tensor`."""
        self._storages[get_storage_id(meta_tensor)] = len(self._storages), 0
        strides = torch.empty(shape, device="meta").stride()
        self._allocators.append(partial(empty_strided_cuda, tuple(shape), strides, dtype))

    def _locate_tensor(self, meta_tensor: Tensor) -> tuple[int, int]:
        """Return the index of the call's tensor that `meta_tensor` views, and its byte offset there."""
        storage_id = get_storage_id(meta_tensor)
        if storage_id not in self._storages:  # a temporary
            self._add_allocation(meta_tensor, [meta_tensor.untyped_storage().nbytes()], torch.uint8)
        index, base_address = self._storages[storage_id]
        return index, meta_tensor.data_ptr() - base_address

    def _pack_launch(self, launch: KernelLaunch, target: Target) -> driver.PackedLaunch:
        compiled = launch.compile(target.arch)
        dims = driver.LaunchDims(
            grid=launch.grid,
            cluster_size=launch.cluster_size,
            extra_shared_bytes=launch.extra_shared_bytes,
        )
        stream = launch.stream or self._stream
        packed = driver.PackedLaunch(compiled, self._device.index, dims, stream, launch.arguments)
        for tensor, set_address in packed.address_setters:
            if tensor.is_meta:
                index, offset = self._locate_tensor(tensor)
                self._address_setters.append((set_address, index, offset))
            else:
                set_address(tensor.data_ptr())
        return packed


class _PlanFactory(threading.local):
    """How this thread makes launch plans, and where it caches them. A dry run replaces both for its duration."""

    def __init__(self) -> None:
        self.make: Callable[..., Any] = LaunchPlan
        self.caches: WeakKeyDictionary[LaunchPlanCache, dict[Any, LaunchPlan]] = WeakKeyDictionary()


plan_factory = _PlanFactory()


class LaunchPlanCache(threading.local):
    """Runs launch builders, and caches their plans for each thread."""

    def __init__(self) -> None:
        self._plans: dict[Any, LaunchPlan] = {}
        plan_factory.caches[self] = self._plans

    def run(
        self,
        builder: LaunchBuilder,
        device: torch.device,
        *args: Any,
        launch_hook: LaunchHook | None = None,
        reserved_sms: int = 0,
    ) -> Any:
        """Launch the kernels of `builder(target, *args)` on the current stream of `device`, and return its outputs.

        Args:
            launch_hook: called once everything is loaded and allocated, and again after the last launch.
            reserved_sms: the number of SMs that the builder must leave unused.
        """
        if INTERPRETED:
            return _run_in_interpreter(builder, args)
        device_index = device.index
        if device_index != get_current_device():
            with torch.cuda.device(device_index):
                return self.run(builder, device, *args, launch_hook=launch_hook, reserved_sms=reserved_sms)
        stream = get_raw_stream(device_index)
        key, tensors = _make_cache_key(args, builder, device_index, stream, reserved_sms)
        plan = self._plans.get(key)
        if plan is None:
            if any(map(_is_negative_view, args)):  # no plan is stored under such a key, so every such call gets here
                resolved_args = map(_resolve_negation, args)
                return self.run(builder, device, *resolved_args, launch_hook=launch_hook, reserved_sms=reserved_sms)
            if len(self._plans) >= MAX_CACHED_PLANS:
                self._plans.clear()
            target = get_target(device_index, stream, reserved_sms)
            plan = plan_factory.make(builder, target, args, device, stream)
            self._plans[key] = plan
        return plan(tensors, launch_hook)


run_builder = LaunchPlanCache().run


class _TensorTypes(dict[type, bool]):
    """Caches whether a type is a tensor. `isinstance` goes through the tensor metaclass, which is slower."""

    def __missing__(self, arg_type: type) -> bool:
        self[arg_type] = issubclass(arg_type, Tensor)
        return self[arg_type]


_is_tensor_type = _TensorTypes()


def _make_cache_key(args: Sequence[Any], *context: Any) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Return everything that a plan depends on, and the tensors in `args`."""
    key: list[Any] = [context]
    tensors = []
    for arg in args:
        if _is_tensor_type[type(arg)]:
            key.append((arg.shape, arg.stride(), arg.dtype, arg.get_device(), arg.data_ptr() & 15, arg.is_neg()))
            tensors.append(arg)
        elif type(arg) is QuantizedTensor:
            key.append((arg.layout,))
            tensors += arg.components.values()
        else:
            key.append(arg)
    return tuple(key), tensors


def _is_negative_view(arg: Any) -> bool:
    """Return whether this is a tensor such as `z.conj().imag`, whose sign is a flag that kernels do not see."""
    return isinstance(arg, Tensor) and arg.is_neg()


def _resolve_negation(arg: Any) -> Any:
    return arg.resolve_neg() if _is_negative_view(arg) else arg


def to_meta(arg: Any) -> Any:
    """Return a meta tensor with the layout and 16-byte alignment of `arg`. Other arguments are returned unchanged."""
    if isinstance(arg, QuantizedTensor):
        return arg.map(to_meta)
    if not isinstance(arg, Tensor):
        return arg
    storage_elements = arg.untyped_storage().nbytes() // arg.itemsize + 16
    storage_offset = (arg.data_ptr() & 15) // arg.itemsize
    storage = torch.empty(storage_elements, dtype=arg.dtype, device="meta")
    return storage.as_strided(arg.shape, arg.stride(), storage_offset)


def _run_in_interpreter(builder: LaunchBuilder, args: Sequence[Any]) -> Any:
    outputs, launches = builder(INTERPRETER, *map(_resolve_negation, args))
    for launch in launches:
        launch.kernel[(launch.grid,)](*compiler.lower_args(launch.args))
    return outputs
