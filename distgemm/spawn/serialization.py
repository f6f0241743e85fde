"""Send functions and their results between processes, by value."""

import io
import marshal
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import torch
from triton.runtime import KernelInterface

from distgemm.runtime.process import reduce_kernel


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle drops the file name, which tracebacks and triton.jit need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, KernelInterface):
            return reduce_kernel(obj)
        return super().reducer_override(obj)


_PICKLE_MODULE = ModuleType(__name__)
vars(_PICKLE_MODULE).update(Pickler=_Pickler)


def dumps(value: Any) -> bytes:
    """Pickle a value, which may be a closure. `torch.save` covers every dtype, and lets `loads` move tensors."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=_PICKLE_MODULE, pickle_protocol=cloudpickle.DEFAULT_PROTOCOL)
    return buffer.getvalue()


def loads(data: bytes, device: str | None = None) -> Any:
    """Unpickle a result of `dumps`, with its tensors on `device` if that is given."""
    return torch.load(io.BytesIO(data), map_location=device, weights_only=False)
