"""This module gives the checkpoint layouts validated access to a window of one module's stored tensors."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.file_io import wrap_parse_errors
from distgemm.formats.config_keys import Config
from distgemm.formats.module_config import find_activation_format, find_config_group
from distgemm.formats.quantized import COLUMN_DIM, ROW_DIM, QuantizedTensor
from distgemm.formats.schemes import BLOCK, make_scheme
from distgemm.formats.tensor_ops import slice_rows
from distgemm.int_math import cdiv

ANY_SIZE = -1
ANY_MATRIX = (ANY_SIZE, ANY_SIZE)


class Window(NamedTuple):
    """A window selects the shard of a weight that `read_quantized` reads, and its device.

    Attributes:
        rows: Any contiguous range of the output features. The default is all of them.
        columns: A contiguous range of the input features. The default is all of them. Both ends must be multiples of
            the weight's `scheme.unit`, or the end of the weight. A `desc_act` weight needs all columns.
        device: The device of the result. The default is that of the stored tensors.
        shape: The (out_features, in_features) that the full weight must have. None accepts any shape.
    """

    rows: slice = slice(None)
    columns: slice = slice(None)
    device: torch.device | None = None
    shape: tuple[int, ...] | None = None


class ModuleReader:
    """A module reader validates a module's full tensors, and reads only the 128×128 blocks that cover a window.

    A layout calls `set_weight_shape` as soon as it knows the shape, then `slice_blocks` on each stored matrix, and
    finally `build_weight`. A tensor is identified by its suffix: the part of its key after the module's name.

    Attributes:
        config: The model's `quantization_config`.
        weight_config: compressed-tensors' settings for this module's weight, or {}.
        applied_suffixes: The suffixes of the tensors that `get_tensor` has returned.
        num_rows: The number of rows of the full weight.
        num_columns: The number of columns of the full weight.
        window_rows: The rows that the window selects.
        window_columns: The columns that the window selects.
        block_rows: `window_rows`, extended to block boundaries.
        block_columns: `window_columns`, extended to block boundaries.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], name: str, config: Config, dtype: torch.dtype, window: Window
    ) -> None:
        self.config = config
        self.applied_suffixes: set[str] = set()
        self._tensors = tensors
        self._name = name
        self._dtype = dtype
        self._window = window
        with wrap_parse_errors("its quantization_config is malformed"):
            self._config_group = find_config_group(name, config)

    @property
    def weight_config(self) -> Config:
        return self._config_group.get("weights", {})

    def has_tensor(self, suffix: str) -> bool:
        return self._name + suffix in self._tensors

    def peek_tensor(self, suffix: str) -> Tensor:
        """Return a tensor that exists, without validating it or marking it as applied."""
        return self._tensors[self._name + suffix]

    def get_tensor(self, suffix: str, dtypes: Collection[torch.dtype], shape: Sequence[int] | None) -> Tensor:
        """Validate a tensor, mark it as applied, and return it.

        Args:
            dtypes: The valid dtypes.
            shape: The required shape, which may contain `ANY_SIZE`, or None for any shape. A tensor with one element
                is reshaped to as many dimensions.
        """
        key = self._name + suffix
        if key not in self._tensors:
            raise ValueError(f"{key} is missing")
        tensor = self._tensors[key]
        self.applied_suffixes.add(suffix)
        if shape is None:
            shape = [ANY_SIZE] * tensor.dim()
        actual_shape = [1] * len(shape) if tensor.numel() == 1 else list(tensor.shape)
        has_valid_shape = len(actual_shape) == len(shape) and all(
            expected in (actual, ANY_SIZE) for expected, actual in zip(shape, actual_shape, strict=True)
        )
        if tensor.dtype not in dtypes or not has_valid_shape:
            dtype_text = " or ".join(map(str, dtypes))
            shape_text = ", ".join("any" if size == ANY_SIZE else str(size) for size in shape)
            raise ValueError(f"{key} must be {dtype_text} [{shape_text}], not {tensor.dtype} {list(tensor.shape)}")
        return tensor.reshape(actual_shape)

    def set_weight_shape(self, num_rows: int, num_columns: int) -> None:
        """Check the full weight's shape, and resolve the window against it."""
        expected_shape = self._window.shape
        if expected_shape is not None and expected_shape != (num_rows, num_columns):
            raise ValueError(f"its shape must be {list(expected_shape)}, not {[num_rows, num_columns]}")
        self.num_rows = num_rows
        self.num_columns = num_columns
        self.window_rows = range(num_rows)[self._window.rows]
        self.window_columns = range(num_columns)[self._window.columns]
        self.block_rows = _extend_to_blocks(self.window_rows, num_rows)
        self.block_columns = _extend_to_blocks(self.window_columns, num_columns)

    def slice_blocks(self, matrix: Tensor, rows_per_element: int | None, columns_per_element: int | None) -> Tensor:
        """Return the elements of a stored matrix that cover the window's blocks, on the window's device.

        Args:
            rows_per_element: The number of weight rows that one element covers, or None for all rows.
            columns_per_element: The number of weight columns that one element covers, or None for all columns.
        """
        if rows_per_element:
            matrix = _narrow_to_range(matrix, ROW_DIM, self.block_rows, rows_per_element)
        if columns_per_element:
            matrix = _narrow_to_range(matrix, COLUMN_DIM, self.block_columns, columns_per_element)
        return matrix.to(self._window.device or matrix.device)

    def read_scales(
        self, suffix: str, dtypes: Collection[torch.dtype], rows_per_element: int, columns_per_element: int
    ) -> Tensor:
        """Validate a matrix of scales or zero points, and return its `slice_blocks`."""
        shape = (cdiv(self.num_rows, rows_per_element), cdiv(self.num_columns, columns_per_element))
        return self.slice_blocks(self.get_tensor(suffix, dtypes, shape), rows_per_element, columns_per_element)

    def build_weight(
        self, codes: Tensor, format: str, scaling: str, group_size: int | None = None, **components: Any
    ) -> QuantizedTensor:
        """Pack the codes and components of the window's blocks, and narrow the result to the window."""
        activations = find_activation_format(self._name, self._config_group, self.config, format)
        scheme = make_scheme(format, scaling, group_size, activations)
        unpadded_codes = codes[..., : len(self.block_columns)]
        weight = QuantizedTensor.from_codes(unpadded_codes, scheme, self._dtype, **components)
        if self.window_rows != self.block_rows:
            first_row = self.window_rows.start - self.block_rows.start
            weight = slice_rows(weight, first_row, len(self.window_rows))
        if self.window_columns != self.block_columns:
            first_column = self.window_columns.start - self.block_columns.start
            weight = weight.narrow(COLUMN_DIM, first_column, len(self.window_columns))
        return weight


def _extend_to_blocks(indices: range, size: int) -> range:
    return range(indices.start // BLOCK * BLOCK, min(cdiv(indices.stop, BLOCK) * BLOCK, size))


def _narrow_to_range(matrix: Tensor, dim: int, indices: range, indices_per_element: int) -> Tensor:
    start = indices.start // indices_per_element
    end = cdiv(indices.stop, indices_per_element)
    return matrix.narrow(dim, start, end - start)
