"""This module checks and times sharded decoder layers against unmodified transformers on one device."""

import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.bench.layers.base import DTYPES, AccuracyResult, LayerBenchmark, check_memory
from distgemm.bench.layers.liger import create_liger_model
from distgemm.bench.timing import Call, benchmark_interleaved, measure_peak_bytes
from distgemm.bench.workload import Workload
from distgemm.cases.compare import get_reference_dtype
from distgemm.cases.inputs import random_normal
from distgemm.comm.group import Group
from distgemm.formats import quantize
from distgemm.models import parallelize
from distgemm.nn import use_fp8

PASSES = ("prefill", "decode", "train")
CONTEXT_TOKENS = 256  # in the KV cache before the first decode step
MAX_DECODE_STEPS = 64
TIMING_ROUNDS = 15
CHECKED_TOKENS = 32
BYTE_VOCABULARY_SIZE = 256  # its embedding and LM head cost next to nothing
MAX_TRAINING_SEQUENCE_LENGTH = 256
META = torch.device("meta")


class DecoderConfig(NamedTuple):
    """This record specifies the model to build and the passes to time."""

    config: dict[str, Any]  # as in a config.json
    layer_count: int
    passes: tuple[str, ...] = PASSES
    whole_model: bool = False  # include the embedding, the LM head and the loss
    compiled: bool = False
    includes_peers: bool = False  # also time compiled transformers and Liger, and measure peak memory


class DecoderTime(NamedTuple):
    """This record holds the times of one pass. Its field names are the keys of `distgemm run --layers --json`."""

    operation: str
    tokens: int
    time_us: float
    transformers_us: float
    peers_us: dict[str, float]  # by library
    peak_bytes: dict[str, int | None]  # that one call allocates, by library


@torch.no_grad()
def check_layer(group: Group, workload: Workload, decoder: DecoderConfig) -> AccuracyResult:
    """Compare one sharded decoder layer with the original in higher precision.

    The error is that of the median token, because rounding may route a few tokens to other experts. With a format,
    torch's error comes from weights that have been quantized and dequantized.
    """
    dtype = DTYPES[workload.dtype]
    reference_dtype = get_reference_dtype(dtype)
    original = build_original_model(decoder._replace(layer_count=1), group, dtype, BYTE_VOCABULARY_SIZE).eval()
    sharded = parallelize(copy.deepcopy(original), tp=group)
    x = random_normal(1, CHECKED_TOKENS, workload.hidden, seed=0, dtype=dtype, device=group.device)

    def compute_hidden_states(model: Any, embeddings: Tensor) -> Tensor:
        return model.base_model(inputs_embeds=embeddings, use_cache=False)[0]

    original.set_experts_implementation("eager")
    expected = compute_hidden_states(copy.deepcopy(original).to(reference_dtype), x.to(reference_dtype))
    if workload.format:
        sharded.quantize(workload.format)
        for parameter in original.parameters():
            if parameter.dim() > 1:
                parameter.copy_(quantize(parameter, workload.format).dequantize())

    def compute_median_error(model: Any) -> float:
        token_errors = (compute_hidden_states(model, x) - expected).norm(dim=-1) / expected.norm(dim=-1)
        return token_errors.median().item()

    return AccuracyResult(
        token_count=CHECKED_TOKENS, error=compute_median_error(sharded), torch_error=compute_median_error(original)
    )


