"""This module gives a sharded model quantized weights, from a checkpoint or by quantizing in place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from distgemm.comm.transfer import chunk_sizes, sizes_to_slices
from distgemm.file_io import wrap_parse_errors
from distgemm.formats import QuantizedTensor, Window, cat, quantize, stack
from distgemm.formats.checkpoints import ACTIVATION_SUFFIXES, WEIGHT_SUFFIXES, find_unknown_tensors, read_module
from distgemm.formats.config_keys import reject_unsupported
from distgemm.formats.scale_range import enforce_scale_range
from distgemm.models import mixins
from distgemm.models.checkpoint.config import read_quantization_config
from distgemm.models.checkpoint.safetensors_io import SafetensorsCheckpoint
from distgemm.models.experts import to_linear_layout
from distgemm.models.packed_projections import pack_projections
from distgemm.nn.quantized_weight import QuantizedWeight
from distgemm.nn.shard_spec import BlockIndex, DimPartition, ShardSpec, iter_shard_specs

# A key with one of these suffixes marks a quantized weight. The rest of the key is that weight's prefix.
QUANTIZED_KEY_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_blocks")


def supports_quantization(module_class: type | None, parameter_name: str) -> bool:
    """Return whether a module of this class, or with this mixin, can hold the parameter as a quantized weight."""
    if module_class is None:
        return False
    if issubclass(module_class, mixins.LinearMixin):
        return parameter_name == "weight"
    return issubclass(module_class, mixins.ExpertsMixin) and parameter_name in ("gate_up_proj", "down_proj")


@torch.no_grad()
def quantize_layers(model: Any, format: str, exclude: Sequence[str], **options: Any) -> None:
    """Quantize the local shards of all linear layers and experts, except for the LM head, routers and `exclude`."""
    excluded_modules = _find_modules(model, [exclude] if isinstance(exclude, str) else exclude)
    for module, name, spec in list(iter_shard_specs(model)):
        is_head_or_router = isinstance(module, mixins.LinearMixin) and module.uses_fp8 is None
        if is_head_or_router or module in excluded_modules or not supports_quantization(type(module), name):
            continue
        if isinstance(getattr(module, name), QuantizedWeight):
            raise ValueError(f"quantize: {spec.source_name} is already quantized")
        weight: Any = to_linear_layout(module.get_local(name), module.is_transposed)
        module.set_quantized_weight(name, quantize(weight, format, **options))
    pack_projections(model)


def _find_modules(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """Return the modules whose paths end in one of the glob patterns, and their descendants."""
    modules: set[nn.Module] = set()
    for pattern in patterns:
        matches = [module for path, module in model.named_modules() if fnmatchcase(f".{path}", f"*.{pattern}")]
        if not matches:
            raise ValueError(f"quantize: exclude has {pattern!r}, which matches no module of {type(model).__name__}")
        modules.update(descendant for module in matches for descendant in module.modules())
    return modules


def check_not_quantized(model: nn.Module) -> None:
    """Raise ValueError if `model` has a quantized weight, which a checkpoint cannot store."""
    for name, module in model.named_modules():
        if isinstance(module, QuantizedWeight):
            raise ValueError(f"{name} is quantized, and cannot be saved; save the model before quantizing it")


class QuantizedCheckpointReader(Mapping[str, Tensor]):
    """A reader loads this rank's shards of a checkpoint's quantized weights.

    It is also the mapping from which `read_module` takes the component tensors. There, it narrows gpt-oss's stacked
    experts to the one that is being read.

    Attributes:
        weight_keys: the key that each quantized weight would have if it were not quantized.
        sample: the first row of one quantized weight, which shows the checkpoint's scheme. None if there is none.

    Raises:
        ValueError: the quantization config has a key that would not be applied.
    """

    def __init__(self, checkpoint: SafetensorsCheckpoint, config: Any, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._dtype = config.dtype
        self._expert_slice = slice(None)

        prefixes = {
            key.removesuffix(suffix)
            for key in checkpoint.shapes
            for suffix in QUANTIZED_KEY_SUFFIXES
            if key.endswith(suffix)
        }
        # Stacked experts have keys such as `down_proj_blocks`, and linear layers such as `down_proj.qweight`.
        self.weight_keys = {prefix if f"{prefix}_blocks" in self else f"{prefix}.weight" for prefix in prefixes}
        self._keys_by_prefix: dict[str, list[str]] = {prefix: [] for prefix in sorted(prefixes)}
        for key in checkpoint.shapes:
            linear_prefix = key.rpartition(".")[0]
            experts_prefix = key.rpartition("_")[0]
            if linear_prefix in prefixes:
                self._keys_by_prefix[linear_prefix].append(key)
            elif f"{experts_prefix}_blocks" in self:
                self._keys_by_prefix[experts_prefix].append(key)

        self._quantization_config, unsupported_config_keys = read_quantization_config(checkpoint.directory, config)
        if unsupported_config_keys:
            unknown_tensor_keys = [
                key for prefix, keys in self._keys_by_prefix.items() for key in find_unknown_tensors(prefix, keys)
            ]
            with wrap_parse_errors(f"cannot load {checkpoint.directory}"):
                reject_unsupported([*unknown_tensor_keys[:1], *unsupported_config_keys])

        self.sample: QuantizedTensor | None = None
        if self.weight_keys:
            self.sample = self._read_window(min(self.weight_keys), slice(1), Window(rows=slice(1)))

    def __getitem__(self, key: str) -> Tensor:
        tensor = self._checkpoint[key]
        return tensor[self._expert_slice] if key.endswith(("_blocks", "_scales")) else tensor

    def __contains__(self, key: object) -> bool:
        return key in self._checkpoint.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._checkpoint.shapes)

    def __len__(self) -> int:
        return len(self._checkpoint.shapes)

    def list_component_keys(self, weight_key: str) -> list[str]:
        """Return the keys of the values, scales and other tensors that reading a quantized weight accounts for."""
        prefix = weight_key.removesuffix(".weight")
        return [prefix + suffix for suffix in (*WEIGHT_SUFFIXES, *ACTIVATION_SUFFIXES) if prefix + suffix in self]

    def check_sharding(self, spec: ShardSpec, is_transposed: bool) -> None:
        """Raise ValueError unless every rank's input features are whole quantization groups."""
        assert self.sample is not None
        partition = _get_input_partition(spec, is_transposed)
        if partition is None or partition.group.size == 1:
            return
        subject = f"cannot shard {spec.source_name} with tp.size={partition.group.size}"
        if self.sample.permutation is not None:
            raise ValueError(f"{subject}: its input features are permuted (desc_act=True); use tp.size=1")
        quantization_unit = self.sample.scheme.unit

        def is_valid_size(tp_size: int) -> bool:
            features_per_rank = chunk_sizes(partition.num_units, tp_size)[0] * partition.unit_size
            return tp_size == 1 or features_per_rank % quantization_unit == 0

        if not is_valid_size(partition.group.size):
            max_size = min(partition.num_units, 2 * partition.group.size)
            valid_sizes = [size for size in range(1, max_size + 1) if is_valid_size(size)]
            raise ValueError(
                f"{subject}: its input features are sharded as {list(partition.split_sizes)}, but are quantized in "
                f"groups of {quantization_unit}; use tp.size in {valid_sizes}"
            )

    def read_local_shard(
        self, spec: ShardSpec, blocks: list[tuple[str, BlockIndex]], is_transposed: bool
    ) -> QuantizedTensor:
        """Return this rank's shard, as [..., out_features, in_features].

        Args:
            blocks: the result of `CheckpointKeyResolver.resolve_keys` for `spec`.
            is_transposed: whether the unquantized parameter is [..., in_features, out_features].
        """
        num_rows, num_columns = spec.original_shape[-2:]
        matrix_shape = (num_columns, num_rows) if is_transposed else (num_rows, num_columns)
        if len(spec.original_shape) == 2:
            ((key, _),) = blocks
            weight = self._read_matrix(key, slice(None), matrix_shape, spec, is_transposed)
        else:
            weight = self._read_experts(blocks, matrix_shape, spec, is_transposed)
        with wrap_parse_errors(f"cannot read the quantized weight {spec.source_name}"):
            return enforce_scale_range(weight)

    def _read_experts(
        self, blocks: list[tuple[str, BlockIndex]], expert_shape: tuple[int, int], spec: ShardSpec, is_transposed: bool
    ) -> QuantizedTensor:
        """Return the stack of the local experts. An expert has one key, or one each for its gate and up rows."""
        keys_by_expert = defaultdict(list)
        for key, block_index in sorted(blocks, key=lambda block: block[1]):
            # A key without a block index holds all the experts.
            for expert in block_index[:1] or range(spec.original_shape[0]):
                keys_by_expert[expert].append(key)
        first_expert, num_local_experts = spec.get_local_slice(0)
        # A rank without experts reads expert 0 and drops it, since its empty stack still needs a scheme and a shape.
        experts_to_read = range(first_expert, first_expert + num_local_experts) if num_local_experts else range(1)
        expert_weights = []
        for expert in experts_to_read:
            keys = keys_by_expert[expert]
            matrix_shape = (expert_shape[0] // len(keys), expert_shape[1])
            expert_slice = slice(expert, expert + 1)
            matrices = [self._read_matrix(key, expert_slice, matrix_shape, spec, is_transposed) for key in keys]
            expert_weights.append(cat(matrices))
        return stack(expert_weights)[:num_local_experts]

    def _read_matrix(
        self, weight_key: str, expert_slice: slice, shape: tuple[int, int], spec: ShardSpec, is_transposed: bool
    ) -> QuantizedTensor:
        """Return the local rows or columns of one stored matrix, whose full `shape` is [out_features, in_features]."""
        shards_columns = _get_input_partition(spec, is_transposed) is not None
        if spec.partition is None:
            section_size = shape[0]
            start = 0
            size = section_size
        else:
            section_size = sum(spec.partition.split_sizes)
            start, size = sizes_to_slices(spec.partition.split_sizes)[spec.partition.group.rank]
        full_window = Window(device=self._device, shape=shape)
        dim_size = shape[1] if shards_columns else shape[0]
        sections = []
        # Each section, such as the gate rows and then the up rows, is sharded in the same way.
        for section_start in range(0, dim_size, section_size):
            local_slice = slice(section_start + start, section_start + start + size)
            if shards_columns:
                window = full_window._replace(columns=local_slice)
            else:
                window = full_window._replace(rows=local_slice)
            section = self._read_window(weight_key, expert_slice, window)
            sections.append(section[0] if len(section.shape) == 3 else section)
        return cat(sections)

    def _read_window(self, weight_key: str, expert_slice: slice, window: Window) -> QuantizedTensor:
        self._expert_slice = expert_slice
        prefix = weight_key.removesuffix(".weight")
        keys = self._keys_by_prefix[prefix]
        with wrap_parse_errors(f"cannot read the quantized weight of {prefix}"):
            weight = read_module(self, prefix, keys, self._quantization_config, self._dtype, window)
        if weight is None:
            raise ValueError(f"{weight_key} has the components of a quantized weight, but in no known layout")
        return weight


def _get_input_partition(spec: ShardSpec, is_transposed: bool) -> DimPartition | None:
    """Return the weight's partition if that shards its input features, and otherwise None."""
    num_dims = len(spec.original_shape)
    input_dim = num_dims - 2 if is_transposed else num_dims - 1
    if spec.partition is not None and spec.partition.dim == input_dim:
        return spec.partition
    return None
