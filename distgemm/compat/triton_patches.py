"""Patches of Triton's compile cache, its shutdown and its interpreter."""

import atexit
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
import wrapt
from triton._C.libtriton import gluon_ir

from distgemm.compat.versions import define_patch

TORCH_FLOAT_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


@define_patch(triton, "<3.8")
def patch_kernel_hash() -> None:
    """Make the hash of a distgemm kernel independent of the kernels that were hashed before it.

    Triton adds a callee's constants to the caller's hash only if the callee is hashed already, so a process that uses
    kernels in another order misses the compile cache. The callee's own hash covers those constants.
    """

    def update_hash(original: Any, finder: Any, args: Any, kwargs: Any) -> None:
        caller_constants = dict(finder.used_global_vals)
        original(*args, **kwargs)
        if finder.name.startswith("distgemm."):
            finder.used_global_vals = caller_constants

    wrapt.wrap_function_wrapper("triton.runtime.jit", "DependenciesFinder._update_hash", update_hash)


@define_patch(triton, ">=3.9")
def patch_exit_leak_report() -> None:
    """Keep nanobind from printing a leak report of some 30 lines when a program exits.

    The methods of Gluon's builder hold Triton objects as default arguments, which outlive the interpreter's shutdown.
    """
    builder_type = gluon_ir.GluonOpBuilder

    @atexit.register
    def delete_builder_methods() -> None:
        for name in list(vars(builder_type)):
            if name.startswith("create_"):
                delattr(builder_type, name)


def patch_interpreter() -> None:
    """Install every patch of the interpreter that this version of Triton needs."""
    _patch_float_conversions()
    _patch_comparison_dtype()
    _cache_device_functions()
    _disable_overflow_checks()
    _cache_types()


@define_patch(triton, ">=3.6")
def _patch_float_conversions() -> None:
    """Convert floats with torch. The interpreter rounds narrow casts wrongly, and multiplies BF16 bits as integers."""
    from triton.runtime import interpreter

    original_dot = interpreter.InterpreterBuilder.create_dot

    def convert_float(data: Any, source: Any, target: Any, rounding: Any = None) -> Any:
        values = torch.from_numpy(data.copy()).view(TORCH_FLOAT_DTYPES[source.name])
        converted = values.to(TORCH_FLOAT_DTYPES[target.name])
        return converted.view(getattr(torch, f"uint{target.primitive_bitwidth}")).numpy()

    def upcast_operand(operand: Any) -> Any:
        if not operand.dtype.is_floating():
            return operand
        data = convert_float(operand.data, operand.dtype, tl.float32)
        return interpreter.TensorHandle(data.view("float32"), tl.float32)

    def create_dot(builder: Any, a: Any, b: Any, *args: Any) -> Any:
        return original_dot(builder, upcast_operand(a), upcast_operand(b), *args)

    interpreter._convert_float = convert_float
    interpreter.InterpreterBuilder.create_dot = create_dot


@define_patch(triton, ">=3.6")
def _patch_comparison_dtype() -> None:
    """Give a comparison's result the dtype int1. It has its operands' dtype, which Triton 3.9 rejects as a mask."""
    from triton.runtime import interpreter

    original_binary_op = interpreter.InterpreterBuilder.binary_op

    def binary_op(*args: Any) -> Any:
        result = original_binary_op(*args)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = binary_op


@define_patch(triton, ">=3.6")
def _cache_device_functions() -> None:
    """Prepare each device function once. The interpreter does so on every call, which takes most of its time."""
    from triton.runtime import interpreter

    @cache
    def prepare_function(function: Any) -> Any:
        interpreter._patch_lang(function.fn)
        return function.rewrite()

    def call_function(function: Any, *args: Any, **kwargs: Any) -> Any:
        return prepare_function(function)(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_function


@define_patch(triton, ">=3.6")
def _disable_overflow_checks() -> None:
    """Stop the interpreter from repeating each integer operation in 64 bits, for an assertion that it then drops."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@define_patch(triton, ">=3.6")
def _cache_types() -> None:
    """Build each type once. The interpreter rebuilds the same few for every value, which takes a third of its time."""
    from triton.runtime import interpreter

    original_block_init = tl.block_type.__init__
    original_tensor_init = tl.tensor.__init__
    original_get_numpy_dtype = interpreter._get_np_dtype
    block_attributes: dict[Any, Any] = {}
    tensor_attributes: dict[str, Any] = {}
    numpy_dtypes: dict[str, Any] = {}

    def init_block_type(block_type: Any, element_type: Any, shape: Any) -> None:
        key = (element_type.name, *map(int, shape))
        if key not in block_attributes:
            original_block_init(block_type, element_type, shape)
            block_attributes[key] = dict(vars(block_type))
        vars(block_type).update(block_attributes[key])

    def init_tensor(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in tensor_attributes:
            original_tensor_init(tensor, None, type)
            tensor_attributes[type.name] = dict(vars(tensor))
        vars(tensor).update(tensor_attributes[type.name], handle=handle)

    def get_numpy_dtype(type: Any) -> Any:
        name = type.scalar.name
        if name not in numpy_dtypes:
            numpy_dtypes[name] = original_get_numpy_dtype(type)
        return numpy_dtypes[name]

    tl.block_type.__init__ = init_block_type
    tl.tensor.__init__ = init_tensor
    interpreter._get_np_dtype = get_numpy_dtype
