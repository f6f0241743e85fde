"""These tests run every tile configuration, and check the selection among them."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distgemm.gemm.builder import GemmOptions, make_problem
from distgemm.gemm.config import GemmConfig, GemmProblem
from distgemm.gemm.heuristics.select import estimate_us, select_config
from distgemm.gemm.heuristics.tiles import get_candidates, get_tile_configs
from distgemm.int_math import cdiv
from distgemm.runtime.target import SHARED_BYTES_BY_ARCH, Target

from ..marks import on_device
from .exact_checks import check_config, is_hopper, make_integer_operands, skip_unless_hopper

H100 = Target(90, 132)
problems = st.builds(
    GemmProblem,
    m=st.integers(1, 2**15),
    n=st.integers(1, 2**17),
    k=st.integers(1, 2**15),
    mma_kind=st.sampled_from(["16-bit", "tf32", "fp32", "fp8", "int8"]),
    blockwise_scaled=st.booleans(),
    batches=st.sampled_from([1, 1, 1, 7]),
    aligned=st.booleans(),
    tma_compatible=st.booleans(),
    overlaps_comm=st.booleans(),
    ll_epilogue=st.booleans(),
    grouped=st.booleans(),
    weight_encoding=st.none(),
    allow_clusters=st.booleans(),
    n_alignment=st.sampled_from([0, 8, 16, 64, 256]),
)
targets = st.builds(
    Target,
    arch=st.sampled_from(list(SHARED_BYTES_BY_ARCH)),
    sms=st.sampled_from([1, 16, 108, 132, 148]),
    memory_gbs=st.sampled_from([H100.memory_gbs, 2000.0, 4800.0]),
    l2_bytes=st.just(H100.l2_bytes),
)


@on_device
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("format", ["bf16", "fp32", "fp8", "fp8_block", "int8"])
@pytest.mark.parametrize("variant", ["plain", "gated", "split_k"])
def test_every_tile_is_exact(group, variant, format, arch):
    """A GEMM that is built for Ampere uses pointers in place of TMA."""
    is_gpu = group.device.type == "cuda"
    if is_gpu and arch == 90:
        skip_unless_hopper(group.device)
    n, k = (768, 1040) if is_gpu else (256, 528)
    # With 3 SMs each CTA computes several tiles. With 1000 all tiles are in the last wave, so all are split.
    small_target = Target(arch, 3)
    target = Target(arch, 1000) if variant == "split_k" else small_target
    split_k = 2 if variant == "split_k" else 1
    activation = None if variant == "plain" else "reglu"

    x, weight = make_integer_operands(format, 16, n, k, group.device, arch)
    configs = get_tile_configs(make_problem(small_target, x, weight, GemmOptions("reglu")), small_target)
    if not is_gpu and format != "bf16":
        configs = [configs[0], configs[-1]]
    if variant == "split_k":  # only tiles that compute all their columns are ever split
        configs = [config for config in configs if config.effective_n == config.block_n]
    full_tiles_m = 2 if is_gpu else 1
    for config in configs:
        x, weight = make_integer_operands(format, full_tiles_m * config.block_m + 3, n, k, group.device, arch)
        check_config(group, x, weight, replace(config, split_k=split_k), target, activation)


@on_device
@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("row_count", [5, 128 + 13])
def test_split_k_of_only_the_last_wave_is_exact(group, format, row_count):
    x, weight = make_integer_operands(format, row_count, 768, 1152, group.device)
    config = GemmConfig(64, 128, 128, warp_specialized=is_hopper(group.device), split_k=9)
    check_config(group, x, weight, config, Target(90, 4))


@given(problems, targets)
def test_any_problem_gets_a_valid_config_with_a_bounded_workspace(problem, target):
    config = select_config(problem, target)
    assert config in get_candidates(problem, target)
    full_active_n = config.block_n if config.active_n else 0
    tile = replace(config, split_k=1, cluster_k=1, cluster_m=1, cluster_n=1, active_n=full_active_n)
    assert tile in get_tile_configs(problem, target)

    assert config.split_k == 1 or config.effective_n == config.block_n
    num_split_tiles = config.get_split_tile_count(problem, target)
    assert config.split_k <= cdiv(problem.k, config.block_k)
    assert num_split_tiles * config.split_k * config.block_m * config.block_n * 4 <= 64 * 2**20
    if not (problem.allow_clusters and problem.is_standalone):
        assert config.cluster_k == config.multicast_size == 1
    if not problem.is_standalone:
        assert num_split_tiles in (0, config.get_tile_count(problem))


@given(st.integers(200, 3000), st.integers(4, 200), targets)
def test_config_for_rounded_m_is_within_one_percent_of_the_best(m, n_over_64, target):
    problem = GemmProblem(m, 64 * n_over_64, 4096, "16-bit", n_alignment=8)
    target = target._replace(arch=90)
    times_us = {config: estimate_us(config, problem, target) for config in get_candidates(problem, target)}
    assert times_us[select_config(problem, target)] <= 1.01 * min(times_us.values())


def test_h100_selects_the_expected_configs():
    def select_for_shape(m, n, k):
        return select_config(GemmProblem(m, n, k, "16-bit", n_alignment=8), H100)

    assert select_for_shape(1, 8192, 1024).swap_ab
    assert select_for_shape(1, 1280, 8192).cluster_k > 1
    assert select_for_shape(8192, 8192, 3584).block_m == 128
    assert select_for_shape(8192, 8192, 3584).block_n == 256
    assert select_for_shape(1024, 7168, 8192).active_n == 224
    assert select_for_shape(1024, 576, 7168).multicast_size == 4
    assert select_for_shape(8192, 7168, 8192).multicast_size < 4


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (GemmConfig(64, 128, 64, split_k=4), "64x128x64, split_k=4"),
        (GemmConfig(16, 64, 512, warpgroups_k=2, cluster_k=3), "16x64x512, warpgroups_k=2, cluster_k=3"),
        (GemmConfig(128, 256, 64, True, active_n=224, cluster_m=2), "128x224x64, warp_specialized, cluster=2x1"),
    ],
)
def test_config_string_names_the_fields_that_are_set(config, expected):
    assert str(config) == expected
