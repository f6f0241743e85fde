"""This module detects and reads the layouts in which other libraries store a quantized weight."""

from typing import Any

import torch
from torch import Tensor

from distgemm.formats.config_keys import Config
from distgemm.formats.dtypes import INT4_ZERO
from distgemm.formats.module_reader import ANY_MATRIX, ANY_SIZE, ModuleReader
from distgemm.formats.packing import unpack_codes
from distgemm.formats.quantized import QuantizedTensor
from distgemm.formats.schemes import BLOCK, FLOAT_DTYPES, FORMATS
from distgemm.int_math import cdiv

FORMAT_BY_DTYPE = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2", torch.int8: "int8"}
MIN_NON_FINITE_CODE = {"fp8": 0x7F, "fp8_e5m2": 0x7C}  # without the sign bit
MX_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16
NIBBLES_PER_BYTE = 2
NIBBLES_PER_WORD = 8
AWQ_NIBBLE_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight values
GPTQ_V1_ZERO_OFFSET = 0x11111111  # 1 in each nibble
SUPPORTED_GPTQ_AWQ_LAYOUTS = (("gptq", "gptq"), ("gptq", "gptq_v2"), ("awq", "gemm"))  # (quant_method, layout)


def read_weight(reader: ModuleReader) -> QuantizedTensor | None:
    """Detect a module's layout from its tensors' names and dtypes, and read it. Return None if it is not quantized."""
    if reader.has_tensor("_blocks") or reader.has_tensor("_scales"):
        return _read_gpt_oss(reader)
    if reader.has_tensor(".qweight") or reader.has_tensor(".qzeros"):
        return _read_gptq_or_awq(reader)
    if reader.has_tensor(".weight_packed") or reader.has_tensor(".weight_shape"):
        packed = reader.get_tensor(".weight_packed", [torch.int32, torch.uint8], ANY_MATRIX)
        if packed.dtype == torch.int32:
            return _read_packed_integers(reader)
        return _read_fp4(reader, ".weight_packed")
    if reader.has_tensor(".weight"):
        dtype = reader.peek_tensor(".weight").dtype
        if dtype == torch.uint8:
            return _read_fp4(reader, ".weight")
        if dtype.itemsize == 1:
            return _read_8bit(reader)
    if reader.has_tensor(".weight_scale") or reader.has_tensor(".weight_scale_inv"):
        # The module has scales but no codes. This raises an error that names the tensor.
        reader.get_tensor(".weight", [*FORMAT_BY_DTYPE, torch.uint8], ANY_MATRIX)
    return None


def _read_gpt_oss(reader: ModuleReader) -> QuantizedTensor:
    """Read gpt-oss's MXFP4 experts: `_blocks` is [experts, rows, groups, 16], and `_scales` [experts, rows, groups]."""
    bytes_per_group = MX_GROUP_SIZE // NIBBLES_PER_BYTE
    blocks = reader.get_tensor("_blocks", [torch.uint8], (ANY_SIZE, ANY_SIZE, ANY_SIZE, bytes_per_group))
    reader.set_weight_shape(blocks.shape[1], blocks.shape[2] * MX_GROUP_SIZE)
    full_scales = reader.get_tensor("_scales", [torch.uint8], blocks.shape[:3])
    scales = reader.slice_blocks(full_scales, 1, MX_GROUP_SIZE)
    codes = unpack_codes(reader.slice_blocks(blocks.flatten(2), 1, NIBBLES_PER_BYTE), 4)
    return reader.build_weight(codes, "mxfp4", "group", scales=scales)


