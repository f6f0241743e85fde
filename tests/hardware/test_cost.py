"""Properties of the cost model for collectives and GEMMs."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgemm.hardware import (
    ALGORITHMS,
    COLLECTIVES,
    CPU,
    GPU_SPECS,
    MAX_LL_BYTES,
    DeviceTopology,
    get_bus_factor,
    predict_collective_us,
    predict_gemm_us,
)

A100 = DeviceTopology.from_name("a100")
H100 = DeviceTopology.from_name("h100")
B200 = DeviceTopology.from_name("b200")
UNLISTED_TOPOLOGIES = [
    CPU,
    DeviceTopology("unknown GPU"),
    DeviceTopology("V100", nvlink=2, num_links=6, peak_gbs=150.0),
    DeviceTopology("new", nvlink=6, num_links=36, peak_gbs=1800.0, switched=True),
]
topologies = st.sampled_from([*map(DeviceTopology.from_name, GPU_SPECS), *UNLISTED_TOPOLOGIES])
property_settings = settings(derandomize=True, max_examples=200, deadline=None)


def test_bus_factors_are_those_of_nccl_tests():
    factors = {collective: get_bus_factor(collective, 4) for collective in COLLECTIVES}
    assert factors == {
        "all_reduce": 1.5,
        "all_gather": 0.75,
        "reduce_scatter": 0.75,
        "all_to_all": 0.75,
        "broadcast": 1,
        "send": 1,
    }


@property_settings
@given(st.sampled_from(COLLECTIVES), st.integers(0, 2**34), st.integers(1, 72), topologies, st.sampled_from(ALGORITHMS))
def test_more_bytes_never_take_less_time(collective, nbytes, world_size, topology, algorithm):
    small_us = predict_collective_us(collective, nbytes, world_size, topology, algorithm)
    large_us = predict_collective_us(collective, 2 * nbytes + 1, world_size, topology, algorithm)
    assert 0 < small_us <= large_us
    assert math.isfinite(large_us) or algorithm not in ("nccl", "bulk")


@property_settings
@given(st.sampled_from(COLLECTIVES), st.integers(1, 2**34), st.integers(2, 72), st.sampled_from(ALGORITHMS))
def test_no_algorithm_exceeds_the_line_rate_without_nvls(collective, nbytes, world_size, algorithm):
    time_us = predict_collective_us(collective, nbytes, world_size, A100, algorithm)
    busbw_gbs = nbytes * get_bus_factor(collective, world_size) / time_us / 1e3
    assert busbw_gbs < 300


def test_the_fastest_algorithm_depends_on_the_size():
    def select_fastest(nbytes):
        return min(ALGORITHMS, key=lambda algorithm: predict_collective_us("all_reduce", nbytes, 8, A100, algorithm))

    assert (select_fastest(2**14), select_fastest(2**21)) == ("packets", "two_shot")


def test_two_shot_costs_a_reduce_scatter_plus_an_all_gather():
    for nbytes, algorithm in ((2**14, "packets"), (2**26, "bulk")):
        phase_times = [
            predict_collective_us(phase, nbytes, 8, H100, algorithm) for phase in ("reduce_scatter", "all_gather")
        ]
        assert predict_collective_us("all_reduce", nbytes, 8, H100, "two_shot") == pytest.approx(sum(phase_times))


def test_an_unsupported_algorithm_has_infinite_cost():
    assert math.isfinite(predict_collective_us("all_gather", 8 * MAX_LL_BYTES, 8, H100, "packets"))
    assert predict_collective_us("all_gather", 8 * MAX_LL_BYTES + 8, 8, H100, "packets") == math.inf
    assert math.isfinite(predict_collective_us("all_reduce", 1024, 8, H100, "switch"))
    assert predict_collective_us("all_reduce", 1024, 8, A100, "switch") == math.inf
    assert predict_collective_us("all_gather", 1024, 8, H100, "switch") == math.inf


def test_without_a_switch_only_the_links_within_the_group_count():
    directly_connected = replace(H100, switched=False, num_direct_peers=3)
    assert [directly_connected.get_nvlink_gbs(world_size) for world_size in (2, 4, 8)] == [150, 450, None]
    no_links = DeviceTopology("H100", H100.gpu_spec)
    pcie_us = predict_collective_us("all_gather", 2**26, 8, no_links, "nccl")
    assert predict_collective_us("all_gather", 2**26, 8, directly_connected, "nccl") == pcie_us


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "measured_us"),
    [
        (8192, 7168, 8192, "bf16", 1250),
        (8192, 7168, 8192, "fp8", 728),
        (16, 7168, 8192, "bf16", 42.1),
        (16, 28672, 4096, "bf16", 80.9),
    ],
)
def test_the_roofline_is_near_cublas_on_an_h100(m, n, k, dtype, measured_us):
    assert predict_gemm_us(m, n, k, dtype, H100) == pytest.approx(measured_us, rel=0.12)


def test_an_unknown_gpu_is_modeled_by_its_nvlink_generation():
    expected_us = predict_gemm_us(4096, 4096, 4096, "bf16", B200)
    assert predict_gemm_us(4096, 4096, 4096, "bf16", replace(B200, gpu_spec=None)) == expected_us


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: predict_collective_us("gather", 8, 2, H100, "nccl"), "'gather'.*all_gather"),
        (lambda: predict_collective_us("send", 8, 2, H100, "link"), "'link'.*packets"),
        (lambda: predict_collective_us("send", -8, 2, H100, "nccl"), "-8"),
        (lambda: predict_gemm_us(1, 1, 1, "fp64", H100), "'fp64'.*bf16"),
        (lambda: DeviceTopology.from_name("h1000"), "'h1000'.*H100"),
    ],
)
def test_an_error_names_the_invalid_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
