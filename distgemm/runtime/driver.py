"""Load and launch compiled kernels through the CUDA driver.

Triton's own launcher rebuilds every argument on each call, and needs a C compiler. Here a launch keeps its parameters
packed, and a call changes only the addresses.
"""

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from cuda.bindings import driver as cu
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

TENSOR_MAP_BYTES = 128  # also its alignment
NUM_SCRATCH_PARAMS = 2  # pointers that Triton appends to every kernel's parameters, and that ours never use
DEFAULT_L2_PROMOTION_BYTES = 128
L2_PROMOTIONS = {
    128: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}

module_load_lock = threading.Lock()  # no kernel is loaded while another thread holds it


class LaunchDims(NamedTuple):
    """The launch attributes that are not fixed by compilation."""

    grid: int
    cluster_size: int
    extra_shared_bytes: int


@dataclass
class TmaDescriptor(TensorDescriptor):
    """A TMA descriptor with options that Triton's own lacks."""

    # (dimension, size): the box covers only the first `size` elements of the block along `dimension`.
    box_override: tuple[int, int] | None = None
    # The bytes of a row that L2 requests at a time. Device memory serves 256 faster.
    l2_promotion_bytes: int = DEFAULT_L2_PROMOTION_BYTES


def call_driver(function: Callable[..., Any], *args: Any) -> Any:
    """Call a driver function, and return its results without the status. Raises RuntimeError if it fails."""
    status, *values = function(*args)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def make_context_current(device_index: int) -> None:
    """Give this thread the device's primary context, if it has none. A new thread, such as autograd's, has none."""
    if not int(call_driver(cu.cuCtxGetCurrent)):
        call_driver(cu.cuCtxSetCurrent, call_driver(cu.cuDevicePrimaryCtxRetain, device_index))


def get_box_bytes(descriptor: TensorDescriptor) -> int:
    """Return the bytes that one TMA load moves."""
    return math.prod(_apply_box_override(descriptor.block_shape, descriptor)) * descriptor.base.itemsize


def flatten_kernel_params(arguments: Sequence[Any]) -> Iterator[Any]:
    """Yield a kernel's parameters as Triton lays them out: a descriptor is followed by its shape and strides."""
    for argument in arguments:
        yield argument
        if isinstance(argument, TensorDescriptor):
            yield from argument.shape
            yield from argument.strides
    yield from [0] * NUM_SCRATCH_PARAMS


