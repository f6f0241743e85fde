"""This module finds the checkpoint keys under which transformers stores each tensor of a model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.nn.shard_spec import BlockIndex


class TensorLocation(NamedTuple):
    """A location says which block of a model's tensor one checkpoint tensor holds."""

    block_index: BlockIndex  # () for the full tensor, (expert,) or (expert, gate or up) in stacked experts
    shape: tuple[int, ...]


TensorLocations = dict[str, TensorLocation]  # by checkpoint key


def find_checkpoint_keys(model: Any, shapes: dict[str, tuple[int, ...]]) -> dict[str, TensorLocations]:
    """Return the tensors that transformers saves for each entry of the model's state dict.

    It runs transformers' weight converters on probe tensors. A renamed probe is the same object. The probe of stacked
    experts has one element for each matrix, whose value identifies that matrix after the stack is split.

    Args:
        shapes: the unsharded shape of each entry. Pass many at once, since each call of the converters walks the model.

    Raises:
        ValueError: a converter does more than rename a tensor or split stacked experts.
    """
    from transformers.core_model_loading import revert_weight_conversion

    probes: dict[str, Tensor] = {}
    expert_matrices: list[tuple[str, TensorLocation]] = []  # indexed by the probes' values
    for name, shape in shapes.items():
        if len(shape) != 3:
            probes[name] = torch.empty(shape, device="meta")
            continue
        num_experts, num_rows, num_columns = shape
        matrices_per_expert = 2 if name.endswith("gate_up_proj") else 1
        matrix_shape = (num_rows // matrices_per_expert, num_columns)
        first_id = len(expert_matrices)
        for expert in range(num_experts):
            block_indices = [(expert, 0), (expert, 1)] if matrices_per_expert == 2 else [(expert,)]
            expert_matrices += [(name, TensorLocation(block_index, matrix_shape)) for block_index in block_indices]
        probes[name] = torch.arange(first_id, len(expert_matrices), device="cpu").view(-1, matrices_per_expert, 1)

    names_by_probe_id = {id(probe): name for name, probe in probes.items()}
    locations_by_name: dict[str, TensorLocations] = {name: {} for name in shapes}
    for key, converted in revert_weight_conversion(model, dict(probes)).items():
        if id(converted) in names_by_probe_id:
            name = names_by_probe_id[id(converted)]
            locations_by_name[name][key] = TensorLocation(block_index=(), shape=shapes[name])
        elif not converted.is_meta and converted.numel() == 1:
            name, location = expert_matrices[int(converted)]
            locations_by_name[name][key] = location

    for name, locations in locations_by_name.items():
        is_renamed = list(locations.values()) == [TensorLocation(block_index=(), shape=shapes[name])]
        is_split = not probes[name].is_meta and len(locations) == probes[name].numel()
        if not (is_renamed or is_split):
            raise ValueError(
                f"transformers rearranges {name} between the model and its checkpoint, in a way that cannot be done "
                "shard by shard; load the model with transformers and call dg.parallelize, and save it with "
                "dg.save_checkpoint"
            )
    return locations_by_name
