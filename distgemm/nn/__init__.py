"""This package holds the tensor-parallel and expert-parallel layers."""

from distgemm.nn.attention import HeadParallelLinear, QKVParallelLinear
from distgemm.nn.linear import ColumnParallelLinear, ParallelMLP, RowParallelLinear
from distgemm.nn.moe import ParallelMoE
from distgemm.nn.norms import LayerNorm, RMSNorm
from distgemm.nn.vocabulary import ParallelLMHead, VocabParallelEmbedding, vocab_parallel_cross_entropy
from distgemm.ops.fp8 import use_fp8

__all__ = [
    "ColumnParallelLinear",
    "HeadParallelLinear",
    "LayerNorm",
    "ParallelLMHead",
    "ParallelMLP",
    "ParallelMoE",
    "QKVParallelLinear",
    "RMSNorm",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "use_fp8",
    "vocab_parallel_cross_entropy",
]
