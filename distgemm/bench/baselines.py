"""This module holds other libraries' GEMMs, collectives and MoE layers, which distgemm is timed against.

Only torch's are always available. Humming and DeepGEMM are used if they are installed.
"""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from importlib import import_module, util
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from distgemm.cases.collectives import BROADCAST_SOURCE
from distgemm.cases.operands import MAX_WEIGHT_COPIES
from distgemm.comm.group import Group
from distgemm.experts.local_forward import ExpertWeights, experts_reference
from distgemm.formats import QuantizedTensor, TensorOrQuantized, get_values
from distgemm.gemm.dequantize_weight import dequantize_weight
from distgemm.kernels.elementwise.activations import activate_reference
from distgemm.runtime.target import get_arch

# A GEMM baseline takes a weight, converts it to the library's layout, and returns the call to time.
GemmBaseline = Callable[[Any], Callable[[], Tensor]]

HUMMING_FORMATS = {
    "int4": {"dtype": "uint4"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def get_gemm_baselines(x: TensorOrQuantized, weight: TensorOrQuantized) -> dict[str, GemmBaseline]:
    """Return the baselines that accept these operands, by library name. Some reject sizes such as M = 1."""
    baselines: dict[str, GemmBaseline]
    if isinstance(weight, Tensor):
        x_values = get_values(x)
        baselines = {"cublas": lambda weight_copy: partial(F.linear, x_values, weight_copy)}
    elif isinstance(x, QuantizedTensor):
        baselines = _get_8bit_baselines(x, weight)
    else:
        baselines = _get_weight_only_baselines(x, weight)
    return {name: baseline for name, baseline in baselines.items() if _is_supported(baseline, weight)}


def _get_weight_only_baselines(x: Tensor, weight: QuantizedTensor) -> dict[str, GemmBaseline]:
    """Return the baselines for 16-bit activations and a quantized or sparse weight."""

    def prepare_cublas(weight_copy: QuantizedTensor) -> Callable[[], Tensor]:
        return partial(F.linear, x, _dequantize_cached(weight_copy))

    def prepare_cusparselt(weight_copy: QuantizedTensor) -> Callable[[], Tensor]:
        compressed = torch._cslt_compress(_dequantize_cached(weight_copy))
        return partial(torch._cslt_sparse_mm, compressed, x.T)

    baselines: dict[str, GemmBaseline] = {"cublas bf16": prepare_cublas}
    if weight.format in HUMMING_FORMATS and not weight.scheme.activations and util.find_spec("humming"):
        baselines["humming"] = partial(_prepare_humming, x)
    if weight.format == "sparse24":
        baselines["cusparselt"] = prepare_cusparselt
    return baselines


@lru_cache(MAX_WEIGHT_COPIES)
def _dequantize_cached(weight: QuantizedTensor) -> Tensor:
    return dequantize_weight(weight, weight.dtype)


def _prepare_humming(x: Tensor, weight: QuantizedTensor) -> Callable[[], Tensor]:
    """Give Humming only its own configuration for this M. By default it would compile those for every M."""
    layer = _build_humming_layer(weight)
    configs = import_module("humming.tune").get_heuristics_config(layer.humming_config)
    matching_configs = [config for config in configs if config[0] < len(x) <= config[1]]
    return partial(layer, x, tuning_config=json.dumps(matching_configs))


@lru_cache(MAX_WEIGHT_COPIES)
def _build_humming_layer(weight: QuantizedTensor) -> Any:
    config = HUMMING_FORMATS[weight.format] | {
        "group_size": weight.scheme.group or 0,
        "has_zero_point": weight.zeros is not None,
    }
    n, k = weight.shape
    layer_class = import_module("humming.layer").HummingLayer
    layer = layer_class(n, k, config, torch_dtype=weight.dtype, pad_n_to_multiple=256, pad_k_to_multiple=128).cuda()
    layer.load_from_unquantized(_dequantize_cached(weight))
    layer.transform()
    return layer


def _get_8bit_baselines(x: QuantizedTensor, weight: QuantizedTensor) -> dict[str, GemmBaseline]:
    """Return the baselines for FP8 or INT8 operands."""
    if weight.format == "int8":
        return {"torch._int_mm": lambda weight_copy: partial(torch._int_mm, x.values, weight_copy.values.T)}
    is_blockwise = weight.scheme.scaling == "block"
    x_scales = x.components["scales"]

    def prepare_scaled_mm(weight_copy: Any, fast_accumulation: bool) -> Callable[[], Tensor]:
        if is_blockwise:
            scale_a = x_scales.T.contiguous().T  # column-major
            scale_b = weight_copy.scales.T
        else:
            scale_a = x_scales
            scale_b = weight_copy.scales.view(1, -1)
        return partial(
            torch._scaled_mm,
            x.values,
            weight_copy.values.T,
            scale_a,
            scale_b,
            out_dtype=x.dtype,
            use_fast_accum=fast_accumulation,
        )

    # Fast accumulation never promotes the Tensor Cores' accumulator to FP32, which loses accuracy on Hopper.
    baselines: dict[str, GemmBaseline] = {
        "torch": partial(prepare_scaled_mm, fast_accumulation=False),
        "torch fast": partial(prepare_scaled_mm, fast_accumulation=True),
    }
    if is_blockwise and util.find_spec("deep_gemm"):
        fp8_gemm_nt = import_module("deep_gemm").fp8_gemm_nt
        m = x.shape[0]
        # DeepGEMM copies scales unless they are column-major with a stride that is a multiple of 4.
        aligned_scales = F.pad(x_scales.T, (0, -m % 4)).contiguous()[:, :m].T
        output = x.values.new_empty(m, weight.shape[0], dtype=x.dtype)

        def prepare_deepgemm(weight_copy: QuantizedTensor) -> Callable[[], Tensor]:
            return partial(fp8_gemm_nt, (x.values, aligned_scales), (weight_copy.values, weight_copy.scales), output)

        baselines["deepgemm"] = prepare_deepgemm
    return baselines


def _is_supported(baseline: GemmBaseline, weight: TensorOrQuantized) -> bool:
    try:
        baseline(weight)()
    except (RuntimeError, ValueError, NotImplementedError):
        return False
    return True


def make_torch_collective(group: Group, name: str, x: Tensor) -> Callable[[], Tensor]:
    """Return a call of torch.distributed's collective `name` on the one-dimensional `x`, which allocates nothing.

    `all_reduce` and `broadcast` work in place on a copy of `x`, so only their first result can be checked.
    """
    process_group = group.process_group
    if name == "all_gather":
        output = x.repeat(group.size)
    elif name == "reduce_scatter":
        output = x[: len(x) // group.size].clone()
    else:
        output = x.clone()
    collective = {
        "all_reduce": lambda: dist.all_reduce(output, group=process_group),
        "all_gather": lambda: dist.all_gather_into_tensor(output, x, process_group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(output, x, group=process_group),
        "all_to_all": lambda: dist.all_to_all_single(output, x, group=process_group),
        "broadcast": lambda: dist.broadcast(output, group=process_group, group_src=BROADCAST_SOURCE),
    }[name]

    def run_collective() -> Tensor:
        collective()
        return output

    return run_collective


def grouped_mm_moe(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, experts: ExpertWeights) -> Tensor:
    """Compute an MoE layer with dense `experts` in plain torch: permute, two grouped GEMMs, and unpermute."""
    if not x.is_cuda or not len(x):
        return experts_reference(x, expert_ids, expert_weights, experts)
    top_k = expert_ids.shape[1]
    sorted_ids, sorted_to_expanded = expert_ids.flatten().sort()
    next_ids = torch.arange(1, experts.down.shape[0] + 1, device=x.device)
    end_offsets = torch.searchsorted(sorted_ids, next_ids, out_int32=True)

    def grouped_linear(rows: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        output = F.grouped_mm(rows, weight.mT, offs=end_offsets)
        return output if bias is None else output + bias[sorted_ids]

    preactivation = grouped_linear(x[sorted_to_expanded // top_k], experts.gate_up, experts.gate_up_bias)
    sorted_output = grouped_linear(
        activate_reference(preactivation, experts.activation), experts.down, experts.down_bias
    )
    expanded_output = torch.empty_like(sorted_output)
    expanded_output[sorted_to_expanded] = sorted_output
    return (expanded_output.view(*expert_ids.shape, -1) * expert_weights.to(x.dtype)[..., None]).sum(1)


def grouped_mm_supports_graphs(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether a CUDA graph can capture torch's grouped GEMM, which otherwise reads its offsets on the host."""
    return dtype == torch.bfloat16 and get_arch(device) in (90, 100)
