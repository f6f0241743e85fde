"""This module loads a Hugging Face checkpoint into a sharded model. Each rank reads only its own shards."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.file_io import PathLike
from distgemm.models.checkpoint.config import CONFIG_NAME, create_meta_model, read_config
from distgemm.models.checkpoint.key_mapping import CheckpointKeyResolver
from distgemm.models.checkpoint.quantized import QuantizedCheckpointReader, supports_quantization
from distgemm.models.checkpoint.safetensors_io import SafetensorsCheckpoint, resolve_model_directory
from distgemm.models.checkpoint.unused_tensors import check_unused_tensors
from distgemm.models.checkpoint.weight_reading import read_blocks
from distgemm.models.hf_compat.private_api import get_dtype_overrides
from distgemm.models.packed_projections import pack_projections
from distgemm.models.parallelization import ModelOptions, apply_plan, check_model_and_groups
from distgemm.models.sharding_plan import DEFAULT_ALIGNMENT, ShardingPlan
from distgemm.nn.shard_spec import BlockIndex, ShardSpec

MAX_MESSAGE_BYTES = 2048  # of an error that one rank sends to the others


class TensorToLoad(NamedTuple):
    """This record says where the checkpoint has one parameter or buffer of the sharded model."""

    module: Any
    name: str
    spec: ShardSpec
    blocks: list[tuple[str, BlockIndex]]  # each checkpoint key, with the block that it fills
    is_quantized: bool


def from_pretrained(
    path: PathLike,
    tp: Group | None = None,
    ep: Group | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: PathLike | None = None,
    local_files_only: bool = False,
    gather_logits: bool = True,
    sequence_parallel: bool = True,
    fused_loss: bool = True,
    **settings: Any,
) -> Any:
    """Load a causal language model, sharded as `parallelize` shards it. All ranks of `tp` and `ep` must call it.

    Each rank reads only its own shards. A quantized checkpoint keeps its values and scales. No pickle is read, and no
    code that the config names is run.

    Args:
        path: a directory with config.json and safetensors files, or a model's name on the Hugging Face hub.
        tp: the tensor-parallel group, as for `parallelize`.
        ep: the expert-parallel group, as for `parallelize`.
        dtype: the dtype of the weights, or its name. None and "auto" select the config's, or the stored weights' if the
            config has none.
        revision: the branch, tag or commit of a model on the hub.
        token: the hub's access token. The default is that of the hub's own login.
        cache_dir: the directory of the hub's cache.
        local_files_only: whether to use only that cache.
        gather_logits: if False, a call with gradients enabled returns only this rank's shard of the logits.
        sequence_parallel: whether a call of 1024 or more tokens shards them, as for `parallelize`.
        fused_loss: whether a training call fuses the LM head with the loss, as for `parallelize`.
        **settings: values that override the config's, or `attn_implementation`.

    Returns:
        The model, in evaluation mode and on the groups' device.

    Raises:
        FileNotFoundError: the directory or one of its files is missing.
        ValueError: in any of these cases:

            - a file is malformed, or a tensor is missing or does not match the config;
            - the checkpoint has a tensor or a quantization key that would not be applied;
            - the config does not have one of `settings`;
            - `parallelize` would reject the model or the groups, or a shard would split a quantization group.
    """
    # Build the model without weights.
    dtype = _parse_dtype(dtype)
    hub_options = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
    directory = resolve_model_directory(path, revision, **hub_options)
    attn_implementation = settings.pop("attn_implementation", None)
    config = read_config(directory, settings)
    # This name describes the directory and not the model, so a later save must not inherit it.
    weights_name = vars(config).pop("transformers_weights", None)
    checkpoint = SafetensorsCheckpoint(directory, weights_name)
    dtype = dtype or config.dtype or getattr(config.get_text_config(), "dtype", None) or checkpoint.infer_dtype()
    model = create_meta_model(directory, config, dtype, attn_implementation)
    check_model_and_groups(model, tp, ep)
    device = next(group.device for group in (tp, ep) if group is not None)
    _check_model_size(model, checkpoint)

    # Plan the sharding, and check the checkpoint against it.
    quantized_reader = QuantizedCheckpointReader(checkpoint, model.config, device)
    alignment = DEFAULT_ALIGNMENT if quantized_reader.sample is None else quantized_reader.sample.scheme.unit
    plan = ShardingPlan(model, tp, ep, alignment)
    resolver = CheckpointKeyResolver(model, checkpoint, quantized_reader)
    tensors_to_load = _locate_tensors(plan, resolver, quantized_reader)
    check_unused_tensors(model, checkpoint, resolver.find_unused_keys(), settings)
    _compute_non_persistent_buffers(model, device)

    def read_shard(spec: ShardSpec, meta_tensor: Tensor) -> Tensor:
        tensor_to_load = tensors_to_load[spec.source_name]
        if tensor_to_load.is_quantized:  # It stays on the meta device until its module has a mixin.
            return spec.allocate_local_shard(meta_tensor.dtype, meta_tensor.device)
        local_shard = spec.allocate_local_shard(_get_load_dtype(model, spec.source_name, meta_tensor), device)
        read_blocks(checkpoint, spec, tensor_to_load.blocks, local_shard)
        return local_shard

    # Read the unquantized tensors, and then the quantized ones.
    options = ModelOptions(gather_logits=gather_logits, sequence_parallel=sequence_parallel, fused_loss=fused_loss)
    apply_plan(plan, model, read_shard, options)
    quantized_weights = [tensor for tensor in tensors_to_load.values() if tensor.is_quantized]
    if quantized_weights:
        with _raise_on_all_ranks(plan.groups):
            for weight in quantized_weights:
                local_shard = quantized_reader.read_local_shard(weight.spec, weight.blocks, weight.module.is_transposed)
                weight.module.set_quantized_weight(weight.name, local_shard)
        pack_projections(model)
    return model.eval()


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Return the dtype that the argument names, or None if it leaves the choice to the checkpoint."""
    if dtype is None or dtype == "auto":
        return None
    parsed = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(parsed, torch.dtype):
        raise ValueError(f"from_pretrained: dtype={dtype!r} must be a torch dtype, its name, or 'auto'")
    return parsed


