"""This module holds the expert-parallel mixture-of-experts layer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from distgemm.comm.group import Group
from distgemm.comm.health.validation import report_validation_errors
from distgemm.comm.transfer import Slice, chunk_sizes, sizes_to_slices
from distgemm.experts.local_forward import ExpertWeights
from distgemm.experts.routing import Routing, compute_scores
from distgemm.formats import QuantizedTensor, TensorOrQuantized, quantize
from distgemm.kernels.elementwise.activations import check_glu_activation
from distgemm.nn.generators import synchronize_initialization
from distgemm.nn.parameters import Device, get_local_shard, to_local
from distgemm.nn.quantized_weight import QuantizedSharding, QuantizedWeight, replace_with_quantized
from distgemm.nn.routing_history import RoutingHistory
from distgemm.nn.shard_spec import ShardedModule, ShardSpec
from distgemm.ops.collectives import copy_to_parallel_region, reduce_from_parallel_region
from distgemm.ops.linear import linear
from distgemm.ops.moe import moe, route
from distgemm.ops.parallel_linear import is_computed_in_fp16, parallel_linear
from distgemm.ops.parallel_spec import ALL_REDUCE, REPLICATED, ParallelSpec
from distgemm.runtime.dry_run import is_dry_run

EXPERT_WEIGHT_NAMES = ("gate_up", "down")
# These parameters have a dimension of size 2, at this index, that separates the gate rows from the up rows.
GATE_UP_DIMS = {"gate_up": 1, "gate_up_bias": 1, "shared_gate_up": 0}


class ParallelMoE(ShardedModule):
    """This layer holds a router, experts that are sharded over `group`, and an optional shared expert.

    Each rank of `group` passes its own tokens, and every gradient is that of the sum of their losses. The ranks of
    `tp_group` pass the same tokens and compute the same loss, each with a shard of every expert's intermediate
    features. The layer has no second derivative.

    Args:
        hidden_size: The size H of the last dimension of the input and the output.
        intermediate_size: The intermediate features I of each routed expert.
        num_experts: The routed experts E of all ranks together. They are sharded as by `torch.chunk`.
        top_k: The number of experts per token, or a `Routing`.
        group: The expert-parallel group. With None, all experts are local.
        tp_group: The tensor-parallel group. With both groups, they must be two dimensions of one device mesh.
        activation: A gated activation, as in `dg.linear`.
        bias: Whether the router and the routed experts have biases, as in gpt-oss.
        shared_size: The intermediate features S of all shared experts together. 0 means no shared expert.
        max_tokens: The default for `forward`, as in `dg.moe`.
        device: The device of the parameters. The default is the groups' device.
        dtype: The dtype of the parameters.

    Attributes:
        router: [E, H].
        router_bias: [E], or None.
        gate_up: [E, 2, I, H], gate first.
        gate_up_bias: [E, 2, I], or None.
        down: [E, H, I].
        down_bias: [E, H], or None.
        shared_gate_up: [2, S, H], or None.
        shared_down: [H, S], or None.
        selection_bias: An FP32 buffer [E] that biases the selection of experts. `balance` updates it.

    Raises:
        ValueError: A size is out of range, a rank of `tp_group` would get no features, `top_k` is invalid,
            `activation` is not gated, or the groups are not two dimensions of one mesh.
    """

    selection_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: Routing | int,
        *,
        group: Group | None = None,
        tp_group: Group | None = None,
        activation: str = "swiglu",
        bias: bool = False,
        shared_size: int = 0,
        max_tokens: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.routing = Routing(top_k=top_k) if isinstance(top_k, int) else top_k
        self.routing.check(num_experts)
        check_glu_activation(activation)
        if group is not None and group is tp_group:
            raise ValueError("ParallelMoE: group and tp_group must be two dimensions of one mesh, not the same group")
        split_sizes = chunk_sizes(max(intermediate_size, 1), tp_group.size if tp_group else 1)
        if min(hidden_size, intermediate_size, *split_sizes) < 1 or shared_size < 0:
            raise ValueError(
                "ParallelMoE needs 1 or more features on every rank and shared_size >= 0, but got "
                f"hidden_size={hidden_size}, intermediate_size={intermediate_size} (sharded as {list(split_sizes)}) "
                f"and shared_size={shared_size}"
            )
        self.group = group
        self.tp_group = tp_group
        self.num_experts = num_experts
        self.activation = activation
        self.max_tokens = max_tokens
        self.shard_specs = {}
        self._history = RoutingHistory()
        self._local_bias_slice: Slice | None = None  # set once quantized weights have made `gate_up_bias` replicated

        def create_parameter(
            name: str,
            shape: tuple[int, ...],
            *,
            expert_dim: int | None = None,
            tp_dim: int | None = None,
            is_present: bool = True,
        ) -> Any:
            if not is_present:
                return None
            shard_dims = {}
            if group:
                shard_dims[group] = expert_dim
            if tp_group:
                shard_dims[tp_group] = tp_dim
            self.shard_specs[name] = ShardSpec.create(shape, shard_dims)
            return self.shard_specs[name].allocate_parameter(device, dtype)

        has_shared_expert = shared_size > 0
        self.router = create_parameter("router", (num_experts, hidden_size))
        self.router_bias = create_parameter("router_bias", (num_experts,), is_present=bias)
        self.gate_up = create_parameter(
            "gate_up", (num_experts, 2, intermediate_size, hidden_size), expert_dim=0, tp_dim=2
        )
        self.gate_up_bias = create_parameter(
            "gate_up_bias", (num_experts, 2, intermediate_size), expert_dim=0, tp_dim=2, is_present=bias
        )
        self.down = create_parameter("down", (num_experts, hidden_size, intermediate_size), expert_dim=0, tp_dim=2)
        self.down_bias = create_parameter("down_bias", (num_experts, hidden_size), expert_dim=0, is_present=bias)
        self.shared_gate_up = create_parameter(
            "shared_gate_up", (2, shared_size, hidden_size), tp_dim=1, is_present=has_shared_expert
        )
        self.shared_down = create_parameter(
            "shared_down", (hidden_size, shared_size), tp_dim=1, is_present=has_shared_expert
        )
        self.register_buffer("selection_bias", to_local(self.router).new_empty(num_experts, dtype=torch.float32))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize the weights with the distribution of `nn.Linear`, and zero the biases.

        The first rank's seed gives the same full weights for any world size. All ranks must call this.
        """
        self.selection_bias.zero_()
        with synchronize_initialization(self, self.group, self.tp_group):
            for name, spec in self.shard_specs.items():
                local_shard = to_local(getattr(self, name))
                bound = spec.shape[-1] ** -0.5
                if name.endswith("bias"):
                    local_shard.zero_()
                elif name in EXPERT_WEIGHT_NAMES:
                    _initialize_experts(local_shard, spec, bound)
                else:
                    full = local_shard.new_empty(spec.shape).uniform_(-bound, bound)
                    spec.load_parameter(local_shard, full)

    @torch.no_grad()
    def load_full(self, tensors: Mapping[str, TensorOrQuantized]) -> None:
        """Load this rank's shards of the full parameters.

        Quantized `gate_up` and `down` replace the parameters, and do not train. Over `tp_group` they are resharded at
        multiples of their quantization group. `gate_up_bias` is then replicated, and no longer trains either.

        Args:
            tensors: Every parameter of the layer by name, and optionally `selection_bias`. The gate and up rows are
                in one dimension, gate first: `gate_up` is [E, 2I, H], `gate_up_bias` is [E, 2I] and `shared_gate_up`
                is [2S, H].

        Raises:
            ValueError: A tensor is missing, unexpected or of the wrong shape, only one of `gate_up` and `down` is
                quantized, the layer is quantized and they are not, or a rank would get no quantized features.
        """
        self._check_full_shapes(tensors)
        gate_up = tensors["gate_up"]
        down = tensors["down"]
        if isinstance(gate_up, QuantizedTensor) and isinstance(down, QuantizedTensor):
            self._reshard_quantized(gate_up, down)
        elif (
            isinstance(gate_up, QuantizedTensor)
            or isinstance(down, QuantizedTensor)
            or isinstance(self.down, QuantizedWeight)
        ):
            raise ValueError(
                "ParallelMoE.load_full: gate_up and down must both be quantized if either is or the layer is, "
                f"but they are a {type(gate_up).__name__} and a {type(down).__name__}"
            )
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                continue
            if name == "selection_bias":
                self.selection_bias.copy_(tensor)
            else:
                self.shard_specs[name].load_parameter(getattr(self, name), tensor)

    def _check_full_shapes(self, tensors: Mapping[str, TensorOrQuantized]) -> None:
        """Check that the argument of `load_full` has exactly the layer's names and shapes."""
        expected_shapes = {
            name: list(_flatten_gate_up(name, torch.empty(spec.shape, device="meta")).shape)
            for name, spec in self.shard_specs.items()
        }
        if "selection_bias" in tensors:
            expected_shapes["selection_bias"] = [self.num_experts]
        actual_shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(expected_shapes.keys() | actual_shapes.keys()):
            expected_shape = expected_shapes.get(name, "nothing")
            actual_shape = actual_shapes.get(name, "nothing")
            if actual_shape != expected_shape:
                raise ValueError(f"ParallelMoE.load_full takes {expected_shape} for {name!r}, and got {actual_shape}")

    def _reshard_quantized(self, gate_up: QuantizedTensor, down: QuantizedTensor) -> None:
        """Replace the routed experts' weights with this rank's shards of the full, quantized ones."""
        device = to_local(self.router).device
        if self.group:
            start, count = sizes_to_slices(chunk_sizes(self.num_experts, self.group.size))[self.group.rank]
            gate_up = gate_up[start : start + count]
            down = down[start : start + count]
        sharding = QuantizedSharding(down.shape[2], self.tp_group, down.scheme.unit)
        if not all(sharding.split_sizes):
            raise ValueError(
                f"ParallelMoE.load_full: down={down} is sharded as {list(sharding.split_sizes)}, "
                "but every rank needs 1 or more features; use a smaller tp_group"
            )
        self._set_quantized_weight("gate_up", sharding.shard_rows(gate_up).to(device))
        self._set_quantized_weight("down", sharding.shard_columns(down).to(device))
        if self.tp_group and self.gate_up_bias is not None:
            sharding.replicate_bias(self, "gate_up_bias", device)
            self._local_bias_slice = sharding.local_slice

    def _set_quantized_weight(self, name: str, local_shard: QuantizedTensor) -> None:
        expert_sharding = (self.num_experts, {self.group: 0}) if self.group else None
        replace_with_quantized(self, name, QuantizedWeight(local_shard, self.tp_group, expert_sharding))

    @torch.no_grad()
    def quantize(self, format: str, **options: Any) -> "ParallelMoE":
        """Quantize this rank's shards of `gate_up` and `down` in place. They no longer train.

        Args:
            format: A format name of `dg.quantize`, such as "fp8" or "int4".
            **options: The keyword arguments of `dg.quantize`.

        Returns:
            The layer.

        Raises:
            ValueError: The layer is already quantized, or `dg.quantize` rejects the arguments.
        """
        if isinstance(self.down, QuantizedWeight):
            raise ValueError("ParallelMoE.quantize: the layer is already quantized")
        for name in EXPERT_WEIGHT_NAMES:
            self._set_quantized_weight(name, quantize(self._get_local_parameter(name), format, **options))
        return self

    @report_validation_errors
    def forward(self, x: Tensor, max_tokens: int | None = None) -> Tensor:
        """Route each token, combine its experts' outputs, and add the shared expert's output.

        Args:
            x: [..., hidden_size], this rank's tokens, in the parameters' dtype unless autocast is enabled. There may
                be none.
            max_tokens: An upper bound on every rank's token count in this call. It overrides the layer's.

        Returns:
            A tensor with the shape and dtype of x.

        Raises:
            ValueError: x does not match the layer or is a DTensor, or `max_tokens` is out of range.
            RuntimeError: Activation checkpointing recomputes the call after `balance` has changed the bias.
            CommError: A peer failed, timed out or made a different call.
        """
        tp_group = self.tp_group
        routes = route(
            x,
            self._get_local_parameter("router"),
            self.routing,
            bias=self._get_local_parameter("router_bias"),
            selection_bias=self.selection_bias,
        )
        self._history.record_routes(routes)
        if tp_group and is_computed_in_fp16(x):
            return self._run_with_fp32_partials(x, routes.ids, routes.weights, max_tokens)

        # The routed and the shared experts share one all-reduce over `tp_group`, in each pass.
        x = copy_to_parallel_region(x, tp_group)
        routing_weights = copy_to_parallel_region(routes.weights, tp_group)
        output = self._run_routed_experts(x, routes.ids, routing_weights, max_tokens, tp_group=None)
        if self.shared_down is not None:
            intermediate = linear(x, self._get_local_parameter("shared_gate_up"), activation=self.activation)
            output = output + linear(intermediate, self._get_local_parameter("shared_down"))
        return reduce_from_parallel_region(output, tp_group)

    def _run_with_fp32_partials(
        self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, max_tokens: int | None
    ) -> Tensor:
        """Run FP16 experts under tensor parallelism. Each branch all-reduces its own FP32 partials, in both passes."""
        output = self._run_routed_experts(x, expert_ids, routing_weights, max_tokens, self.tp_group)
        if self.shared_down is None:
            return output
        column_spec = ParallelSpec(mode=REPLICATED, group=self.tp_group)
        row_spec = ParallelSpec(mode=ALL_REDUCE, group=self.tp_group, replicated_loss=True)
        shared_gate_up = self._get_local_parameter("shared_gate_up")
        intermediate = parallel_linear(x, shared_gate_up, None, self.activation, column_spec)
        return output + parallel_linear(intermediate, self._get_local_parameter("shared_down"), None, None, row_spec)

    def _run_routed_experts(
        self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor, max_tokens: int | None, tp_group: Group | None
    ) -> Tensor:
        experts = self.get_local_experts()
        return moe(
            x,
            experts.gate_up,
            experts.down,
            expert_ids,
            routing_weights,
            self.group,
            gate_up_bias=experts.gate_up_bias,
            down_bias=experts.down_bias,
            activation=self.activation,
            num_experts=self.num_experts,
            max_tokens=max_tokens or self.max_tokens,
            tp_group=tp_group,
        )

    def get_local_experts(self) -> ExpertWeights:
        """Return this rank's experts, as `dg.moe` takes them. Only the first rank of `tp_group` adds `down_bias`."""
        down_bias = self._get_local_parameter("down_bias")
        if self.tp_group and down_bias is not None:
            # The other ranks multiply by 0 instead of dropping the bias, so that they join its gradient's all-reduce.
            is_first_rank = self.tp_group.rank == 0
            down_bias = copy_to_parallel_region(down_bias, self.tp_group) * is_first_rank
        return ExpertWeights(
            gate_up=self._get_local_parameter("gate_up"),
            down=self._get_local_parameter("down"),
            gate_up_bias=self._get_local_parameter("gate_up_bias"),
            down_bias=down_bias,
            activation=self.activation,
        )

    def _get_local_parameter(self, name: str) -> Any:
        """Return this rank's shard of a parameter in the layout that the operators take, or None if it is absent."""
        parameter = getattr(self, name)
        if parameter is None:
            return None
        if isinstance(parameter, QuantizedWeight):
            return parameter.tensor
        local_shard = to_local(parameter)
        if self._local_bias_slice and name == "gate_up_bias":
            local_shard = local_shard.narrow(-1, self._local_bias_slice.start, self._local_bias_slice.size)
        local_shard = _flatten_gate_up(name, local_shard)
        if self.group and self.shard_specs[name].shard_dims[self.group] is None:
            # Each rank applies a replicated parameter to its own tokens, so the gradient is all-reduced.
            return copy_to_parallel_region(local_shard, self.group)
        return local_shard

    def _get_logits(self) -> Tensor:
        return self._history.get_logits().reshape(-1, self.num_experts)

    def load(self) -> Tensor:
        """Count the tokens of all ranks that selected each expert in the last call. It is a collective over `group`.

        Returns:
            int64 [num_experts], equal on all ranks.

        Raises:
            RuntimeError: The layer has not been called yet.
        """
        expert_ids = self._history.get_routes().ids.flatten()
        local_load = expert_ids.new_zeros(self.num_experts).index_add_(0, expert_ids, torch.ones_like(expert_ids))
        return reduce_from_parallel_region(local_load, self.group)

    def aux_loss(self) -> Tensor:
        """Compute the last call's load-balancing loss over all ranks' tokens. It is a collective over `group`.

        It follows transformers' definition, which is `top_k` times Megatron's.

        Returns:
            An FP32 scalar, equal on all ranks. It is differentiable through the router's logits, and counts once when
            every rank adds it to its loss.

        Raises:
            RuntimeError: The layer has not been called yet. The backward pass raises it if the last call ran with
                gradients disabled, as under reentrant activation checkpointing.
        """
        load = self.load()
        scores = compute_scores(self._get_logits(), self.routing)
        token_count = (load.sum() / self.routing.top_k).clamp(min=1)
        probabilities = scores / (scores.sum(1, keepdim=True) + 1e-20)
        loss_by_expert = load / token_count * probabilities.sum(0) / token_count
        return reduce_from_parallel_region(self.num_experts * loss_by_expert.sum(), self.group)

    def z_loss(self) -> Tensor:
        """Compute the last call's router z-loss over all ranks' tokens. It is a collective over `group`.

        The z-loss is the mean square of the log-sum-exp of each token's logits.

        Returns:
            An FP32 scalar, equal on all ranks. It is differentiable as `aux_loss` is.

        Raises:
            RuntimeError: As for `aux_loss`.
        """
        squares = self._get_logits().logsumexp(1).square()
        local_sums = torch.stack([squares.sum(), squares.new_full((), len(squares))])
        square_sum, token_count = reduce_from_parallel_region(local_sums, self.group)
        return square_sum / token_count.detach().clamp(min=1)

    @torch.no_grad()
    def balance(self, rate: float = 1e-3, load: Tensor | None = None) -> None:
        """Update `selection_bias` toward an even load (auxiliary-loss-free load balancing).

        Under activation checkpointing, call it after the backward pass.

        Args:
            rate: The amount that is added to the bias of an underloaded expert, and subtracted from that of an
                overloaded one.
            load: [num_experts], token counts such as a sum of several results of `load()`. The default is the last
                call's, which makes this method a collective over `group`.

        Raises:
            RuntimeError: `load` is None and the layer has not been called yet.
        """
        if load is None:
            load = self.load()
        if not is_dynamo_compiling() and is_dry_run():
            return
        self._history.record_bias_change()
        load_deficit = load.sum() - load * self.num_experts
        self.selection_bias += rate * load_deficit.sign()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ParallelMoE":
        """Convert the layer's tensors, but keep `selection_bias` in FP32 through `.to(dtype)`."""
        selection_bias = self.selection_bias

        def convert_tensor(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if tensor is selection_bias and converted.dtype != tensor.dtype:
                return tensor.to(converted.device)
            return converted

        return super()._apply(convert_tensor, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_history": RoutingHistory()}  # an autograd graph cannot be copied

    def extra_repr(self) -> str:
        world_size = self.group.size if self.group else 1
        return f"gate_up={list(self.shard_specs['gate_up'].shape)}, {self.routing}, ranks={world_size}"


def _initialize_experts(local_shard: Tensor, spec: ShardSpec, bound: float) -> None:
    """Fill the local experts uniformly in [-bound, bound]. Each expert has a seed, so a rank draws only its own."""
    expert_shard_dims = {group: dim for group, dim in spec.shard_dims.items() if dim == 0}
    feature_shard_dims = {group: dim for group, dim in spec.shard_dims.items() if dim != 0}
    seeds = torch.randint(2**62, spec.shape[:1], device="cpu")
    if local_shard.is_meta:
        return
    local_seeds = get_local_shard(seeds, expert_shard_dims)
    for expert, seed in zip(local_shard, local_seeds.tolist(), strict=True):
        generator = torch.Generator(local_shard.device).manual_seed(seed)
        full = local_shard.new_empty((1, *spec.shape[1:])).uniform_(-bound, bound, generator=generator)
        expert.copy_(get_local_shard(full, feature_shard_dims)[0])


def _flatten_gate_up(name: str, tensor: Tensor) -> Tensor:
    """Merge the gate and up rows of the parameter `name` into one dimension, if it has them."""
    dim = GATE_UP_DIMS.get(name)
    return tensor if dim is None else tensor.flatten(dim, dim + 1)
