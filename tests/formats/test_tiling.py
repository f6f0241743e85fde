"""`quantize` processes a large weight in tiles, which bounds its memory and changes no bit."""

import itertools
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import random_normal
from distgemm.formats import quantization, tiling

from ..marks import on_gpu
from .test_quantized import FORMAT_CASES

CASES = [*FORMAT_CASES, ("int4", {"scaling": "row", "zero_points": True})]
# One case for each path through the quantization code.
MEMORY_CASES = [(format, {}) for format in ("fp8", "mxfp8", "mxfp6", "mxfp4", "sparse24")]
MEMORY_CASES += [("int8", {"scaling": "tensor"}), ("fp8", {"scaling": "block"}), ("int4", {"zero_points": True})]


def measure_peak_cpu_bytes(function):
    """Return the peak bytes that `function` holds, including temporaries inside torch's operators."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_tiles_change_no_bit(format, options):
    # The tiles split the columns, then the rows, then only the experts.
    for shape, tile_elements in (((2, 3, 300), 128), ((2, 130, 140), 2**14), ((300, 70), 2**14), ((5, 3, 70), 800)):
        weight = random_normal(*shape, seed=0)
        weight[..., 1, :] = 0
        if len(shape) == 3:
            weight[0, 2, -1] = torch.inf
        expected = dg.quantize(weight, format, **options)
        with mock.patch.object(tiling, "MAX_TILE_ELEMENTS", tile_elements):
            actual = dg.quantize(weight, format, **options)
        assert actual.layout == expected.layout
        for name, component in expected.components.items():
            assert_equal(actual.components[name].float(), component.float())


@pytest.mark.parametrize(("format", "options"), MEMORY_CASES, ids=str)
def test_input_result_and_temporaries_stay_within_three_times_the_input(format, options):
    weight = torch.ones(1024, 1024, dtype=torch.bfloat16)
    assert 0 < measure_peak_cpu_bytes(lambda: dg.quantize(weight, format, **options)) <= 2 * weight.nbytes


@pytest.mark.parametrize("shape", [(4, 256 * 1024), (2, 512, 1024), (128, 64, 128)], ids=str)
def test_the_peak_is_bounded_for_any_shape(shape):
    weight = torch.ones(shape, dtype=torch.bfloat16)
    assert 0 < measure_peak_cpu_bytes(lambda: dg.quantize(weight, "nvfp4")) <= 2 * weight.nbytes


def test_a_small_weight_is_not_tiled():
    with mock.patch.object(quantization, "assemble_tiles") as assemble_tiles:
        assert dg.quantize(torch.ones(256, 256), "int8").dequantize().eq(1).all()
    assemble_tiles.assert_not_called()


@on_gpu
def test_the_peak_on_a_gpu_is_within_three_times_the_input(group):
    weight = torch.randn(8192, 4096, dtype=torch.bfloat16, device=group.device)
    for format, options in CASES:
        torch.cuda.reset_peak_memory_stats()
        allocated_bytes = torch.cuda.memory_allocated()
        dg.quantize(weight, format, **options)
        assert torch.cuda.max_memory_allocated() - allocated_bytes <= 3 * weight.nbytes, (format, options)