class PackedLaunch:
    """One thread's launch of a kernel on the current device, always on the same stream.

    Attributes:
        address_setters: each tensor among the parameters, with the function that sets its address.
    """

    def __init__(
        self, compiled: Any, device_index: int, dims: LaunchDims, stream: int, arguments: Sequence[Any]
    ) -> None:
        self._function = _load_kernel(compiled, device_index, dims.extra_shared_bytes)
        self._config = _make_launch_config(compiled.metadata, dims, stream)

        # The driver takes an array of pointers to parameters. Each parameter gets a slot that fits a tensor map.
        params = list(flatten_kernel_params(arguments))
        self._param_buffer = ctypes.create_string_buffer(TENSOR_MAP_BYTES * (len(params) + 1))
        first_slot = (ctypes.addressof(self._param_buffer) // TENSOR_MAP_BYTES + 1) * TENSOR_MAP_BYTES
        slots = [first_slot + index * TENSOR_MAP_BYTES for index in range(len(params))]
        self._param_pointers = (ctypes.c_uint64 * len(params))(*slots)
        self._param_pointers_address = ctypes.addressof(self._param_pointers)

        self.address_setters: list[tuple[Tensor, Callable[[int], None]]] = []
        descriptor_metadata = iter(compiled.metadata.tensordesc_meta)
        for slot, param in zip(slots, params, strict=True):
            if isinstance(param, TensorDescriptor):
                tensor_map = _TensorMap(slot, param, next(descriptor_metadata))
                self.address_setters.append((param.base, tensor_map.set_address))
            elif isinstance(param, Tensor):
                pointer = ctypes.c_uint64.from_address(slot)
                self.address_setters.append((param, partial(setattr, pointer, "value")))
            else:
                ctypes.memmove(slot, struct.pack("<f4x" if isinstance(param, float) else "<q", param), 8)

    def __call__(self) -> None:
        (status,) = cu.cuLaunchKernelEx(self._config, self._function, self._param_pointers_address, 0)
        if status:
            raise RuntimeError(f"cuLaunchKernelEx failed with {status.name}")


@cache
def _load_kernel(compiled: Any, device_index: int, extra_shared_bytes: int) -> Any:
    """Load a kernel into the current context. `device_index` only keys the cache."""
    with module_load_lock:
        module = call_driver(cu.cuModuleLoadData, compiled.kernel)
        function = call_driver(cu.cuModuleGetFunction, module, compiled.name.encode())
    attributes = cu.CUfunction_attribute
    shared_bytes = _get_shared_bytes(compiled.metadata, extra_shared_bytes)
    call_driver(
        cu.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes
    )
    # Two kernels share an SM only if they split its L1 cache and shared memory in the same way.
    call_driver(cu.cuFuncSetAttribute, function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    return function


def _get_shared_bytes(metadata: Any, extra_shared_bytes: int) -> int:
    """Return the dynamic shared memory of a launch. The extra bytes start at a multiple of 16."""
    padding = -metadata.shared % 16 if extra_shared_bytes else 0
    return metadata.shared + padding + extra_shared_bytes


def _make_launch_config(metadata: Any, dims: LaunchDims, stream: int) -> Any:
    attributes = []
    if metadata.launch_pdl:
        pdl = cu.CUlaunchAttribute()
        pdl.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        attributes.append(pdl)
    if dims.cluster_size > 1:
        cluster = cu.CUlaunchAttribute()
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = dims.cluster_size
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
        attributes.append(cluster)

    config = cu.CUlaunchConfig()
    config.gridDimX = dims.grid
    config.gridDimY = config.gridDimZ = 1
    config.blockDimX = 32 * metadata.num_warps
    config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = _get_shared_bytes(metadata, dims.extra_shared_bytes)
    config.hStream = cu.CUstream(stream)
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _apply_box_override(box: Sequence[int], descriptor: TensorDescriptor) -> list[int]:
    box = list(box)
    if isinstance(descriptor, TmaDescriptor) and descriptor.box_override:
        dimension, size = descriptor.box_override
        box[dimension] = size
    return box


class _TensorMap:
    """A CUtensorMap in a parameter slot. `metadata` holds the box and the swizzle that the compiler chose."""

    def __init__(self, slot: int, descriptor: TensorDescriptor, metadata: dict[str, Any]) -> None:
        self._slot = slot
        self._descriptor = descriptor
        self._metadata = metadata
        self._tensor_map = cu.CUtensorMap(_ptr=slot)
        self._address = 0  # not yet encoded

    def set_address(self, address: int) -> None:
        if not self._address:
            self._encode(address)
        elif address != self._address and cu.cuTensorMapReplaceAddress(self._tensor_map, address)[0]:
            raise RuntimeError(f"cuTensorMapReplaceAddress rejected the address {address:#x}")
        self._address = address

    def _encode(self, address: int) -> None:
        descriptor = self._descriptor
        itemsize = descriptor.base.itemsize
        # The driver lists the innermost dimension first.
        shape = descriptor.shape[::-1]
        byte_strides = [stride * itemsize for stride in descriptor.strides[::-1]]
        box = _apply_box_override(self._metadata["block_size"], descriptor)[::-1]
        has_options = isinstance(descriptor, TmaDescriptor)
        l2_promotion_bytes = descriptor.l2_promotion_bytes if has_options else DEFAULT_L2_PROMOTION_BYTES
        encoded = call_driver(
            cu.cuTensorMapEncodeTiled,
            cu.CUtensorMapDataType(itemsize.bit_length() - 1),  # the unsigned integer of that size
            len(shape),
            address,
            list(map(cu.cuuint64_t, shape)),
            list(map(cu.cuuint64_t, byte_strides[1:])),
            list(map(cu.cuuint32_t, box)),
            [cu.cuuint32_t(1)] * len(shape),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle(self._metadata["swizzle"]),
            L2_PROMOTIONS[l2_promotion_bytes],
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        ctypes.memmove(self._slot, encoded.getPtr(), TENSOR_MAP_BYTES)

        # Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. CUTLASS and Triton clear it too.
        max_byte_offset = sum((size - 1) * stride for size, stride in zip(shape, byte_strides, strict=True))
        if max_byte_offset + 1 < 2**17 and call_driver(cu.cuDriverGetVersion) <= 13010:
            ctypes.c_uint64.from_address(self._slot + 8).value &= ~(1 << 21)
