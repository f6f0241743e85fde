"""These tests cover the table of GEMM backends, and the GPU properties that reach them through `Target`."""

import logging
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import distgemm as dg
from distgemm.gemm.backends import registry
from distgemm.gemm.backends.base import GemmBackend
from distgemm.gemm.builder import GemmBuilder, GemmOptions, get_group_m
from distgemm.gemm.config import GemmConfig
from distgemm.gemm.heuristics.cost_model import CostModel
from distgemm.gemm.heuristics.select import estimate_us
from distgemm.gemm.linear import build_linear
from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.target import Target, get_target, stream_sms

H100 = Target(90, 132)
MOCK_TARGET = Target(999, 132)
MOCK_KERNEL = object()
MOCK_TIMES_US = {GemmConfig(64, 64, 16): 2.0, GemmConfig(128, 64, 16): 1.0}


class MockBackend(GemmBackend):
    """This backend supports only 16-bit operands, and has a block_k that no other backend proposes."""

    name = "mock"

    def supports(self, problem, target):
        return problem.mma_kind == "16-bit"

    def get_tile_configs(self, problem, target):
        return list(MOCK_TIMES_US)

    def get_candidates(self, problem, target):
        return list(MOCK_TIMES_US)

    def get_cost_model(self, config, problem, target):
        return CostModel(formula=lambda config, problem, target, params: params[config], params=MOCK_TIMES_US)

    def implements(self, config):
        return config in MOCK_TIMES_US

    def get_warpgroup_tile(self, config, problem):
        return config.block_m, 32

    def convert_dense_operands(self, config, operands):
        return SimpleNamespace(converted=operands)

    def build_launch(self, config, problem, target, args):
        return KernelLaunch(kernel=MOCK_KERNEL, grid=args.scheduler.count, args=(args.operands, config))


def make_meta_matrix(rows, columns=4096, dtype=torch.bfloat16):
    return torch.empty(rows, columns, dtype=dtype, device="meta")


def make_builder(target, m, n, format=None, **options):
    weight = make_meta_matrix(n)
    if format:
        weight = dg.quantize(weight, format)
    return GemmBuilder(target, make_meta_matrix(m), weight, None, GemmOptions(**options))


def test_one_table_entry_adds_an_architecture(monkeypatch):
    monkeypatch.setitem(registry.BACKENDS_BY_ARCH, MOCK_TARGET.arch, (MockBackend(),))
    _, (launch,) = build_linear(MOCK_TARGET, make_meta_matrix(256), make_meta_matrix(512), None, GemmOptions())
    operands, config = launch.args
    assert launch.kernel is MOCK_KERNEL
    assert config == GemmConfig(128, 64, 16)
    assert launch.grid == 2 * 8
    assert (operands.converted.block_m, operands.converted.block_n) == (128, 32)

    # A problem that the backend does not support falls back to the generic backend.
    fp32_matrix = make_meta_matrix(256, dtype=torch.float32)
    assert GemmBuilder(MOCK_TARGET, fp32_matrix, fp32_matrix, None, GemmOptions()).backend is registry.GENERIC_BACKEND


@pytest.mark.parametrize(
    ("arch", "m", "options", "backend_name"),
    [
        (90, 4096, {}, "sm90_dynamic_n"),
        (90, 4096, {"fp32_output": True}, "sm90"),
        (90, 4096, {"format": "int4"}, "sm90"),
        (90, 8, {}, "sm90"),
        (90, 4096, {"batch_invariant": True}, "generic"),
        (80, 4096, {}, "generic"),
        (100, 4096, {}, "generic"),
    ],
)
def test_problem_runs_in_the_expected_backend_and_is_logged(caplog, arch, m, options, backend_name):
    with caplog.at_level(logging.DEBUG, "distgemm.gemm.builder"):
        builder = make_builder(Target(arch, 132), m, 4096, **options)
    assert builder.backend.name == backend_name
    assert f"{backend_name} backend with {builder.config}" in caplog.text


def test_gemm_code_does_not_compare_architectures():
    comparison = re.compile(r"\barch(\([^)]*\))? *([<>]=?|[=!]=|in \()|get_arch\([^)]*\) *[<>=!]")
    paths = sorted((Path(dg.__file__).parent / "gemm").rglob("*.py"))
    assert paths
    assert [path.name for path in paths if comparison.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(("arch", "format"), [(80, None), (90, None), (90, "int4")])
def test_higher_memory_bandwidth_shortens_a_memory_bound_estimate(arch, format):
    target = Target(arch, 132)
    builder = make_builder(target, 1, 32768, format)
    faster_target = target._replace(memory_gbs=4800)
    faster_us = estimate_us(builder.config, builder.problem, faster_target)
    assert faster_us < 0.95 * estimate_us(builder.config, builder.problem, target)


def test_smaller_l2_gets_a_smaller_raster_group_and_no_prefetch():
    def get_prefetcher(target):
        builder = make_builder(target, 8, 1024, config=GemmConfig(16, 64, 128))
        return builder.build_launches(*builder.allocate_outputs())[0].args[3]

    small_l2 = H100._replace(l2_bytes=6 * 2**20)
    assert get_group_m(H100) == 16
    assert get_group_m(small_l2) == 4
    assert get_prefetcher(H100) is not None
    assert get_prefetcher(small_l2) is None


@pytest.mark.parametrize(
    ("name", "memory_clock_khz", "l2_mib", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 2_619_000, 50, H100),
        ("NVIDIA H200", 3_201_000, 60, Target(90, 132, memory_gbs=4800, l2_bytes=60 * 2**20)),
        ("an unlisted GPU", 1_000_000, 40, Target(90, 132, memory_gbs=1280, l2_bytes=40 * 2**20)),
        ("an unlisted GPU", 0, 0, H100),
    ],
)
def test_target_has_the_memory_system_of_its_gpu(monkeypatch, name, memory_clock_khz, l2_mib, expected):
    properties = SimpleNamespace(
        name=name,
        major=9,
        minor=0,
        multi_processor_count=132,
        memory_clock_rate=memory_clock_khz,
        memory_bus_width=5120,
        L2_cache_size=l2_mib * 2**20,
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    limited_stream = 1234
    monkeypatch.setitem(stream_sms, limited_stream, 16)
    get_uncached_target = get_target.__wrapped__
    assert get_uncached_target(0) == expected
    assert get_uncached_target(0, limited_stream, 4) == expected._replace(sms=12)
