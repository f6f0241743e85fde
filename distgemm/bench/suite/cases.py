"""Enumerate the cases of `bench all`, in order of priority."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from distgemm.bench.layers.decoder import make_model_config
from distgemm.bench.workload import BUILTIN_WORKLOAD, Workload
from distgemm.spawn.modes import get_unsupported_reason

# Each feature's weight formats, of which the first is its default. None means unquantized.
FEATURES: dict[str, tuple[str | None, ...]] = {
    "dense": (None,),
    "fp8": ("fp8",),
    "int8": ("int8",),
    "packed": ("int4", "mxfp4", "nvfp4", "mxfp8", "mxfp6", "sparse24"),
    "collectives": (None,),
    "fused": (None, "fp8", "int4"),
    "arrived": (None,),  # the GEMM of a fused operation, with no data to wait for
    "experts": (None, "fp8", "mxfp4"),
    "models": (None, "fp8", "int4"),
    "startup": (None,),
}
GEMM_FEATURES = ("dense", "fp8", "int8", "packed")
INTERFACES = ("function", "layer", "model")
STYLES = ("graphed", "eager", "compiled", "host", "growth")
PASSES = ("forward", "backward")
DEFAULT_TOKEN_COUNTS = (1, 16, 128, 1024, 4096, 32768)
DEFAULT_WORLD_SIZES = (1, 2, 4, 8)
MAX_DECODE_TOKENS = 64  # up to this count, a fused MLP all-reduces instead of using sequence parallelism

_STYLES_BY_MODE = {
    "cpu": ("eager", "compiled", "growth"),
    "gpus": STYLES,
    "shared": ("host",),
    "sliced": ("graphed", "growth"),
    "scale": ("graphed", "growth"),
}

# No heuristic was fitted on these shapes, except that Phi-4's informed the fused operations' tile sizes and order.
UNTUNED_WORKLOADS = (
    Workload("phi-4", hidden=5120, intermediate=17920, heads=40, kv_heads=10, vocabulary=100352),
    Workload("mistral-small-24b", hidden=5120, intermediate=32768),
    Workload("gemma-3-27b", hidden=5376, intermediate=21504, activation="geglu_tanh"),
    Workload("glm-4.5-air", hidden=4096, intermediate=1408, experts=128, top_k=8, shared=1408),
)
CPU_WORKLOADS = (
    BUILTIN_WORKLOAD,
    Workload("built-in experts", hidden=128, intermediate=128, dtype="fp32", experts=8, top_k=2, shared=128),
)
STARTUP_WORKLOAD = Workload("llama-3.1-70b", hidden=8192, intermediate=28672, heads=64, kv_heads=8, ranks=8)


class ModelSpec(NamedTuple):
    """A model to benchmark."""

    workload: Workload
    config: dict[str, Any] | None = None  # the Hugging Face config of a decoder layer, if one can be built


class BenchmarkCase(NamedTuple):
    """One point on every axis of the suite."""

    feature: str
    model: ModelSpec  # its workload has the case's format and a single token count
    interfaces: tuple[str, ...]
    style: str
    passes: str
    world_size: int
    mode: str

    @property
    def workload(self) -> Workload:
        return self.model.workload

    @property
    def num_tokens(self) -> int:
        return self.workload.tokens[0]

    @property
    def is_backward(self) -> bool:
        return self.passes == "backward"

    def __str__(self) -> str:
        labels = (self.feature, self.workload.name, self.workload.format, "+".join(self.interfaces), self.style)
        title = " ".join(label for label in labels if label)
        return f"{title} {self.passes}, {self.num_tokens} tokens, {self.world_size} {self.mode}"


class CaseFilter(NamedTuple):
    """The requested values of each axis."""

    models: Sequence[ModelSpec]
    features: Sequence[str] = tuple(FEATURES)
    interfaces: Sequence[str] = INTERFACES
    styles: Sequence[str] = STYLES
    passes: Sequence[str] = PASSES
    token_counts: Sequence[int] = DEFAULT_TOKEN_COUNTS
    world_sizes: Sequence[int] = DEFAULT_WORLD_SIZES
    mode: str | None = None


def make_model_spec(workload: Workload, config: dict[str, Any] | None = None) -> ModelSpec:
    """Pair `workload` with `config`, or with a config derived from it if it describes a decoder layer."""
    try:
        return ModelSpec(workload, config or make_model_config(workload))
    except ValueError:
        return ModelSpec(workload)


def list_cases(case_filter: CaseFilter) -> list[BenchmarkCase]:
    """Return one case of each feature, and then the rest by priority. Features alternate within a priority."""
    keyed_cases = []
    for feature in case_filter.features:
        counts_by_priority: Counter[int] = Counter()
        for priority, case in _generate_cases(feature, case_filter):
            counts_by_priority[priority] += 1
            keyed_cases.append(((priority, counts_by_priority[priority]), case))
    cases = [case for _, case in sorted(keyed_cases, key=lambda keyed_case: keyed_case[0])]

    first_by_feature: dict[str, BenchmarkCase] = {}
    for case in cases:
        first_by_feature.setdefault(case.feature, case)
    first_cases = [first_by_feature[feature] for feature in case_filter.features if feature in first_by_feature]
    return first_cases + [case for case in cases if case not in first_cases]


def _generate_cases(feature: str, case_filter: CaseFilter) -> Iterator[tuple[int, BenchmarkCase]]:
    """Yield each supported case of `feature` after its priority. Lower values run first."""
    if feature == "startup":
        yield from _generate_startup_cases(case_filter)
        return
    axes = product(
        enumerate(_select_models(feature, case_filter.models)),
        enumerate(FEATURES[feature]),
        case_filter.styles,
        case_filter.passes,
        case_filter.token_counts,
        case_filter.world_sizes,
    )
    for (model_index, model), (format_index, format), style, passes, num_tokens, world_size in axes:
        is_fused_decode = feature == "fused" and num_tokens <= MAX_DECODE_TOKENS
        sequence_parallel = model.workload.sequence_parallel and not is_fused_decode
        workload = replace(model.workload, format=format, tokens=(num_tokens,), sequence_parallel=sequence_parallel)
        penalty = 0
        if model_index > 0:
            penalty += 2
        if format_index > 0:
            penalty += 2 + format_index // 2
        modes = _select_modes(world_size, style, case_filter.mode)
        for mode, interface_group in product(modes, _get_interface_groups(feature)):
            case = BenchmarkCase(
                feature=feature,
                model=model._replace(workload=workload),
                interfaces=tuple(interface for interface in interface_group if interface in case_filter.interfaces),
                style=style,
                passes=passes,
                world_size=world_size,
                mode=mode,
            )
            if case.interfaces and _is_supported(case):
                yield _get_priority(case) + penalty, case


def _generate_startup_cases(case_filter: CaseFilter) -> Iterator[tuple[int, BenchmarkCase]]:
    """Yield the cases that time `dg.prepare`, with and without sequence parallelism. One process runs each."""
    is_requested = (
        "layer" in case_filter.interfaces
        and "eager" in case_filter.styles
        and "forward" in case_filter.passes
        and STARTUP_WORKLOAD.ranks in case_filter.world_sizes
    )
    if not is_requested or case_filter.mode == "cpu" or not torch.cuda.device_count():
        return
    prefill = replace(STARTUP_WORKLOAD, tokens=(max(case_filter.token_counts),))
    decode = replace(prefill, name=f"{prefill.name}-decode", sequence_parallel=False)
    for priority, workload in ((0, prefill), (3, decode)):
        case = BenchmarkCase(
            feature="startup",
            model=ModelSpec(workload),
            interfaces=("layer",),
            style="eager",
            passes="forward",
            world_size=1,
            mode="gpus",
        )
        yield priority, case


def _select_models(feature: str, models: Sequence[ModelSpec]) -> list[ModelSpec]:
    """Return the models that `feature` applies to, with its default model first."""
    if feature == "collectives":
        return list(models[:1])
    if feature == "models":
        return [model for model in models if model.config is not None]
    if feature == "experts":
        return [model for model in models if model.workload.experts]
    dense_models = [model for model in models if not model.workload.experts]
    if feature in GEMM_FEATURES and dense_models:  # rotate, so that these features' first cases cover several models
        first_index = GEMM_FEATURES.index(feature) % len(dense_models)
        return dense_models[first_index:] + dense_models[:first_index]
    return dense_models


def _get_interface_groups(feature: str) -> list[tuple[str, ...]]:
    """Return the interfaces of `feature`. Those of one group are timed in one case."""
    if feature in GEMM_FEATURES:
        return [("function",), ("layer",)]
    if feature in ("collectives", "arrived"):
        return [("function",)]
    if feature == "models":
        return [("model",)]
    return [("function", "layer")]


def _select_modes(world_size: int, style: str, requested_mode: str | None) -> list[str]:
    """Return the rank modes in which this machine runs a case."""
    if requested_mode == "cpu" or not torch.cuda.device_count():
        return ["cpu"]
    if world_size == 1:
        candidates = ["gpus"]
    elif requested_mode:
        candidates = [requested_mode]
    elif not get_unsupported_reason("gpus", world_size):
        return ["gpus"]
    elif style == "host":
        return ["shared"]  # only ranks that are processes have NCCL, and CPU time that no other rank uses
    else:
        candidates = ["scale", "sliced"]
    return [mode for mode in candidates if not get_unsupported_reason(mode, world_size)]


def _is_supported(case: BenchmarkCase) -> bool:
    """Return whether the case can run and measures something."""
    feature = case.feature
    num_tokens = case.num_tokens
    if case.style not in _STYLES_BY_MODE[case.mode]:
        return False
    if case.mode == "scale" and num_tokens < 1024:  # simulated peers do not implement the LL protocol
        return False
    if case.is_backward and case.workload.format is not None:
        return False
    if case.style == "host" and (feature != "fused" or num_tokens > 1024):
        return False
    if case.style == "growth":
        min_tokens = 1 if case.mode == "cpu" else 1024
        if feature not in ("fused", "experts") or not min_tokens <= num_tokens <= 8192:
            return False

    if feature in GEMM_FEATURES:
        return case.world_size == 1
    if feature == "arrived":
        return case.world_size == 1 and case.style == "graphed" and not case.is_backward and num_tokens >= 1024
    if feature == "collectives":
        return case.world_size > 1 and not case.is_backward and case.style != "compiled"
    if feature == "fused":
        return case.world_size > 1
    if feature == "models":
        is_decode = num_tokens == 1 and not case.is_backward
        return case.mode in ("gpus", "cpu") and (case.style != "graphed" or is_decode)
    return True


def _get_priority(case: BenchmarkCase) -> int:
    """Return the distance from the feature's default case. A change costs more if it is slow or less informative."""
    if case.style == "host":
        return _get_host_priority(case)
    token_penalty = _get_token_penalty(case)
    priority = token_penalty + _get_style_penalty(case)
    if case.feature in GEMM_FEATURES and case.interfaces == ("layer",):
        priority += 1
    if case.is_backward and (case.world_size == 1 or case.style == "growth" or token_penalty > 0):
        priority += 1
    if case.mode == "sliced" and (case.feature != "collectives" or case.num_tokens > 128):
        priority += 1
    if case.world_size == 1 and case.feature == "experts":
        priority += 1
    if case.world_size not in (1, 8):
        priority += 3
    return priority


def _get_host_priority(case: BenchmarkCase) -> int:
    priority = 1 + {128: 0, 16: 1}.get(case.num_tokens, 3)
    if case.world_size > 2:
        priority += 3
    if case.is_backward:
        priority += 2
    return priority


def _get_token_penalty(case: BenchmarkCase) -> int:
    if case.feature == "models":
        penalties = {4096: 0, 1024: 2, 1: 1 if case.style == "graphed" else 3}
    elif case.feature == "experts" and case.mode == "scale" and case.style != "growth":
        penalties = {32768: 0, 16: 1, 1024: 2, 4096: 2}
    else:
        penalties = {4096: 0, 16: 1, 1024: 2, 32768: 2}
    return penalties.get(case.num_tokens, 3)


def _get_style_penalty(case: BenchmarkCase) -> int:
    if case.style == "eager":
        return 0 if case.feature == "models" or case.num_tokens == 16 else 2
    if case.style == "compiled":
        return 1 if case.feature == "dense" and case.interfaces == ("layer",) else 4
    return 1 if case.style == "growth" else 0