def _read_fp4(reader: ModuleReader, codes_suffix: str) -> QuantizedTensor:
    """Read MXFP4 or NVFP4, whose codes are in `.weight` (ModelOpt) or `.weight_packed` (compressed-tensors)."""
    packed = reader.get_tensor(codes_suffix, [torch.uint8], ANY_MATRIX)
    reader.set_weight_shape(packed.shape[0], packed.shape[1] * NIBBLES_PER_BYTE)
    codes = unpack_codes(reader.slice_blocks(packed, 1, NIBBLES_PER_BYTE), 4)
    scale_dtype = reader.get_tensor(".weight_scale", [torch.uint8, torch.float8_e4m3fn], ANY_MATRIX).dtype
    if scale_dtype == torch.uint8:
        scales = reader.read_scales(".weight_scale", [torch.uint8], 1, MX_GROUP_SIZE)
        return reader.build_weight(codes, "mxfp4", "group", scales=scales)

    scales = reader.read_scales(".weight_scale", [torch.float8_e4m3fn], 1, NVFP4_GROUP_SIZE)
    if (scales.view(torch.uint8) >= MIN_NON_FINITE_CODE["fp8"]).any():
        raise ValueError("its weight_scale has negative or NaN values")
    # ModelOpt multiplies by the global scale, and compressed-tensors divides by it.
    if codes_suffix == ".weight":
        global_scale = reader.get_tensor(".weight_scale_2", FLOAT_DTYPES, (1,)).float()
    else:
        global_scale = 1 / reader.get_tensor(".weight_global_scale", FLOAT_DTYPES, (1,)).float()
    row_scales = global_scale.to(codes.device).expand(len(codes), 1)
    return reader.build_weight(codes, "nvfp4", "group", scales=scales, row_scales=row_scales)


def _read_8bit(reader: ModuleReader) -> QuantizedTensor:
    """Read FP8, MXFP8 or INT8 codes that `.weight` stores unpacked."""
    full_codes = reader.get_tensor(".weight", FORMAT_BY_DTYPE, ANY_MATRIX)
    reader.set_weight_shape(full_codes.shape[0], full_codes.shape[1])
    return _build_8bit_weight(reader, reader.slice_blocks(full_codes, 1, 1))


def _build_8bit_weight(reader: ModuleReader, codes: Tensor) -> QuantizedTensor:
    """Read the scales of 8-bit codes. The config, or else the scales' dtype and size, determines the scaling."""
    format = FORMAT_BY_DTYPE[codes.dtype]
    if format in MIN_NON_FINITE_CODE and ((codes.view(torch.uint8) & 0x7F) >= MIN_NON_FINITE_CODE[format]).any():
        raise ValueError(f"it has {format} values that are not finite")

    weight_config = reader.weight_config
    block_shape = reader.config.get("weight_block_size") or weight_config.get("block_structure")
    if block_shape and list(block_shape) != [BLOCK, BLOCK]:
        raise ValueError(f"the block size must be [{BLOCK}, {BLOCK}], not {block_shape}")
    if block_shape or reader.has_tensor(".weight_scale_inv"):
        suffix = ".weight_scale" if weight_config else ".weight_scale_inv"
        scales = reader.read_scales(suffix, FLOAT_DTYPES, BLOCK, BLOCK)
        return reader.build_weight(codes, format, "block", scales=scales.float())

    full_scales = reader.get_tensor(".weight_scale", [*FLOAT_DTYPES, torch.uint8], shape=None)
    if full_scales.dtype == torch.uint8:
        scales = reader.read_scales(".weight_scale", [torch.uint8], 1, MX_GROUP_SIZE)
        return reader.build_weight(codes, f"mx{format}", "group", scales=scales)
    if full_scales.numel() in (1, reader.num_rows):
        is_row_scaled = full_scales.numel() > 1
        rows_per_scale = 1 if is_row_scaled else None
        scales = reader.slice_blocks(full_scales.reshape(-1, 1), rows_per_scale, None)
        return reader.build_weight(codes, format, "row" if is_row_scaled else "tensor", scales=scales.float())
    if weight_config.get("group_size") not in (None, BLOCK):
        raise ValueError(f"the group_size of an 8-bit weight must be {BLOCK}, not {weight_config['group_size']}")
    scales = reader.read_scales(".weight_scale", FLOAT_DTYPES, 1, BLOCK)
    return reader.build_weight(codes, format, "group", scales=scales.float())


