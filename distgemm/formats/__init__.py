"""This package defines number formats, quantized tensors and checkpoint layouts, in plain torch."""

from distgemm.formats.checkpoints import read_quantized
from distgemm.formats.module_reader import Window
from distgemm.formats.quantization import quantize
from distgemm.formats.quantized import QuantizedTensor, TensorOrQuantized, get_values, to_dense
from distgemm.formats.schemes import BLOCK, FORMATS
from distgemm.formats.serialization import from_state_dict, to_state_dict
from distgemm.formats.tensor_ops import cat, slice_rows, stack, take_rows

__all__ = [
    "BLOCK",
    "FORMATS",
    "QuantizedTensor",
    "TensorOrQuantized",
    "Window",
    "cat",
    "from_state_dict",
    "get_values",
    "quantize",
    "read_quantized",
    "slice_rows",
    "stack",
    "take_rows",
    "to_dense",
    "to_state_dict",
]
