"""This module copies a Hugging Face checkpoint's unquantized weights into this rank's shards."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distgemm.models.checkpoint.key_mapping import CheckpointKeyResolver
from distgemm.models.checkpoint.quantized import QuantizedCheckpointReader
from distgemm.models.checkpoint.safetensors_io import SafetensorsCheckpoint
from distgemm.nn.parameters import to_local
from distgemm.nn.shard_spec import BlockIndex, ShardSpec, iter_shard_specs


def read_blocks(
    checkpoint: SafetensorsCheckpoint, spec: ShardSpec, blocks: list[tuple[str, BlockIndex]], local_shard: Tensor
) -> None:
    """Fill `local_shard` from the checkpoint's keys in `blocks`. Those that belong to other ranks are not read."""
    for key, block_index in blocks:
        if spec.get_local_block(local_shard, block_index).numel():
            spec.load_block(local_shard, block_index, checkpoint[key])


@torch.no_grad()
def reload_weights(model: Any, directory: Path) -> None:
    """Overwrite a sharded model's weights in place, with those that `save_pretrained` wrote to `directory`."""
    checkpoint = SafetensorsCheckpoint(directory, None)
    quantized_reader = QuantizedCheckpointReader(checkpoint, model.config, model.device)
    resolver = CheckpointKeyResolver(model, checkpoint, quantized_reader)
    # All keys are resolved first, so a checkpoint of another model changes nothing.
    tensors = [
        (getattr(module, name), spec, resolver.resolve_keys(spec)) for module, name, spec in iter_shard_specs(model)
    ]
    for tensor, spec, blocks in tensors:
        read_blocks(checkpoint, spec, blocks, to_local(tensor))
