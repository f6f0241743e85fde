"""This module defines `QuantizedTensor`: a matrix, or a stack of expert matrices, stored as codes and scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.formats import packing
from distgemm.formats.dtypes import INT4_ZERO, decode_scales
from distgemm.formats.schemes import BLOCK, FLOAT_DTYPES, FORMATS, PACK_COLUMNS, Scheme, make_scheme

COMPONENTS = ("values", "extra", "scales", "zeros", "row_scales", "permutation")
OPTIONAL_COMPONENTS = ("zeros", "permutation")
ROW_DIM = -2
COLUMN_DIM = -1

# A layout is a string because a string caches its hash, whereas a tuple is hashed again on every lookup.
_cached_repr = lru_cache(4096)(repr)


class ComponentSpec(NamedTuple):
    """A component spec gives the required shape and the valid dtypes of one component tensor."""

    shape: tuple[int, ...]
    dtypes: Sequence[torch.dtype]


# Pickled weights store this class's import path and the order of its fields, so neither may change.
@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A quantized tensor is an immutable matrix [rows, columns], or a stack [experts, rows, columns], in few bits.

    It represents `(codes - zeros) * scales * row_scales`, in `dtype`. Create one with `quantize`, `read_quantized` or
    `from_state_dict`. `docs/formats.md` gives the layout of each component tensor.

    Attributes:
        scheme: The format, the scaling, the group size and the activation format.
        dtype: The dtype of the represented values.
        columns: The number of columns, without padding.
        values: The 8-bit codes, the low four bits of smaller codes, or the kept values of a sparse weight.
        extra: The high two bits of 6-bit codes, or the 2-bit indices of a sparse weight's values.
        scales: One scale per tensor, row, group or block. None for a sparse weight.
        zeros: INT4's zero points, with the shape of `scales`. None means that every zero point is 8.
        row_scales: NVFP4's second-level FP32 scales, [..., rows, 1].
        permutation: For GPTQ's `desc_act`, int32 [columns]: the column of x that each stored column multiplies.

    Raises:
        ValueError: A component is missing or unexpected, or has the wrong shape, dtype or device.
    """

    scheme: Scheme
    dtype: torch.dtype
    columns: int
    values: Tensor
    extra: Tensor | None = None
    scales: Tensor | None = None
    zeros: Tensor | None = None
    row_scales: Tensor | None = None
    permutation: Tensor | None = None
    requires_grad = False

    def __post_init__(self) -> None:
        if self.values.dim() not in (2, 3):
            raise ValueError(f"values must be a matrix or a stack of matrices, not {list(self.values.shape)}")
        specs = self.get_component_specs(self.scheme, self.shape)
        components = self.components
        device = self.device
        for name in COMPONENTS:
            spec = specs.get(name)
            component = components.get(name)
            if component is None:
                is_valid = spec is None or name in OPTIONAL_COMPONENTS
            elif spec is None:
                is_valid = False
            else:
                is_valid = component.shape == spec.shape and component.dtype in spec.dtypes
                is_valid = is_valid and component.device == device
            if not is_valid:
                raise self._make_component_error(name, spec, component)

    def _make_component_error(self, name: str, spec: ComponentSpec | None, component: Tensor | None) -> ValueError:
        expected = "None"
        if spec is not None:
            expected = f"{' or '.join(map(str, spec.dtypes))} {list(spec.shape)} on {self.device}"
        actual = "None"
        if component is not None:
            actual = f"{component.dtype} {list(component.shape)} on {component.device}"
        return ValueError(f"the {name} of {self} must be {expected}, not {actual}")

    @staticmethod
    def get_component_specs(scheme: Scheme, shape: Sequence[int]) -> dict[str, ComponentSpec]:
        """Return the spec of each component that a tensor of this scheme and shape may have, by name."""
        element_type = scheme.element_type
        *expert_dims, rows, columns = shape
        leading_dims = (*expert_dims, rows)
        padded_columns = columns + -columns % PACK_COLUMNS
        if element_type is None:
            return {
                "values": ComponentSpec((*leading_dims, padded_columns // 2), FLOAT_DTYPES),
                "extra": ComponentSpec((*leading_dims, padded_columns // 8), [torch.uint8]),
            }

        row_bytes = padded_columns if element_type.bits == 8 else padded_columns // 2
        scale_shape = (*expert_dims, *scheme.get_scale_shape(rows, columns))
        scale_dtypes = FORMATS[scheme.format].scale_dtypes if scheme.group else (torch.float32,)
        specs = {}
        if not expert_dims:
            specs["permutation"] = ComponentSpec((columns,), [torch.int32])
        specs["values"] = ComponentSpec((*leading_dims, row_bytes), [element_type.dtype])
        specs["scales"] = ComponentSpec(scale_shape, scale_dtypes)
        if element_type.bits == 6:
            specs["extra"] = ComponentSpec((*leading_dims, padded_columns // 4), [torch.uint8])
        if scheme.format == "int4":
            specs["zeros"] = ComponentSpec(scale_shape, [torch.uint8])
        if scheme.format == "nvfp4":
            specs["row_scales"] = ComponentSpec((*leading_dims, 1), [torch.float32])
        return specs

    @classmethod
    def from_codes(cls, codes: Tensor, scheme: Scheme, dtype: torch.dtype, **components: Any) -> "QuantizedTensor":
        """Interleave and pack codes into a new tensor.

        Args:
            codes: [..., rows, columns], with one byte per code.
            scheme: Any scheme except a sparse one.
            dtype: The dtype of the represented values.
            **components: `scales`, and `zeros`, `row_scales` or `permutation` if the scheme has them. They are copied.
        """
        element_type = scheme.element_type
        assert element_type
        interleaved = packing.interleave_codes(codes.view(torch.uint8), scheme.order)
        if element_type.bits == 8:
            values = interleaved.view(element_type.dtype)
        else:
            values = packing.pack_codes(interleaved & 0xF, 4)
        extra = packing.pack_codes(interleaved >> 4, 2) if element_type.bits == 6 else None
        return cls(scheme, dtype, codes.shape[-1], values, extra, **components).clone()

    @classmethod
    def from_components_unchecked(
        cls, components: dict[str, Tensor], scheme: Scheme, dtype: torch.dtype, columns: int
    ) -> "QuantizedTensor":
        """Wrap the components of a valid tensor. Validating them again would take longer than a kernel launch."""
        tensor = object.__new__(cls)
        vars(tensor).update(components, components=components, scheme=scheme, dtype=dtype, columns=columns)
        return tensor

    @cached_property
    def components(self) -> dict[str, Tensor]:
        """Return the component tensors that are not None, by name."""
        return {name: component for name in COMPONENTS if (component := getattr(self, name)) is not None}

    @cached_property
    def shape(self) -> torch.Size:
        """Return the represented shape: [rows, columns] or [experts, rows, columns]."""
        return torch.Size((*self.values.shape[:-1], self.columns))

    @cached_property
    def layout(self) -> str:
        """Return a cache key of everything that kernel selection depends on, including strides and alignment."""
        component_layouts = [
            (name, component.shape, component.stride(), component.dtype, component.data_ptr() & 15)
            for name, component in self.components.items()
        ]
        return _cached_repr((self.scheme, self.dtype, self.columns, self.device, *component_layouts))

    @property
    def device(self) -> torch.device:
        """Return the device of the components."""
        return self.values.device

    @property
    def format(self) -> str:
        """Return the format's name, such as "int4"."""
        return self.scheme.format

    @property
    def nbytes(self) -> int:
        """Return the total size of the components in bytes."""
        return sum(component.nbytes for component in self.components.values())

    def numel(self) -> int:
        """Return the number of represented values."""
        return self.shape.numel()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the fields, since the cached `layout` may not describe a copy."""
        return QuantizedTensor, tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        group = f" of {self.scheme.group}" if self.scheme.group else ""
        return f"QuantizedTensor({self.format} {list(self.shape)}, {self.scheme.scaling} scaling{group})"

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Return a tensor whose components are the results of `function` on this tensor's components.

        Raises:
            ValueError: The results are not the components of a valid tensor with the same scheme and columns.
        """
        components: Any = {name: function(component) for name, component in self.components.items()}
        return replace(self, **components)

    def clone(self) -> "QuantizedTensor":
        """Return a copy with the strides that the kernels read fastest.

        The rows of codes are aligned for TMA. A packed weight's scales and zero points are group-major.
        """
        components: Any = {}
        for name, component in self.components.items():
            if name in ("scales", "zeros") and self.scheme.is_packed:
                components[name] = packing.align_rows(component.mT).mT
            elif name in ("values", "extra"):
                components[name] = packing.align_rows(component)
            else:
                components[name] = component.clone(memory_format=torch.contiguous_format)
        return replace(self, **components)

    def to(self, device: torch.device | str) -> "QuantizedTensor":
        """Return a copy on `device`, or this tensor if it is there already."""
        moved = self.map(lambda component: component.to(device))
        return self if moved.values is self.values else moved.clone()

    def with_activations(self, activations: str | None) -> "QuantizedTensor":
        """Return a tensor that shares this one's memory and has another activation format.

        Args:
            activations: The format that a GEMM quantizes x to, or None to leave x unquantized.

        Raises:
            ValueError: This tensor's format does not support `activations`.
        """
        scheme = make_scheme(self.scheme.format, self.scheme.scaling, self.scheme.group, activations)
        return replace(self, scheme=scheme)

    def get_codes(self) -> Tensor:
        """Return the unpacked and deinterleaved codes, as uint8 of this shape. `permutation` is not applied."""
        codes = self.values.view(torch.uint8)
        if self.scheme.element_type and self.scheme.element_type.bits < 8:
            codes = packing.unpack_codes(codes, 4)
            if self.extra is not None:
                codes = codes | (packing.unpack_codes(self.extra, 2) << 4)
        return packing.deinterleave_codes(codes, self.scheme.order)[..., : self.columns]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the represented values as a dense tensor of this shape, with the columns in the order of x.

        Args:
            dtype: The result's dtype; by default this tensor's. The scales are applied in FP32.
        """
        dtype = dtype or self.dtype
        if self.scheme.element_type is None or self.scales is None:
            assert self.extra is not None
            return packing.expand_2_4(self.values, self.extra)[..., : self.columns].to(dtype)
        values = self.scheme.element_type.decode(self.get_codes())
        if self.zeros is not None:  # `decode` has subtracted the default zero point
            values = values + broadcast_scales(INT4_ZERO - self.zeros.float(), self.shape, self.scheme)
        values = values * broadcast_scales(decode_scales(self.scales), self.shape, self.scheme)
        if self.row_scales is not None:
            values = values * self.row_scales
        values = values.to(dtype)
        if self.permutation is not None:
            values = values[:, self.permutation.argsort()]
        return values

    def __getitem__(self, experts: int | slice) -> "QuantizedTensor":
        """Return a view of a stack: one expert's matrix for an integer, or a smaller stack for a slice.

        Raises:
            ValueError: This tensor is not a stack, or `experts` is neither an integer nor a slice.
        """
        if self.values.dim() != 3 or not isinstance(experts, int | slice):
            raise ValueError(
                f"cannot index {self} by {experts!r}: only a stack of experts can be indexed, by an integer or a slice"
            )
        return self.map(lambda component: component[experts])

    def narrow(self, dim: int, start: int, length: int) -> "QuantizedTensor":
        """Return a copy of a range of experts, rows or columns, without requantizing.

        Both ends of the range must be aligned, except at the end of the dimension: columns to `scheme.unit`, and
        the rows of a block-scaled tensor to 128. `take_rows` takes any rows.

        Args:
            dim: The dimension, which may be negative.
            start: The first index.
            length: The number of indices.

        Raises:
            ValueError: The range is out of bounds or misaligned, or splits columns that are permuted (`desc_act`).
        """
        return self.view_range(dim, start, length).clone()

    def view_range(self, dim: int, start: int, length: int) -> "QuantizedTensor":
        """Return what `narrow` does as a view, whose strides the kernels may read more slowly."""
        dim = dim % len(self.shape) - len(self.shape)
        end = start + length
        self._check_narrow_range(dim, start, end)
        # The components of tensors that end at `start` and at `end` have the range's bounds as their sizes.
        start_specs = self._get_truncated_specs(dim, start)
        end_specs = self._get_truncated_specs(dim, end)
        components: Any = dict(self.components)
        for name, component in self.components.items():
            if not self._is_shared_along(name, dim):
                component_start = start_specs[name].shape[dim]
                component_end = end_specs[name].shape[dim]
                components[name] = component.narrow(dim, component_start, component_end - component_start)
        columns = length if dim == COLUMN_DIM else self.columns
        return replace(self, columns=columns, **components)

    def _check_narrow_range(self, dim: int, start: int, end: int) -> None:
        size = self.shape[dim]
        alignment = 1
        if dim == COLUMN_DIM:
            alignment = self.scheme.unit
        elif dim == ROW_DIM and self.scheme.scaling == "block":
            alignment = BLOCK
        is_aligned = all(bound % alignment == 0 or bound == size for bound in (start, end))
        if not 0 <= start <= end <= size or not is_aligned:
            raise ValueError(
                f"narrow: dim={dim} of {self} can be split at multiples of {alignment} from 0 to {size}, "
                f"not with start={start}, length={end - start}"
            )
        if dim == COLUMN_DIM and self.permutation is not None and end - start != self.columns:
            raise ValueError(f"narrow: {self} has permuted columns (desc_act), so only its rows can be split")

    def _get_truncated_specs(self, dim: int, size: int) -> dict[str, ComponentSpec]:
        """Return the component specs that this tensor would have with `size` indices along `dim`."""
        shape = list(self.shape)
        shape[dim] = size
        return self.get_component_specs(self.scheme, shape)

    def _is_shared_along(self, name: str, dim: int) -> bool:
        """Return whether every range of the negative dimension `dim` needs all of the component `name`."""
        if name == "permutation":
            return True
        if name in ("values", "extra"):
            return False
        if dim == COLUMN_DIM:
            return name == "row_scales" or not self.scheme.group
        return dim == ROW_DIM and self.scheme.scaling == "tensor"


TensorOrQuantized = Tensor | QuantizedTensor


def get_values(operand: TensorOrQuantized) -> Tensor:
    """Return the `values` component of a quantized operand, or a dense operand itself."""
    return operand.values if isinstance(operand, QuantizedTensor) else operand


def to_dense(operand: TensorOrQuantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Dequantize or cast an operand to `dtype`."""
    return operand.dequantize(dtype) if isinstance(operand, QuantizedTensor) else operand.to(dtype)


def broadcast_scales(scales: Tensor, shape: Sequence[int], scheme: Scheme) -> Tensor:
    """Repeat scales or zero points over their blocks and groups, so that they broadcast to `shape`."""
    if scheme.scaling == "block":
        scales = scales.repeat_interleave(BLOCK, ROW_DIM).narrow(ROW_DIM, 0, shape[ROW_DIM])
    if scheme.group:
        scales = scales.repeat_interleave(scheme.group, COLUMN_DIM).narrow(COLUMN_DIM, 0, shape[COLUMN_DIM])
    return scales
