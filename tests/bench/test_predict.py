"""The cost model's predictions for workloads and collectives."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgemm.bench.predict import DEFAULT_GPUS, predict_collective, predict_workload
from distgemm.bench.workload import Workload
from distgemm.hardware import DeviceTopology

LLAMA = Workload("70b", hidden=8192, intermediate=28672)
H100 = DeviceTopology.from_name("h100")


def predict_rows(workload, world_size=8, topology=H100):
    return {(row.operation, row.library): row for row in predict_workload(workload, topology, world_size).workloads}


def test_flops_and_bytes_are_per_rank():
    rows = predict_rows(LLAMA)
    assert rows["all_gather_linear", "distgemm"].flops == 2 * 8192 * 7168 * 8192
    assert rows["linear_reduce_scatter", "distgemm"].flops == 2 * 8192 * 8192 * 3584
    assert rows["mlp", "distgemm"].wire_bytes == 2 * (8192 * 8192 * 2) * 7 / 8


def test_a_token_is_sent_once_to_each_rank_with_its_experts():
    one_expert_per_rank = Workload("moe", hidden=1024, intermediate=512, tokens=(8192,), experts=8, top_k=1, shared=256)
    rows = predict_rows(one_expert_per_rank)
    assert rows["moe", "distgemm"].flops == pytest.approx(6 * 1024 * 1024 * 512)
    assert rows["moe_layer", "distgemm"].flops == pytest.approx(6 * 1024 * 1024 * (512 + 256))
    assert rows["moe", "distgemm"].wire_bytes == pytest.approx(2 * 1024 * 1024 * 2 * 7 / 8)
    one_group = predict_rows(replace(one_expert_per_rank, experts=64, top_k=8, groups=8))
    assert one_group["moe", "distgemm"].wire_bytes == pytest.approx(rows["moe", "distgemm"].wire_bytes)


def test_a_large_group_is_communication_bound_and_a_small_one_gemm_bound():
    small = predict_rows(LLAMA, world_size=2)["mlp", "distgemm"]
    large = predict_rows(LLAMA, world_size=72)["mlp", "distgemm"]
    assert small.gemm_us > small.wire_us
    assert large.gemm_us < large.wire_us


def test_fp8_halves_the_gemm_time_but_not_the_communication_time():
    bf16 = predict_rows(LLAMA)["mlp", "distgemm"]
    fp8 = predict_rows(replace(LLAMA, format="fp8"))["mlp", "distgemm"]
    assert (fp8.gemm_us, fp8.wire_us) == pytest.approx((bf16.gemm_us / 2, bf16.wire_us), rel=0.01)


@pytest.mark.parametrize(("num_tokens", "world_size"), [(16, 8), (8192, 1)])
def test_one_tile_or_one_rank_has_no_overlap(num_tokens, world_size):
    rows = predict_rows(replace(LLAMA, tokens=(num_tokens,)), world_size)
    assert rows["mlp", "distgemm"].time_us == rows["mlp", "baseline"].time_us


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 2**16), st.integers(1, 72), st.sampled_from(DEFAULT_GPUS), st.booleans())
def test_the_overlapped_time_is_between_the_max_and_the_sum_of_gemm_and_communication(
    num_tokens, world_size, gpu, sequence_parallel
):
    workload = replace(LLAMA, tokens=(num_tokens,), sequence_parallel=sequence_parallel)
    for row in predict_rows(workload, world_size, DeviceTopology.from_name(gpu)).values():
        assert max(row.gemm_us, row.wire_us) <= row.time_us <= row.gemm_us + row.wire_us


def test_distgemm_falls_back_to_nccl_where_nccl_is_faster():
    paths = [predict_collective("all_reduce", nbytes, H100, 8, "distgemm").path for nbytes in (2**14, 2**30)]
    assert paths == ["packets", "nccl"]


def test_no_overlap_is_predicted_before_hopper():
    rows = predict_workload(LLAMA, DeviceTopology.from_name("a100"), 8).workloads
    assert {round(row.hidden, 9) for row in rows} == {0}