class DecoderBenchmark(LayerBenchmark):
    """This benchmark holds the original model, and shards a copy of it for each pass."""

    def __init__(self, group: Group, workload: Workload, decoder: DecoderConfig) -> None:
        super().__init__(group, workload)
        self._decoder = decoder
        self._optimizers: dict[Tensor, torch.optim.Optimizer] = {}  # by their first parameter
        vocabulary_size = None if decoder.whole_model else BYTE_VOCABULARY_SIZE
        self.original_model = build_original_model(decoder, group, self.dtype, vocabulary_size)

    def time_passes(self) -> list[DecoderTime]:
        """Time each pass at each token count, and decode at one token. A format other than FP8 skips training."""
        format = self.workload.format
        rows = []
        for pass_name in self._decoder.passes:
            if pass_name == "train" and format not in (None, "fp8"):
                continue
            sharded = parallelize(copy.deepcopy(self.original_model), tp=self.group, gather_logits=False)
            if format and pass_name == "train":
                use_fp8(sharded)
            elif format:
                sharded.quantize(format)
            token_counts = (1,) if pass_name == "decode" else self.workload.tokens
            rows += [self._time_pass(pass_name, sharded, token_count) for token_count in token_counts]
            self._optimizers.clear()
        return rows

    def _time_pass(self, pass_name: str, sharded: Any, token_count: int) -> DecoderTime:
        if self._decoder.compiled or self._decoder.includes_peers:
            torch.compiler.reset()
        call_builders: dict[str, Callable[..., Call]] = {
            "prefill": self._build_prefill,
            "decode": self._build_decode,
            "train": self._build_training_step,
        }
        build_call = call_builders[pass_name]
        rounds = TIMING_ROUNDS if self.group.device.type == "cuda" else 1
        with torch.set_grad_enabled(pass_name == "train"):
            calls = {
                "distgemm": build_call(sharded, token_count, self._decoder.compiled),
                "transformers": build_call(self.original_model, token_count, self._decoder.compiled),
            }
            peak_bytes = {}
            has_peers = self._decoder.includes_peers and pass_name != "decode"
            if has_peers:
                calls |= self._build_peer_calls(build_call, token_count)
            times_us = benchmark_interleaved(self.group, calls, rounds=rounds, warmups=2, graphed=pass_name == "decode")
            if has_peers:
                peak_bytes = {name: measure_peak_bytes(self.group, call) for name, call in calls.items()}
        return DecoderTime(
            operation=pass_name,
            tokens=token_count,
            time_us=times_us.pop("distgemm"),
            transformers_us=times_us.pop("transformers"),
            peers_us=times_us,
            peak_bytes=peak_bytes,
        )

    def _build_peer_calls(self, build_call: Callable[..., Call], token_count: int) -> dict[str, Call]:
        """Return the calls of compiled transformers and, if it is installed, of Liger. They share the weights."""
        calls = {}
        if not self._decoder.compiled:
            calls["compiled transformers"] = build_call(self.original_model, token_count, compiled=True)
        if liger := create_liger_model(self.original_model):
            calls["Liger"] = liger.wrap_call(build_call(liger.model, token_count, compiled=False))
        return calls

    def _make_inputs(self, token_count: int) -> dict[str, Tensor]:
        """Return token ids for the whole model, or embeddings for its layers alone."""
        if not self._decoder.whole_model:
            return {"inputs_embeds": self._draw_normal(1, token_count, self.workload.hidden, seed=0)}
        generator = torch.Generator().manual_seed(0)
        input_ids = torch.randint(
            self.original_model.config.vocab_size, (1, token_count), generator=generator, device="cpu"
        )
        return {"input_ids": input_ids.to(self.group.device)}

    def _get_timed_module(self, model: Any, compiled: bool) -> Any:
        module = model if self._decoder.whole_model else model.base_model
        return torch.compile(module, fullgraph=True, dynamic=False) if compiled else module

    def _build_prefill(self, model: Any, token_count: int, compiled: bool) -> Call:
        module = self._get_timed_module(model.eval(), compiled)
        inputs = self._make_inputs(token_count)
        options = {"logits_to_keep": 1} if self._decoder.whole_model else {}
        return lambda: module(**inputs, **options, use_cache=False)

    def _build_decode(self, model: Any, token_count: int, compiled: bool) -> Call:
        from transformers import StaticCache

        cache = StaticCache(model.config, max_cache_len=CONTEXT_TOKENS + MAX_DECODE_STEPS)
        inputs = self._make_inputs(token_count)
        model.eval().base_model(**self._make_inputs(CONTEXT_TOKENS), past_key_values=cache, use_cache=True)
        module = self._get_timed_module(model, compiled)
        return lambda: module(**inputs, past_key_values=cache, use_cache=True)

    def _build_training_step(self, model: Any, token_count: int, compiled: bool) -> Call:
        module = self._get_timed_module(model.train(), compiled)
        inputs = self._make_inputs(token_count)
        first_parameter = next(model.parameters())
        if first_parameter not in self._optimizers:  # models with the same weights share an optimizer's memory
            self._optimizers[first_parameter] = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        optimizer = self._optimizers[first_parameter]

        def run_training_step() -> None:
            if self._decoder.whole_model:
                loss = module(**inputs, labels=inputs["input_ids"], use_cache=False)[0]
            else:
                hidden_states = module(**inputs, use_cache=False)[0]
                loss = hidden_states.float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return run_training_step


