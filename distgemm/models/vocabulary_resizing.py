"""This module lets transformers resize a sharded model's vocabulary, on unsharded copies of its two layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.comm import collectives
from distgemm.comm.transfer import chunk_sizes
from distgemm.compat.torch_modules import get_parameter_table, is_managed_by_fsdp
from distgemm.models import mixins
from distgemm.nn.generators import use_first_rank_generators
from distgemm.nn.parameters import to_local
from distgemm.nn.shard_spec import ShardSpec


@contextmanager
def unshard_vocabulary(model: Any) -> Iterator[None]:
    """Give `model` a plain embedding and LM head, and on exit shard their parameters into the sharded modules.

    All ranks draw the first rank's random values inside the context.
    """
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    for module, mixin in ((embedding, mixins.EmbeddingMixin), (head, mixins.LinearMixin)):
        is_dense = isinstance(module, mixin) and get_parameter_table(module).get("weight") is not None
        if module is not None and (not is_dense or is_managed_by_fsdp(module)):
            raise ValueError(
                f"resize_token_embeddings: {type(module).__name__} is quantized, wrapped or sharded by FSDP2; "
                "resize the vocabulary first"
            )

    full_parameters: dict[int, nn.Parameter] = {}
    plain_embedding = nn.Embedding(
        embedding.num_embeddings, embedding.embedding_dim, embedding.padding_idx, device="meta"
    )
    model.set_input_embeddings(_gather_into(plain_embedding, embedding, full_parameters))
    if head is not None:
        plain_head = nn.Linear(head.in_features, head.out_features, head.bias is not None, device="meta")
        model.set_output_embeddings(_gather_into(plain_head, head, full_parameters))
    try:
        with use_first_rank_generators(model.ep, model.tp):
            yield
        sharded_parameters: dict[int, nn.Parameter] = {}
        embedding.num_embeddings = _shard_into(embedding, model.get_input_embeddings(), sharded_parameters)
        if head is not None:
            head.out_features = _shard_into(head, model.get_output_embeddings(), sharded_parameters)
            if isinstance(head, mixins.GatherOutputLinear):
                head.split_sizes = chunk_sizes(head.out_features, model.tp.size)
    finally:
        model.set_input_embeddings(embedding)
        if head is not None:
            model.set_output_embeddings(head)


def _gather_into(plain: nn.Module, sharded: Any, full_parameters: dict[int, nn.Parameter]) -> nn.Module:
    """Give `plain` the unsharded parameters of `sharded`, and return it. `full_parameters` keeps ties."""
    for name, spec in sharded.shard_specs.items():
        parameter = getattr(sharded, name)
        if id(parameter) not in full_parameters:
            with torch.no_grad():
                full: Tensor = to_local(parameter).clone()
            if spec.partition is not None:
                full = collectives.all_gather(full, spec.partition.group, spec.partition.split_sizes)
            full_parameters[id(parameter)] = nn.Parameter(full, parameter.requires_grad)
        setattr(plain, name, full_parameters[id(parameter)])
    return plain


def _shard_into(sharded: Any, plain: nn.Module, sharded_parameters: dict[int, nn.Parameter]) -> int:
    """Replace the parameters of `sharded` with shards of those of `plain`, and return the vocabulary size."""
    for name, old_spec in sharded.shard_specs.items():
        full = getattr(plain, name)
        if full.shape == old_spec.original_shape:
            continue
        spec = ShardSpec.create(tuple(full.shape), dict.fromkeys(old_spec.shard_dims), old_spec.source_name)
        spec = replace(spec, grad_reduce_groups=old_spec.grad_reduce_groups)
        spec = spec.shard_dim_in_units(0, len(full), old_spec.partition.group if old_spec.partition else None)
        if id(full) not in sharded_parameters:
            local_shard = spec.extract_local_shard(full.detach())
            sharded_parameters[id(full)] = spec.wrap_parameter(local_shard, full.requires_grad)
        sharded.shard_specs[name] = spec
        setattr(sharded, name, sharded_parameters[id(full)])
    return sharded.shard_specs["weight"].original_shape[0]