def _locate_tensors(
    plan: ShardingPlan, resolver: CheckpointKeyResolver, quantized_reader: QuantizedCheckpointReader
) -> dict[str, TensorToLoad]:
    """Find and check every tensor of `plan` in the checkpoint. The result is keyed by `ShardSpec.source_name`."""
    tensors = {}
    module: Any
    for module, module_plan in plan.module_plans.items():
        for name, spec in module_plan.shard_specs.items():
            blocks = resolver.resolve_keys(spec)
            quantized_keys = [key for key, _ in blocks if key in quantized_reader.weight_keys]
            if quantized_keys:
                if len(quantized_keys) < len(blocks) or not supports_quantization(module_plan.mixin, name):
                    raise ValueError(
                        f"from_pretrained: {quantized_keys[0]} is quantized, which is supported only in linear layers "
                        "and experts, and only if all the experts of a layer are quantized"
                    )
                # A linear layer gets this attribute from its plan. Experts have their own.
                is_linear = "is_transposed" in module_plan.attributes
                is_transposed = module_plan.attributes["is_transposed"] if is_linear else module.is_transposed
                quantized_reader.check_sharding(spec, is_transposed)
            tensors[spec.source_name] = TensorToLoad(
                module=module, name=name, spec=spec, blocks=blocks, is_quantized=bool(quantized_keys)
            )
    return tensors


@contextmanager
def _raise_on_all_ranks(groups: list[Group]) -> Iterator[None]:
    """Raise one rank's ValueError on the others too, since each rank checks only the values that it reads."""
    message = b""
    try:
        yield
    except ValueError as error:
        message = str(error).encode()[:MAX_MESSAGE_BYTES]
    for group in groups:  # They are the dimensions of one mesh, so the message reaches every rank of it.
        if group.size > 1:
            padded = torch.tensor([list(message.ljust(MAX_MESSAGE_BYTES))], dtype=torch.uint8, device=group.device)
            message = max(bytes(row).rstrip() for row in collectives.all_gather(padded, group).tolist())
    if message:
        raise ValueError(message.decode(errors="ignore"))


def _check_model_size(model: Any, checkpoint: SafetensorsCheckpoint) -> None:
    """Raise ValueError if the config describes a far larger model than the files can hold.

    This must precede any work that grows with the config's sizes. A smaller mismatch is reported later, by tensor.
    """
    element_count = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
    stored_bytes = sum(file.stat().st_size for file in set(checkpoint.files.values()))
    if element_count > 16 * stored_bytes + 2**28:
        raise ValueError(
            f"{checkpoint.directory / CONFIG_NAME} describes {element_count:,} values, "
            f"but the weights have {stored_bytes:,} bytes"
        )


def _compute_non_persistent_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no file holds, such as rotary frequencies. The weights are still on the meta device."""
    for path, buffer in list(model.named_non_persistent_buffers()):
        module_path, _, name = path.rpartition(".")
        setattr(model.get_submodule(module_path), name, torch.empty_like(buffer, device=device))
    model.initialize_weights()


def _get_load_dtype(model: Any, name: str, meta_tensor: Tensor) -> torch.dtype:
    """Return the dtype in which transformers would load the tensor `name`."""
    for name_pattern, dtype in get_dtype_overrides(model).items():
        if re.search(name_pattern, name):
            return dtype
    return meta_tensor.dtype
