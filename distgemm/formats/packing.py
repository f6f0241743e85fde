"""This module packs, interleaves and compresses codes. In a packed byte, the first code has the lowest bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.formats.schemes import PACK_COLUMNS, Interleave

COLUMN_INDEX_BITS = 5  # log2(PACK_COLUMNS)
TMA_ALIGNMENT_BYTES = 16


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes [..., columns] of `bits` bits each into bytes [..., columns * bits / 8]."""
    codes_per_byte = 8 // bits
    packed = codes[..., ::codes_per_byte].clone(memory_format=torch.contiguous_format)
    for index in range(1, codes_per_byte):
        packed |= codes[..., index::codes_per_byte] << (index * bits)
    return packed


def unpack_codes(packed: Tensor, bits: int) -> Tensor:
    """Unpack codes of `bits` bits each, from integers of any width, into one byte per code."""
    packed_bytes = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    mask = 2**bits - 1
    return torch.stack([(packed_bytes >> shift) & mask for shift in range(0, 8, bits)], -1).flatten(-2)


def interleave_codes(codes: Tensor, order: Interleave) -> Tensor:
    """Pad each row to a multiple of `PACK_COLUMNS` codes, and permute every `PACK_COLUMNS` codes by `order`."""
    codes = _pad_columns(codes)
    # Each bit of the column index becomes a dimension of size 2.
    by_index_bit = codes.reshape(codes.numel() // PACK_COLUMNS, *[2] * COLUMN_INDEX_BITS)
    return by_index_bit.permute(0, *(1 + bit for bit in order)).reshape(codes.shape)


def deinterleave_codes(codes: Tensor, order: Interleave) -> Tensor:
    """Invert the permutation of `interleave_codes`. The padding remains."""
    inverse_order = tuple(map(order.index, range(COLUMN_INDEX_BITS)))
    return interleave_codes(codes, inverse_order)


def align_rows(matrix: Tensor) -> Tensor:
    """Return a copy whose rows start at multiples of 16 bytes, as TMA requires."""
    *leading_dims, columns = matrix.shape
    alignment = TMA_ALIGNMENT_BYTES // matrix.itemsize
    padded_columns = columns + -columns % alignment
    buffer = matrix.new_empty((*leading_dims, padded_columns))
    return buffer[..., :columns].copy_(matrix)


def compress_2_4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Prune a matrix to the two largest magnitudes of every four columns, in the layout of sparse Tensor Cores.

    Returns:
        The kept values, and the packed 2-bit index of each among its four columns.
    """
    groups = _pad_columns(matrix).unflatten(-1, (-1, 4))
    indices = groups.abs().argsort(dim=-1, descending=True, stable=True)[..., :2].sort().values
    kept_values = groups.gather(-1, indices).flatten(-2)
    return kept_values, pack_codes(indices.flatten(-2).byte(), 2)


def expand_2_4(kept_values: Tensor, packed_indices: Tensor) -> Tensor:
    """Return the dense matrix of a result of `compress_2_4`. The padding remains."""
    pairs = kept_values.unflatten(-1, (-1, 2))
    indices = unpack_codes(packed_indices, 2).view(pairs.shape).long()
    groups = kept_values.new_zeros((*pairs.shape[:-1], 4))
    return groups.scatter_(-1, indices, pairs).flatten(-2)


def _pad_columns(matrix: Tensor) -> Tensor:
    return F.pad(matrix, (0, -matrix.shape[-1] % PACK_COLUMNS))
