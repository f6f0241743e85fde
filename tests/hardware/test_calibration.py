"""Validate the cost model against times that NVIDIA published for real nodes (github.com/ai-dynamo/aiconfigurator)."""

from pathlib import Path

import pytest

from distgemm.hardware import predict_collective_us
from distgemm.hardware.calibration import DEFAULT_PARAMS, fit_params, read_samples

PUBLISHED_TIMES = Path(__file__).resolve().parents[3] / "shared" / "data" / "published_collectives.csv"
pytestmark = pytest.mark.skipif(
    not PUBLISHED_TIMES.exists(), reason=f"the published times are not at {PUBLISHED_TIMES}"
)


@pytest.fixture(scope="module")
def samples():
    return read_samples(PUBLISHED_TIMES)


def test_the_median_error_on_held_out_sizes_is_within_ten_percent(samples):
    errors = DEFAULT_PARAMS.compute_median_errors([sample for sample in samples if sample.is_held_out])
    assert set(errors) == {3, 4, 5}
    assert max(errors.values()) <= 0.10


def test_the_default_parameters_match_a_fit_to_the_training_sizes(samples):
    fitted = fit_params([sample for sample in samples if not sample.is_held_out])
    predicted = [
        predict_collective_us(sample.collective, sample.nbytes, sample.world_size, sample.topology, "nccl")
        for sample in samples
    ]
    assert predicted == pytest.approx([fitted.predict_time_us(sample) for sample in samples], rel=0.02)


@pytest.mark.parametrize("world_size", [2, 8])
def test_a_fit_generalizes_to_a_held_out_world_size(samples, world_size):
    fitted = fit_params([sample for sample in samples if sample.world_size != world_size])
    assert (
        max(fitted.compute_median_errors([sample for sample in samples if sample.world_size == world_size]).values())
        <= 0.12
    )


def test_the_ll_model_is_close_to_tensorrt_llm_on_small_all_reduces():
    small_samples = [sample for sample in read_samples(PUBLISHED_TIMES, "TRTLLM") if sample.nbytes <= 16384]
    predicted = [
        predict_collective_us("all_reduce", sample.nbytes, sample.world_size, sample.topology, "packets")
        for sample in small_samples
    ]
    assert len(small_samples) == 28
    assert predicted == pytest.approx([sample.time_us for sample in small_samples], rel=0.15)