def build_original_model(decoder: DecoderConfig, group: Group, dtype: torch.dtype, vocabulary_size: int | None) -> Any:
    """Build an unsharded transformers model, with the same random weights on every rank.

    `vocabulary_size` overrides that of the config, unless it is None. Raises ValueError if the model cannot fit.
    """
    check_memory(group, "the model", build_model(decoder, dtype, vocabulary_size, META).get_memory_footprint())
    torch.manual_seed(0)
    return build_model(decoder, dtype, vocabulary_size, group.device)


def build_model(decoder: DecoderConfig, dtype: torch.dtype, vocabulary_size: int | None, device: torch.device) -> Any:
    """Build an unsharded transformers model on `device`. `vocabulary_size` is as for `build_original_model`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = dict(decoder.config, num_hidden_layers=decoder.layer_count, pad_token_id=None)
    for key in ("quantization_config", "layer_types", "n_layer"):
        settings.pop(key, None)
    if vocabulary_size:
        settings |= {"vocab_size": vocabulary_size, "bos_token_id": None, "eos_token_id": None}
    config = AutoConfig.for_model(**settings)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


def make_model_config(workload: Workload) -> dict[str, Any]:
    """Return the config of a Llama with the workload's shapes, or of a Mixtral if it has experts.

    Raises:
        ValueError: Neither architecture can express the workload.
    """
    if not workload.heads or workload.activation != "swiglu" or workload.bias or workload.shared:
        raise ValueError(
            f"{workload.name}: a decoder layer needs `heads`, and swiglu with no bias or shared experts; got "
            f"heads={workload.heads}, activation={workload.activation!r}, bias={workload.bias}, "
            f"shared={workload.shared}. For other architectures, pass the model's config.json"
        )
    config: dict[str, Any] = {
        "model_type": "llama",
        "hidden_size": workload.hidden,
        "intermediate_size": workload.intermediate,
        "num_attention_heads": workload.heads,
        "num_key_value_heads": workload.kv_heads or workload.heads,
        "vocab_size": workload.vocabulary,
    }
    if workload.experts:
        config["model_type"] = "mixtral"
        config["num_local_experts"] = workload.experts
        config["num_experts_per_tok"] = workload.top_k
    return config


def compute_learning_curves(
    group: Group, workload: Workload, decoder: DecoderConfig, steps: int
) -> dict[str, list[float]]:
    """Train one model from the same initialization without and with FP8, and return the loss of each step of both.

    The training data is the source of Python's standard library, with one token for each byte.
    """
    source_files = sorted(Path(os.__file__).parent.glob("*.py"))
    text = b"".join(path.read_bytes() for path in source_files)
    sequence_length = min(workload.tokens[0], MAX_TRAINING_SEQUENCE_LENGTH)
    batch_size = workload.tokens[0] // sequence_length
    corpus = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(group.device)
    sequences = corpus.unfold(0, sequence_length, 1)
    base_learning_rate = 0.3 / workload.hidden

    curves: dict[str, list[float]] = {workload.dtype: [], "fp8": []}
    for precision, losses in curves.items():
        model = parallelize(build_original_model(decoder, group, torch.float32, BYTE_VOCABULARY_SIZE), tp=group)
        use_fp8(model, precision == "fp8")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        batch_generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            warmup_factor = 10 * (step + 1) / steps
            decay_factor = 1 - step / steps
            optimizer.param_groups[0]["lr"] = base_learning_rate * min(warmup_factor, decay_factor)
            sequence_indices = torch.randint(len(sequences), (batch_size,), generator=batch_generator, device="cpu")
            input_ids = sequences[sequence_indices].long()
            with torch.autocast(group.device.type, DTYPES[workload.dtype], enabled=workload.dtype != "fp32"):
                loss = model(input_ids, labels=input_ids, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return curves
