"""Compile every tile configuration of every format for every architecture."""

from itertools import product

import pytest
import torch
import triton

import distgemm as dg
from distgemm.cases.operands import get_format_preset, make_operands
from distgemm.gemm.activation_backward import build_activation_backward
from distgemm.gemm.builder import GemmBuilder, GemmOptions, make_problem
from distgemm.gemm.config import GemmConfig
from distgemm.gemm.cross_entropy import build_cross_entropy_gradient, build_logsumexp
from distgemm.gemm.dequantize_weight import build_dequantize
from distgemm.gemm.heuristics.tiles import get_tile_configs
from distgemm.gemm.linear import build_linear
from distgemm.gemm.quantize_activations import ActivationQuantizer
from distgemm.gemm.rms_norm import build_rms_norm_backward
from distgemm.models.rope import build_rope
from distgemm.runtime.inspection import inspect_launch
from distgemm.runtime.target import Target, can_compile_for

from .launches import SM_COUNT, make_meta

DENSE_FORMATS = ["bf16", "tf32", "fp8", "fp8_block", "int8"]
PACKED_FORMATS = ["int4_g32:fp8", "int8:bf16", "fp8_block:fp16", "sparse24", "mxfp8:mxfp8", "mxfp6", "mxfp4", "nvfp4"]


def inspect_configs(format_name, arch, get_configs):
    """Return the `KernelInfo` of a 4096 x 4096 x 4096 GEMM for each config in `get_configs(problem, target)`."""
    x = make_meta(4096, 4096, dtype=torch.float32)
    weight = make_meta(4096, 4096, dtype=torch.float32)
    x, weight = make_operands(format_name, x, weight, arch)
    target = Target(arch, SM_COUNT)
    options = GemmOptions(tf32=format_name == "tf32")
    kernels = {}
    for config in get_configs(make_problem(target, x, weight, options), target):
        builder = GemmBuilder(target, x, weight, None, options._replace(config=config))
        output, _ = builder.allocate_outputs()
        kernels[config] = inspect_launch(builder.build_launches(output)[0], arch)
    return kernels


def compile_linear(arch, token_count=16, format_name=None, config=None):
    """Return the compiled GEMM kernel of a linear layer, with x and the weight quantized to `format_name` if given."""
    x = make_meta(token_count, 4096)
    weight = make_meta(4096, 4096)
    if format_name:
        weight = dg.quantize(weight, format_name, activations=format_name)
    _, launches = build_linear(Target(arch, 48), x, weight, None, GemmOptions(config=config))
    gemm_launch = next(launch for launch in launches if launch.kernel.__name__.endswith("gemm_kernel"))
    return gemm_launch.compile(arch)


@pytest.mark.parametrize(
    ("format_name", "arch"), [*product(DENSE_FORMATS, [80, 90, 100, 120]), ("fp8", 89), ("fp8_block", 89)]
)
def test_every_config_uses_tensor_cores_without_spills(format_name, arch):
    kernels = inspect_configs(format_name, arch, get_tile_configs)
    assert kernels
    failures = {
        str(config): kernel.spills for config, kernel in kernels.items() if kernel.spills or not kernel.mma_instructions
    }
    assert failures == {}


@pytest.mark.parametrize("arch", [80, 89, 90, 100, 120])
def test_every_packed_format_compiles(arch):
    """This includes the quantization of x. The token count rotates, so a format gets other tiles on other GPUs."""
    for index, format_name in enumerate(PACKED_FORMATS):
        token_count = (8, 4096, 64)[(index + arch // 10) % 3]
        preset = get_format_preset(format_name)
        weight = dg.quantize(make_meta(4096, 4096), preset.weight_format, **preset.quantize_options)
        _, launches = build_linear(Target(arch, SM_COUNT), make_meta(token_count, 4096), weight, None, GemmOptions())
        kernels = [inspect_launch(launch, arch) for launch in launches]
        assert any(kernel.mma_instructions for kernel in kernels), format_name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_scales_are_prefetched_only_in_multiples_of_16_bytes(dtype):
    x = make_meta(4, 4096, dtype=dtype)
    weight = dg.quantize(make_meta(4096, 4096, dtype=dtype), "mxfp4")
    _, launches = build_linear(Target(90, SM_COUNT), x, weight, None, GemmOptions(activation="swiglu"))
    prefetcher = launches[0].args[launches[0].kernel.arg_names.index("prefetcher")]
    is_aligned = prefetcher.block_n % 16 == 0
    assert (prefetcher.scales is not None) == is_aligned


@pytest.mark.parametrize("arch", [80, 90])
def test_elementwise_kernels_compile_without_spills(arch):
    target = Target(arch, SM_COUNT)
    x = make_meta(512, 4096)
    heads = x.view(512, 32, 128)
    row_values = make_meta(512, dtype=torch.float32)
    angles = x[None, :, :128]
    build_results = [
        build_activation_backward(target, x[:, :2048], x, "swiglu"),
        build_activation_backward(target, x, x, "gelu"),
        build_dequantize(target, dg.quantize(x, "fp8"), x.dtype),
        build_dequantize(target, dg.quantize(x, "nvfp4"), x.dtype),
        build_dequantize(target, dg.quantize(x, "sparse24"), x.dtype),
        build_rope(target, heads, heads, angles, angles, True),
        build_rms_norm_backward(target, x, x[0], x, x, 1e-6, True),
        build_logsumexp(target, x),
        build_cross_entropy_gradient(target, x, row_values, row_values.long(), row_values),
        ActivationQuantizer("fp8" if target.has_fp8 else "int8", "row", 512, x.dtype).build_quantize(target, x.mT),
    ]
    spills = [inspect_launch(launch, arch).spills for _, launches in build_results for launch in launches]
    assert spills == [0] * 11


@pytest.mark.parametrize("arch", [86, 89])
def test_gpus_with_99_kib_of_shared_memory_get_four_stages(arch):
    config = GemmConfig(block_m=128, block_n=128, block_k=64)
    metadata = compile_linear(arch, token_count=4096, config=config).metadata
    assert metadata.num_stages == 4
    assert metadata.shared == 96 * 1024


def test_nvfp4_compiles_for_sm_121():
    assert "mma.sync" in compile_linear(121, format_name="nvfp4").asm["ptx"]


def test_sm_110_uses_kernels_exactly_where_they_compile():
    if can_compile_for(110):
        assert ".target sm_110" in compile_linear(110).asm["ptx"]
    else:
        with pytest.raises(triton.runtime.errors.PTXASError):
            compile_linear(110)
