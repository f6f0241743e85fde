"""These tests cover Hopper's dynamic-N main loop: every `active_n`, partial tiles, and multicast clusters."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from distgemm.cases.compare import assert_equal
from distgemm.gemm.builder import GemmBuilder, GemmOptions, make_problem
from distgemm.gemm.heuristics.tiles import get_candidates
from distgemm.runtime.driver import get_box_bytes
from distgemm.runtime.target import Target

from ..marks import on_gpu
from .exact_checks import (
    check_config,
    make_integer_operands,
    multiply_in_fp64,
    run_linear_for_target,
    skip_unless_hopper,
)

SIX_SMS = Target(90, 6)  # each CTA computes several tiles


def get_dynamic_n_configs(x, weight, target, activation=None):
    problem = make_problem(target, x, weight, GemmOptions(activation))
    return [config for config in get_candidates(problem, target) if config.active_n]


@on_gpu
@pytest.mark.parametrize("activation", [None, "reglu"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_block", "int8"])
def test_every_active_n_and_cluster_shape_is_exact(group, format, activation):
    """With 389 rows the last tile is partial, and some CTAs of a cluster have no rows."""
    skip_unless_hopper(group.device)
    n = 768 if format == "fp8_block" else 688
    for m in (384, 389):
        x, weight = make_integer_operands(format, m, n, 2320, group.device)
        configs = get_dynamic_n_configs(x, weight, SIX_SMS, activation)
        assert {config.multicast_size for config in configs} == {1, 2, 4}
        for config in configs:
            if config.split_k == 1:
                check_config(group, x, weight, config, SIX_SMS, activation)


@on_gpu
@pytest.mark.parametrize(("transposes_x", "transposes_weight"), [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize("m", [24, 392])
def test_transposed_operands_are_exact_with_every_candidate(group, m, transposes_x, transposes_weight):
    skip_unless_hopper(group.device)
    x, weight = make_integer_operands("fp16", m, 688, 1000, group.device)
    if transposes_x:
        x = x.T.contiguous().T
    if transposes_weight:
        weight = weight.T.contiguous().T
    expected = multiply_in_fp64(x, weight)
    for config in get_candidates(make_problem(SIX_SMS, x, weight, GemmOptions()), SIX_SMS):
        out, _ = run_linear_for_target(SIX_SMS, x, weight, None, GemmOptions(config=config))
        assert_equal(out, expected)


@given(st.integers(1, 2000), st.integers(1, 500), st.sampled_from([None, "swiglu"]), st.data())
def test_mbarrier_expects_the_bytes_that_the_tma_boxes_load(m, n_over_16, activation, data):
    """With any other byte count, the kernel would hang."""
    n = 16 * n_over_16
    x = torch.empty(m, 512, dtype=torch.bfloat16, device="meta")
    weight = torch.empty(n, 512, dtype=torch.bfloat16, device="meta")
    target = Target(90, 132)
    config = data.draw(st.sampled_from(get_dynamic_n_configs(x, weight, target, activation)))
    config = replace(config, split_k=1)
    builder = GemmBuilder(target, x, weight, None, GemmOptions(activation, config=config))
    (launch,) = builder.build_launches(*builder.allocate_outputs())
    operands, scheduler, _, _, mainloop_config, _ = launch.args
    for loader in (operands.x, operands.weight, operands.tail):
        assert get_box_bytes(loader.descriptor) == 128 * loader.box_rows
        assert loader.num_boxes == loader.multicast_size
        assert loader.multicast_size == 1 or loader.box_rows % 8 == 0
    assert operands.weight.last_row + config.active_n == n
    assert m % config.block_m in (0, operands.tail.box_rows)
    assert launch.grid % launch.cluster_size == 0
    assert scheduler.count % launch.cluster_size == 0
    assert mainloop_config.num_stages >= 3