def _read_packed_integers(reader: ModuleReader) -> QuantizedTensor:
    """Read compressed-tensors' INT4 or INT8, whose unsigned codes are packed along the columns into int32 words."""
    weight_config = reader.weight_config
    num_rows, num_columns = reader.get_tensor(".weight_shape", [torch.int64, torch.int32], (2,)).tolist()
    bits = weight_config.get("num_bits", 4)
    has_group_indices = reader.has_tensor(".weight_g_idx")
    if bits not in (4, 8):
        raise ValueError(f"the num_bits of packed integers must be 4 or 8, not {bits}")
    if bits == 8 and has_group_indices:
        raise ValueError("weight_g_idx is supported only with num_bits=4, not 8")
    words = reader.get_tensor(".weight_packed", [torch.int32], (num_rows, cdiv(num_columns * bits, 32)))
    reader.set_weight_shape(num_rows, num_columns)
    codes = unpack_codes(reader.slice_blocks(words, 1, 32 // bits), bits)
    if bits == 8:
        signed_codes = (codes ^ 0x80).view(torch.int8)
        return _build_8bit_weight(reader, signed_codes)

    group_size = _resolve_group_size(weight_config.get("group_size"), num_columns)
    zeros = None
    if reader.has_tensor(".weight_zero_point") or not weight_config.get("symmetric", True):
        # The zero points are packed along the rows.
        zero_words = reader.read_scales(".weight_zero_point", [torch.int32], NIBBLES_PER_WORD, group_size)
        zeros = unpack_codes(zero_words.T, 4).T
    group_indices = None
    if has_group_indices:
        group_indices = reader.get_tensor(".weight_g_idx", [torch.int32], (num_columns,))
    scales = reader.read_scales(".weight_scale", FLOAT_DTYPES, 1, group_size)
    return _build_int4_weight(reader, codes, scales, zeros, group_size, group_indices)


def _read_gptq_or_awq(reader: ModuleReader) -> QuantizedTensor:
    """Read 4-bit GPTQ or AWQ, whose tensors are stored transposed.

    GPTQ's `.qweight` is [columns / 8, rows], and AWQ's is [columns, rows / 8]. Both have `.scales` [groups, rows] and
    `.qzeros` [groups, rows / 8].
    """
    config = reader.config
    layout = _get_gptq_or_awq_layout(config)
    is_awq = config["quant_method"] == "awq"
    rows_per_word = NIBBLES_PER_WORD if is_awq else 1
    columns_per_word = 1 if is_awq else NIBBLES_PER_WORD

    full_words = reader.get_tensor(".qweight", [torch.int32], ANY_MATRIX).T
    num_rows = full_words.shape[0] * rows_per_word
    num_columns = full_words.shape[1] * columns_per_word
    reader.set_weight_shape(num_rows, num_columns)
    group_size = _resolve_group_size(config.get("group_size"), num_columns)
    num_groups = cdiv(num_columns, group_size)
    full_scales = reader.get_tensor(".scales", FLOAT_DTYPES, (num_groups, num_rows))
    full_zero_words = reader.get_tensor(".qzeros", [torch.int32], (num_groups, cdiv(num_rows, NIBBLES_PER_WORD)))
    if is_awq:  # AWQ has no partial groups.
        reader.get_tensor(".qweight", [torch.int32], (num_groups * group_size, ANY_SIZE))

    words = reader.slice_blocks(full_words, rows_per_word, columns_per_word)
    zero_words = reader.slice_blocks(full_zero_words.T, NIBBLES_PER_WORD, group_size).T
    if is_awq:
        codes = _unpack_awq_words(words.T).T
        zeros = _unpack_awq_words(zero_words).T
    else:
        if layout == "gptq":
            # Version 1 subtracts 1 from each zero point a word at a time, so a 0 borrows from the next nibble.
            zero_words = zero_words + GPTQ_V1_ZERO_OFFSET
        codes = unpack_codes(words, 4)
        zeros = unpack_codes(zero_words, 4).T
    group_indices = None
    if reader.has_tensor(".g_idx") or config.get("desc_act"):
        group_indices = reader.get_tensor(".g_idx", [torch.int32], (num_columns,))
    scales = reader.slice_blocks(full_scales.T, 1, group_size)
    return _build_int4_weight(reader, codes, scales, zeros, group_size, group_indices)


def _get_gptq_or_awq_layout(config: Config) -> str:
    """Return "gptq", "gptq_v2" or "gemm". Raise ValueError for any other layout, or if `bits` is not 4."""
    method = config.get("quant_method")
    declared_layout = config.get("checkpoint_format") or config.get("format")
    default_layout = method
    if method == "awq":
        default_layout = config.get("version") or "gemm"
    layout = str(declared_layout or default_layout).lower()
    if (method, layout) not in SUPPORTED_GPTQ_AWQ_LAYOUTS or config.get("bits") != 4:
        raise ValueError(
            f"{config.get('bits')}-bit {method} in the layout {layout!r} is not supported; "
            "use bits=4, with the layout 'gptq' or 'gptq_v2' for gptq, or 'gemm' for awq"
        )
    return layout


def _unpack_awq_words(words: Tensor) -> Tensor:
    nibbles = unpack_codes(words, 4).unflatten(1, (-1, NIBBLES_PER_WORD))
    return nibbles[..., AWQ_NIBBLE_ORDER].flatten(1)


def _resolve_group_size(group_size: Any, num_columns: int) -> int:
    """Return the columns per scale. A config's `group_size` of -1 or None means one group per row."""
    return group_size if isinstance(group_size, int) and group_size > 0 else max(num_columns, 1)


def _build_int4_weight(
    reader: ModuleReader,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    group_size: int,
    group_indices: Tensor | None,
) -> QuantizedTensor:
    """Convert the INT4 tensors of the window's blocks to a group size that the kernels support.

    Args:
        codes: uint8 [rows, columns].
        scales: [rows, groups].
        zeros: uint8 [rows, groups], which may have padding rows. They are dropped if all equal the default.
        group_size: The checkpoint's number of columns per scale.
        group_indices: `g_idx`, the group of each column of the full weight. If it is not ascending, the columns are
            sorted by group, and the GEMM permutes the columns of x to match.
    """
    components: dict[str, Any] = {"scales": scales}
    if zeros is not None and (zeros != INT4_ZERO).any():
        components["zeros"] = zeros[: len(scales)]
    if group_size >= reader.num_columns:
        components["scales"] = scales.float()
        return reader.build_weight(codes, "int4", "row", **components)

    # A large group becomes several with equal scales. Without a supported divisor, `build_weight` raises.
    kernel_group_size = next((size for size in FORMATS["int4"].group_sizes if group_size % size == 0), group_size)
    repeat_count = group_size // kernel_group_size
    first_group = reader.block_columns.start % group_size // kernel_group_size
    end_group = first_group + cdiv(len(reader.block_columns), kernel_group_size)
    components = {
        name: component.repeat_interleave(repeat_count, 1)[:, first_group:end_group]
        for name, component in components.items()
    }
    if group_indices is not None:
        permutation = _find_column_permutation(reader, group_indices, group_size)
        if permutation is not None:
            components["permutation"] = permutation.to(codes.device, torch.int32)
            codes = codes[:, components["permutation"]]
    return reader.build_weight(codes, "int4", "group", kernel_group_size, **components)


def _find_column_permutation(reader: ModuleReader, group_indices: Tensor, group_size: int) -> Tensor | None:
    """Return the permutation that sorts the columns by group, or None if they are sorted already."""
    sorted_indices = torch.arange(reader.num_columns, device=group_indices.device) // group_size
    if (group_indices == sorted_indices).all():
        return None
    if not (group_indices.sort().values == sorted_indices).all():
        raise ValueError(f"its g_idx must assign group_size={group_size} columns to each group")
    if len(reader.window_columns) < reader.num_columns:
        raise ValueError("it has permuted columns (desc_act), so only its rows can be split")
    return group_indices.argsort(stable=True)
