"""Multi-GPU GEMMs that overlap with their collectives."""

from distgemm.hardware.nccl_install import annotate_nccl_conflict

with annotate_nccl_conflict():
    import torch  # noqa: F401
from distgemm import models, nn
from distgemm.comm.collectives import barrier
from distgemm.comm.group import Group, init
from distgemm.comm.signature import CommError
from distgemm.experts.routing import Routing
from distgemm.formats import QuantizedTensor, quantize
from distgemm.gemm.invariance import is_batch_invariant, set_batch_invariant
from distgemm.models import from_pretrained, load_checkpoint, parallelize, save_checkpoint, save_pretrained
from distgemm.nn.grad_scaler import GradScaler
from distgemm.ops.collectives import (
    all_gather,
    all_reduce,
    all_reduce_rms_norm,
    all_to_all,
    broadcast,
    recv,
    reduce_scatter,
    send,
)
from distgemm.ops.linear import all_gather_linear, linear, linear_all_reduce, linear_reduce_scatter, matmul
from distgemm.ops.moe import grouped_linear, moe, route
from distgemm.runtime.precompile import prepare
from distgemm.version import __version__ as __version__

models.register_experts()

__all__ = [
    "CommError",
    "GradScaler",
    "Group",
    "QuantizedTensor",
    "Routing",
    "all_gather",
    "all_gather_linear",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "barrier",
    "broadcast",
    "from_pretrained",
    "grouped_linear",
    "init",
    "is_batch_invariant",
    "linear",
    "linear_all_reduce",
    "linear_reduce_scatter",
    "load_checkpoint",
    "matmul",
    "moe",
    "nn",
    "parallelize",
    "prepare",
    "quantize",
    "recv",
    "reduce_scatter",
    "route",
    "save_checkpoint",
    "save_pretrained",
    "send",
    "set_batch_invariant",
]
