"""Access to torch's private interfaces."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map_only

# `torch.cuda.current_stream()` builds an object, which costs as much as a launch. CPU builds lack the first two.
get_raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0)
get_current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", lambda: 0)
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
# Takes a shape, strides and a dtype, and allocates on the current device. `torch.empty` takes twice as long.
empty_strided_cuda: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
disable_torch_function: Callable[[], Any] = torch._C.DisableTorchFunction
# Takes a tensor subclass, a shape and options, and returns an instance that has no memory.
make_wrapper_subclass: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
# Takes a type, a function and nested containers, and applies the function to each value of that type.
map_arguments_of_type: Callable[..., Any] = tree_map_only


def get_storage_id(tensor: torch.Tensor) -> int:
    """Return an integer that is equal for views of one tensor, even on the meta device."""
    return tensor.untyped_storage()._cdata


def is_view(tensor: torch.Tensor) -> bool:
    """Return whether autograd tracks `tensor` as a view of another."""
    return tensor._is_view()


def concatenate_meshes(meshes: list[DeviceMesh]) -> DeviceMesh:
    """Return the mesh whose dimensions are `meshes`. Raises ValueError unless they were sliced from one mesh."""
    if len(meshes) == 1:
        return meshes[0]
    root_ids = {id(mesh._get_root_mesh()) for mesh in meshes}
    dimension_names = {mesh.mesh_dim_names for mesh in meshes}
    if len(root_ids) > 1 or len(dimension_names) == 1:
        raise ValueError("a layer's groups must be two dimensions of one mesh, such as mesh['ep'] and mesh['tp']")
    return DeviceMesh._concatenate(meshes)


def get_local_tensor(tensor: DTensor) -> torch.Tensor:
    """Return this rank's shard, like `to_local` but with no gradient."""
    return tensor.to_local() if torch.compiler.is_dynamo_compiling() else tensor._local_tensor


def make_dtensor_like(reference: DTensor, local_shard: torch.Tensor) -> DTensor:
    """Wrap `local_shard` with the layout of `reference`. `DTensor.from_local` would compute that layout again."""
    return DTensor.__new__(DTensor, local_shard, reference._spec, requires_grad=False)


def enable_autograd_dispatch() -> Any:
    """Return a context in which a custom operator may differentiate torch's operations."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def remove_storage_offset(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous `tensor` with a storage that starts at its first element, and shares its memory if it can.

    torch 2.11 can neither copy nor pickle a DTensor whose local shard has a storage offset.
    """
    start = tensor.storage_offset() * tensor.itemsize
    if start == 0:
        return tensor
    if start % 16 or not tensor.numel():  # compiled kernels assume that a storage is aligned
        return tensor.clone()
    storage = tensor.untyped_storage()[start : start + tensor.nbytes]  # it keeps the whole storage alive
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
