"""This module finds a model's tensors in a checkpoint, and checks them before anything is loaded."""

from collections import defaultdict
from typing import Any

from distgemm.models.checkpoint.mapped_tensors import FLOAT_DTYPES
from distgemm.models.checkpoint.quantized import QuantizedCheckpointReader
from distgemm.models.checkpoint.safetensors_io import SafetensorsCheckpoint
from distgemm.models.hf_compat.key_conversion import TensorLocation, TensorLocations, find_checkpoint_keys
from distgemm.nn.shard_spec import BlockIndex, ShardSpec, iter_shard_specs


class CheckpointKeyResolver:
    """A resolver maps shard specs to checkpoint keys, and tracks which keys have been used."""

    def __init__(
        self, model: Any, checkpoint: SafetensorsCheckpoint, quantized_reader: QuantizedCheckpointReader
    ) -> None:
        self._checkpoint = checkpoint
        self._quantized_reader = quantized_reader
        self._available_keys = checkpoint.shapes.keys() | quantized_reader.weight_keys
        self._used_keys: set[str] = set()
        # A checkpoint's keys may have this prefix or lack it.
        self._prefix = f"{model.base_model_prefix}."
        self._keys_by_unprefixed_key = {key.removeprefix(self._prefix): key for key in self._available_keys}

        self._state_dict = model.state_dict(keep_vars=True)
        names_by_tensor_id = defaultdict(list)
        for name, tensor in self._state_dict.items():
            names_by_tensor_id[id(tensor)].append(name)
        self._tied_names = {name: names for names in names_by_tensor_id.values() for name in names}
        shapes = {name: tuple(tensor.shape) for name, tensor in self._state_dict.items()}
        shapes |= {spec.source_name: spec.original_shape for _, _, spec in iter_shard_specs(model)}  # if sharded
        self._default_locations = find_checkpoint_keys(model, shapes)

    def resolve_keys(self, spec: ShardSpec) -> list[tuple[str, BlockIndex]]:
        """Return the key of each checkpoint tensor that `spec` is made of, with the index of the block that it fills.

        Raises:
            ValueError: a tensor is missing or has the wrong shape or dtype, or the stored copies of a tied one differ.
        """
        locations = self._locate_source(spec.source_name, spec.original_shape)
        return [(key, location.block_index) for key, location in locations.items()]

    def find_unused_keys(self) -> set[str]:
        """Return the keys that no spec has resolved to, directly or as a component of a quantized weight."""
        used_weight_keys = self._used_keys & self._quantized_reader.weight_keys
        component_keys = {
            key for weight_key in used_weight_keys for key in self._quantized_reader.list_component_keys(weight_key)
        }
        return self._checkpoint.shapes.keys() - self._used_keys - component_keys

    def _locate_source(self, source_name: str, shape: tuple[int, ...]) -> TensorLocations:
        """Look under the default keys of each name that the tensor is tied to, and then under its own name."""
        tied_names = self._tied_names[source_name]
        candidates = [self._default_locations[name] for name in tied_names]
        candidates.append({source_name: TensorLocation(block_index=(), shape=shape)})
        candidates = [self._match_prefixes(candidate) for candidate in candidates]
        matches = [candidate for candidate in candidates if candidate.keys() <= self._available_keys]
        if not matches:
            missing_key = min(candidates[0].keys() - self._available_keys)
            raise ValueError(f"{self._checkpoint.directory} lacks {missing_key}")

        for key, location in matches[0].items():
            if key not in self._quantized_reader.weight_keys:
                self._check_shape_and_dtype(key, location.shape, self._state_dict[source_name].is_floating_point())
        new_keys = sorted({key for match in matches for key in match} - self._used_keys)
        if len(tied_names) > 1:
            self._check_tied_copies(new_keys)
        self._used_keys.update(new_keys)
        return matches[0]

    def _match_prefixes(self, locations: TensorLocations) -> TensorLocations:
        """Return `locations` with the base model's prefix added to or removed from each key, as in the checkpoint."""
        return {
            self._keys_by_unprefixed_key.get(key.removeprefix(self._prefix), key): location
            for key, location in locations.items()
        }

    def _check_shape_and_dtype(self, key: str, expected_shape: tuple[int, ...], expects_float: bool) -> None:
        shape = self._checkpoint.shapes[key]
        dtype_name = self._checkpoint.dtypes[key]
        file = self._checkpoint.files[key]
        if shape != expected_shape:
            raise ValueError(f"{key} has shape {list(shape)} in {file}, but the config gives it {list(expected_shape)}")
        if expects_float and dtype_name not in FLOAT_DTYPES:
            raise ValueError(f"{key} in {file} has {dtype_name} values, but no scales in a known layout")

    def _check_tied_copies(self, keys: list[str]) -> None:
        if any(not self._checkpoint[keys[0]].equal(self._checkpoint[key]) for key in keys[1:]):
            raise ValueError(f"the config ties {' to '.join(keys)}, but they differ; pass tie_word_embeddings=False")
