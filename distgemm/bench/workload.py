"""A workload describes one layer: its shapes, its token counts and its parallelism."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from distgemm.bench.schema import (
    convert_fields,
    convert_value,
    make_choice_constraint,
    make_range_constraint,
    raise_invalid_value,
)
from distgemm.experts.routing import Routing
from distgemm.formats import FORMATS
from distgemm.gemm.permute import MAX_EXPERTS
from distgemm.kernels.elementwise.activations import GLU_ACTIVATIONS, PLAIN_ACTIVATIONS

MAX_DIMENSION = 2**20
MAX_TOKENS = 2**24
MAX_RANKS = 1024

_NAME_DESCRIPTION = "one line of text, of at most 200 characters"
Name = Annotated[str, Meta(min_length=1, max_length=200, description=_NAME_DESCRIPTION)]
Dimension = Annotated[int, make_range_constraint(1, MAX_DIMENSION)]
TokenCount = Annotated[int, make_range_constraint(1, MAX_TOKENS)]
TokenCounts = Annotated[
    tuple[int, ...], Meta(min_length=1, max_length=64, description="1 to 64 integers, as [16, 512]")
]
ExpertCount = Annotated[int, make_range_constraint(1, MAX_EXPERTS)]
Activation = Annotated[str, make_choice_constraint((*PLAIN_ACTIVATIONS, *GLU_ACTIVATIONS))]
GluActivation = Annotated[str, make_choice_constraint(GLU_ACTIVATIONS)]


@dataclass(frozen=True)
class Workload:
    """An MLP, or with `experts` an MoE layer. The fields are the keys of a TOML workload; see docs/workloads.md.

    Raises:
        ValueError: a field violates its annotation, or conflicts with another. The message names it and its value.
    """

    name: Name
    hidden: Dimension
    intermediate: Dimension  # the second GEMM's K; with a GLU activation, the first GEMM's N is twice this
    activation: Activation = "swiglu"
    tokens: TokenCounts = (8192,)  # each is the total of all ranks
    ranks: Annotated[int, make_range_constraint(1, MAX_RANKS)] | None = None
    dtype: Literal["bf16", "fp16", "fp32"] = "bf16"
    format: Annotated[str, make_choice_constraint(FORMATS)] | None = None
    bias: bool = False
    sequence_parallel: bool = True
    # An MoE layer, in which `intermediate` is the size of each expert.
    experts: ExpertCount | None = None
    top_k: ExpertCount | None = None
    groups: ExpertCount = 1
    top_groups: ExpertCount = 1
    shared: Annotated[int, make_range_constraint(0, MAX_DIMENSION)] = 0  # the shared experts' intermediate size
    # A full decoder layer.
    heads: Dimension | None = None
    kv_heads: Dimension | None = None
    vocabulary: Dimension = 32000

    def __post_init__(self) -> None:
        # Validating here also covers command-line options, which are applied with `dataclasses.replace`.
        convert_fields(Workload, vars(self))
        if not self.name.isprintable():
            raise_invalid_value("name", self.name, _NAME_DESCRIPTION)
        for token_count in self.tokens:
            convert_value("tokens", token_count, TokenCount)
        if self.heads is not None:
            has_even_head_dim = self.hidden % (2 * self.heads) == 0
            if not has_even_head_dim or self.heads % (self.kv_heads or 1):
                expected = f"a multiple of kv_heads={self.kv_heads} that gives hidden={self.hidden} an even head_dim"
                raise_invalid_value("heads", self.heads, expected)
        if self.experts is not None:
            self._check_moe_fields(self.experts)
        elif self.top_k is not None or self.groups != 1 or self.top_groups != 1 or self.shared != 0:
            raise ValueError("experts is missing: top_k, groups, top_groups and shared describe an MoE layer")

    def _check_moe_fields(self, num_experts: int) -> None:
        convert_value("top_k", self.top_k, ExpertCount)
        convert_value("activation", self.activation, GluActivation)
        if not self.sequence_parallel:
            raise_invalid_value("sequence_parallel", False, "true, since each rank of an MoE layer has its own tokens")
        self.routing.check(num_experts)

    @property
    def routing(self) -> Routing:
        """The router's configuration. Grouped routing scores with a sigmoid, as DeepSeek-V3 does."""
        scoring = "sigmoid" if self.groups > 1 else "softmax"
        return Routing(top_k=self.top_k or 0, scoring=scoring, groups=self.groups, top_groups=self.top_groups)

    @property
    def gated(self) -> bool:
        """Whether the activation is a GLU, so that the first GEMM computes both gate and up."""
        return self.activation in GLU_ACTIVATIONS

    @property
    def weight_format(self) -> str:
        """The weights' quantization format, or their dtype if they are not quantized."""
        return self.format or self.dtype

    def get_fc1_out_features(self, intermediate_size: int) -> int:
        """Return the first GEMM's N for a shard of `intermediate_size` intermediate features."""
        return 2 * intermediate_size if self.gated else intermediate_size


# FP32, because most CPUs emulate the 16-bit dtypes slowly.
BUILTIN_WORKLOAD = Workload(
    name="built-in", hidden=512, intermediate=1536, tokens=(512,), dtype="fp32", heads=8, kv_heads=2
)
