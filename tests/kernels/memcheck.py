"""Run each single-GPU kernel on unaligned shapes, under compute-sanitizer. docs/testing.md has the command.

Inputs and references are computed on the CPU, so each tensor on the GPU is an allocation of exactly its own size.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context

import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal, random_ternary
from distgemm.cases.operands import fill_with_integers, make_operands
from distgemm.formats import to_dense
from distgemm.gemm.builder import GemmOptions, make_problem
from distgemm.gemm.heuristics.select import select_config
from distgemm.gemm.linear import build_linear
from distgemm.models.rope import launch_rope
from distgemm.ops.norm import add_rms_norm
from distgemm.runtime.launch import run_builder
from distgemm.runtime.target import get_target

MAX_WORKERS = 3


def assert_gpu_matches_cpu(function, *tensors):
    """Compare the kernels' result with the torch reference, which `function` uses for CPU tensors."""
    actual = function(*(tensor.to("cuda") for tensor in tensors))
    expected = function(*tensors)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0.05, atol=0.5)


def check_gemm(format_name, m, n, k, **config_overrides):
    """Compare a GEMM on small integers exactly. `config_overrides` replace fields of the selected `GemmConfig`."""
    target = get_target(0)
    x, weight = make_operands(format_name, random_normal(m, k, seed=0), random_normal(n, k, seed=1), target.arch)
    x = fill_with_integers(x)
    weight = fill_with_integers(weight)
    bias = random_ternary(n, seed=2, dtype=x.dtype)
    gpu_x = x.to("cuda")
    gpu_weight = weight.to("cuda")
    config = select_config(make_problem(target, gpu_x, gpu_weight, GemmOptions()), target)
    options = GemmOptions(config=replace(config, **config_overrides))
    actual, _ = run_builder(build_linear, torch.device("cuda", 0), gpu_x, gpu_weight, bias.cuda(), options)
    assert_equal(actual, to_dense(x).double() @ to_dense(weight).double().T + bias)


def check_gated_linear(format_name, token_count):
    """Check a SwiGLU layer with a quantized weight, which also runs the kernel that quantizes x."""
    weight = dg.quantize(random_normal(2 * 136, 328, seed=1) / 16, format_name)
    assert_gpu_matches_cpu(partial(dg.linear, activation="swiglu"), random_normal(token_count, 328, seed=0), weight)


def check_moe(token_count, backward=False, format_name=None):
    def run_layer(x, router, gate_up, down):
        inputs = [x, gate_up, down]
        if backward:
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        topk_ids, topk_weights, _ = dg.route(x, router, 2)
        output = dg.moe(*inputs, topk_ids, topk_weights)
        if backward:
            return output, *torch.autograd.grad(output, inputs, x)
        return output

    # Column 0 of x is 1, and adds a different fraction to each expert's integer logit, so that top-k has no ties.
    x = random_ternary(token_count, 136, seed=0).index_fill_(1, torch.tensor(0), 1)
    tie_breaker = torch.arange(5)[:, None] * torch.eye(136)[0].bfloat16() / 8
    router = random_ternary(5, 136, seed=1) + tie_breaker
    gate_up = random_normal(5, 2 * 72, 136, seed=2) / 16
    down = random_normal(5, 136, 72, seed=3) / 16
    if format_name:
        gate_up = dg.quantize(gate_up, format_name)
        down = dg.quantize(down, format_name)
    assert_gpu_matches_cpu(run_layer, x, router, gate_up, down)


def check_grouped_linear():
    x = random_ternary(141, 72, seed=0)
    weights = random_ternary(4, 200, 72, seed=1)
    offsets = torch.tensor([0, 131, 131, 140])
    assert_gpu_matches_cpu(dg.grouped_linear, x, weights, offsets)


def check_rms_norm(token_count, hidden_size):
    x = random_normal(token_count, hidden_size, seed=0)
    residual = random_normal(token_count, hidden_size, seed=1)
    weight = random_normal(hidden_size, seed=2)
    assert_gpu_matches_cpu(partial(add_rms_norm, eps=1e-6, dtype=x.dtype), x, residual, weight)


def check_rope():
    q = random_normal(2, 35, 7, 24, seed=3)
    k = random_normal(2, 3, 7, 24, seed=3)
    cos = random_normal(1, 7, 24, seed=2)
    sin = random_normal(1, 7, 24, seed=2)
    conjugate = False
    outputs = launch_rope(q.cuda(), k.cuda(), cos.cuda(), sin.cuda(), conjugate)
    for actual, x in zip(outputs, (q, k), strict=True):
        expected = x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin
        torch.testing.assert_close(actual.cpu(), expected, rtol=0.02, atol=0.05)


def make_cases():
    """Return the cases, as functions without parameters."""
    cases = [
        partial(check_moe, 301, backward=True),
        partial(check_moe, 3),
        partial(check_moe, 77, format_name="fp8"),
        partial(check_moe, 77, format_name="mxfp4"),
    ]
    for m, n, k in [(2051, 2056, 328), (131, 264, 200), (5, 467, 511), (1, 1, 1)]:
        cases.append(partial(check_gemm, "bf16", m, n, k))
    # Split-K with a reduction launch.
    for format_name in ["bf16", "fp8_block"]:
        cases.append(partial(check_gemm, format_name, 67, 264, 2056, split_k=3))
    # A run-time tile N with TMA multicast.
    dynamic_n_case = partial(check_gemm, "bf16", 261, 688, 328, block_m=128, block_n=256, active_n=160, split_k=1)
    for cluster_m, cluster_n in [(1, 2), (2, 1), (2, 2)]:
        cases.append(partial(dynamic_n_case, cluster_m=cluster_m, cluster_n=cluster_n))
    for format_name, m in product(["bf16", "fp8", "fp8_block"], [5, 131]):
        cases.append(partial(check_gemm, format_name, m, 768, 2320))
    for format_name in ["fp8", "fp8_block", "int8", "int4:int8"]:
        cases.append(partial(check_gemm, format_name, 259, 264, 336))
    # Mixed-input and sparse GEMMs.
    for format_name, m in product(["int4", "mxfp4", "nvfp4", "sparse24"], [3, 131]):
        cases.append(partial(check_gemm, format_name, m, 200, 1192))
    return [
        *cases,
        partial(check_gemm, "mxfp6", 19, 200, 1192),
        partial(check_gemm, "int4", 3, 200, 4136, cluster_k=3),
        partial(check_gated_linear, "fp8", 13),
        check_grouped_linear,
        partial(check_rms_norm, 3, 1001),
        partial(check_rms_norm, 301, 5000),
        check_rope,
    ]


CASES = make_cases()


def run_case(index):
    CASES[index]()
    torch.cuda.synchronize()
    print(".", end="", flush=True)


def main():
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") != "1":
        raise SystemExit(
            "memcheck: set PYTORCH_NO_CUDA_MEMORY_CACHING=1; compute-sanitizer cannot detect an out-of-bounds access "
            "that stays within a block of torch's caching allocator"
        )
    torch.set_num_threads(1)
    worker_count = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    with ProcessPoolExecutor(worker_count, get_context("fork")) as pool:
        futures = [pool.submit(run_case, index) for index in range(len(CASES))]
        errors = [future.exception() for future in futures]
    for case, error in zip(CASES, errors, strict=True):
        if error:
            print(case, repr(error))
    print(f"\n{errors.count(None)} of {len(CASES)} cases passed")
    raise SystemExit(any(errors))


if __name__ == "__main__":
    main()
