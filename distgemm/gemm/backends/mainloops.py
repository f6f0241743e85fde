"""This module holds the register and shared-memory budgets that all main loops share."""

import torch
import triton.language as tl

from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.runtime.target import Target

OVERLAP_MAX_REGISTERS = 208  # for each of 256 threads; it leaves registers on the SM for a communication CTA
FP16_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def uses_epilogue_subtiles(config: GemmConfig, problem: GemmProblem) -> bool:
    """Return whether the epilogue stores a tile in two halves, which leaves more shared memory for the pipeline."""
    return config.block_n > 128 or (problem.dequantizes and config.block_m >= 128)


def get_epilogue_smem_bytes(config: GemmConfig, problem: GemmProblem) -> int:
    """Return the size of the staging buffer through which a persistent kernel stores 16-bit tiles with TMA."""
    tile_bytes = 2 * config.block_m * config.block_n
    return tile_bytes // 2 if uses_epilogue_subtiles(config, problem) else tile_bytes


def get_available_smem_bytes(problem: GemmProblem, target: Target) -> int:
    """Return the shared memory that remains after the barriers and any overlapped communication CTA."""
    available_bytes = target.shared_bytes - 512
    if problem.overlaps_comm:
        available_bytes -= 2048
    return available_bytes


def get_padded_stage_bytes(config: GemmConfig, problem: GemmProblem) -> int:
    """Return the shared memory of one pipeline stage. The small boxes of an encoded weight's scales are padded."""
    padding_bytes = 4 * config.block_n if problem.weight_encoding else 0
    return config.get_stage_bytes(problem) + padding_bytes
