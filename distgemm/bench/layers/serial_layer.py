"""This module holds the baseline of a sharded decoder layer: plain GEMMs on the same shards, and no overlap."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.kernels.elementwise.activations import activate_reference
from distgemm.models import mixins
from distgemm.models.decoder.experts import is_router
from distgemm.models.experts import run_experts

TensorMap = Callable[[Tensor], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor | None, str | None], Tensor]  # with the arguments of `dg.linear`


class BlockBoundary(NamedTuple):
    """A boundary has the steps that take the place of the collectives, before and after each block."""

    enter: TensorMap  # gives the block's input, [tokens, hidden_size]
    leave: TensorMap  # takes its partial output


def run_torch_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Compute `dg.linear` with torch's operations."""
    return activate_reference(F.linear(x, weight, bias), activation)


class SerialLayer:
    """This is a copy of one rank's shards of a `FusedDecoderLayer`, in `dtype`.

    As in Megatron-LM and vLLM, Q, K and V are one GEMM, gate and up are another, and the norms and RoPE are fused
    kernels. Experts run in distgemm's kernels.

    Attributes:
        parameters: the copies, which require gradients.
    """

    def __init__(self, layer: Any, dtype: torch.dtype) -> None:
        self._layer = layer
        self._dtype = dtype
        self.parameters: list[Tensor] = []
        attention = layer.self_attn
        self._norms = [self._copy_module(norm) for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self._head_norms = {
            name: self._copy_module(child)
            for name, child in attention.named_children()
            if isinstance(child, mixins.RMSNormMixin)
        }
        self._attention = self._copy_module(attention)
        self._qkv = self._copy_linears(attention.list_packed_layers())
        self._qkv_sizes = [len(weight) for weight in attention.get_packed_operands()[0]]
        self._output = self._copy_linears([attention.o_proj])
        self._mlp = None
        for module in layer.mlp.modules():
            if isinstance(module, mixins.GatedMLPMixin):  # the MLP, or a shared expert
                self._mlp = module
                self._gate_up = self._copy_linears(module.list_packed_layers())
                self._down = self._copy_linears([module.down_proj])
        self._experts = None
        if layer.mlp is not self._mlp:
            self._experts = self._copy_module(layer.mlp.experts)
            self._router = self._copy_module(next(child for child in layer.mlp.children() if is_router(child)))

    def run(
        self,
        x: Tensor,
        arguments: dict[str, Any],
        boundary: BlockBoundary,
        linear: Linear,
        mirrors_experts: bool = False,
    ) -> Tensor:
        """Return the layer's output for x [rows, hidden_size].

        Args:
            arguments: the keyword arguments of the attention block.
            mirrors_experts: whether every peer holds this rank's experts, as in the mode `scale`.
        """
        attention_input = boundary.enter(_normalize(self._norms[0], x))
        x = x + boundary.leave(self._run_attention(attention_input, arguments, linear))
        normalized = _normalize(self._norms[1], x)
        if mirrors_experts and self._experts is not None:
            x = x + self._run_experts(normalized, is_mirrored=True)
        mlp_input = boundary.enter(normalized)
        partial_outputs = []
        if self._mlp is not None:
            intermediate = linear(mlp_input, *self._gate_up, self._mlp.get_activation())
            partial_outputs.append(linear(intermediate, *self._down, None))
        if self._experts is not None and not mirrors_experts:
            partial_outputs.append(self._run_experts(mlp_input, is_mirrored=False))
        return x + boundary.leave(sum(partial_outputs[1:], partial_outputs[0])) if partial_outputs else x

    def _run_attention(self, x: Tensor, arguments: dict[str, Any], linear: Linear) -> Tensor:
        attention = self._layer.self_attn
        proxy = self._attention
        outputs = linear(x, *self._qkv, None)[None].split(self._qkv_sizes, -1)
        for name, layer, output in zip(attention.packed_names, attention.list_packed_layers(), outputs, strict=True):
            adapted = layer.adapt_output(output)
            setattr(proxy, name, lambda _, adapted=adapted: adapted)
        for name, norm in self._head_norms.items():
            setattr(proxy, name, lambda heads, norm=norm: _normalize(norm, heads))
        proxy.o_proj = lambda heads: linear(attention.o_proj.adapt_input(heads[0]), *self._output, None)
        return attention.get_forward()(proxy, hidden_states=x[None], **arguments)[0]

    def _run_experts(self, x: Tensor, is_mirrored: bool) -> Tensor:
        experts = self._layer.mlp.experts
        _, routing_weights, expert_ids = self._router.original_forward(self._router, x)
        if is_mirrored:
            expert_ids = expert_ids % experts.local_expert_slice.size
        else:
            expert_ids = experts.get_local_expert_ids(expert_ids)
        return run_experts(self._experts, x, expert_ids, routing_weights, experts.gate_spec)

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        self.parameters.append(tensor.detach().to(self._dtype, copy=True).requires_grad_())
        return self.parameters[-1]

    def _copy_module(self, module: Any) -> Any:
        """Return a proxy of `module` whose own parameters are copies."""
        proxy = mixins.LocalTensorProxy(module)
        for name, _ in module.named_parameters(recurse=False):
            setattr(proxy, name, self._copy_tensor(module.get_local(name)))
        return proxy

    def _copy_linears(self, layers: list[Any]) -> tuple[Tensor, Tensor | None]:
        """Return the concatenated weights and biases. Only the first rank adds a row-parallel layer's bias."""
        weights, biases = zip(*(layer.get_weight_and_bias() for layer in layers), strict=True)
        spec = layers[0].parallel_spec
        has_bias = biases[0] is not None and not (spec.replicated_loss and spec.group.rank > 0)
        return self._copy_tensor(torch.cat(weights)), self._copy_tensor(torch.cat(biases)) if has_bias else None


def _normalize(norm: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)
