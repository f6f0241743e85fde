"""This module decides which of a checkpoint's tensors may stay unused. Any other unused tensor is an error."""

import re
import warnings
from collections.abc import Collection
from typing import Any

from distgemm.file_io import wrap_parse_errors
from distgemm.formats.config_keys import reject_unsupported
from distgemm.models.checkpoint.safetensors_io import SafetensorsCheckpoint
from distgemm.models.hf_compat.private_api import get_ignored_key_patterns

# Masks, positions and kernel state that older code saved, and that the model now computes.
COMPUTED_BUFFER_PATTERN = (
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|(^|\.)(position_ids|masked_bias|causal_mask|attn\.attention\.bias|_extra_state)$"
)
# The scales of an FP8 KV cache. The cache stays in the model's dtype.
KV_CACHE_SCALE_PATTERN = r"(attn|attention|mixer|[qkv]_proj)\.(q|k|v|kv|prob)_scale$"
# Encoders of other modalities, draft layers and other tasks' heads, which no text logit depends on.
SEPARATE_MODULE_PATTERN = (
    r"(^|\.)(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio"
    r"|mtp|mtp_layers|v_head|value_head|multiple_choice_head|pooler|seq_relationship)\."
)
LAYER_COUNT_KEY_PATTERN = r"(n|num)_(hidden_)?layers?|decoder_layers|text_config"


def check_unused_tensors(
    model: Any, checkpoint: SafetensorsCheckpoint, unused_keys: Collection[str], settings: Collection[str]
) -> None:
    """Raise ValueError for unused tensors that could change the logits, and warn of whole modules that are skipped.

    Args:
        unused_keys: the checkpoint's tensors that the model does not use.
        settings: the keys of the config that the caller changed.
    """
    ignored_patterns = [COMPUTED_BUFFER_PATTERN, KV_CACHE_SCALE_PATTERN, *get_ignored_key_patterns(model)]
    ignored_pattern = re.compile("|".join(ignored_patterns))
    buffer_names = {name for name, _ in model.named_non_persistent_buffers()}
    omitted_layers = _find_omitted_layers(model.config.get_text_config(), settings)
    skipped_keys = []
    unsupported_keys = []
    for key in sorted(unused_keys):
        if ignored_pattern.search(key) or key in buffer_names:
            continue
        layer_match = re.search(r"\.(\d{1,9})\.", key)
        is_in_omitted_layer = layer_match is not None and int(layer_match[1]) in omitted_layers
        if is_in_omitted_layer or re.search(SEPARATE_MODULE_PATTERN, key):
            skipped_keys.append(key)
        elif not key.endswith(".bias") or checkpoint[key].float().any():  # AutoGPTQ stores zeros for no bias.
            unsupported_keys.append(key)
    with wrap_parse_errors(f"cannot load {checkpoint.directory} as {type(model).__name__}"):
        reject_unsupported(unsupported_keys)
    if skipped_keys:
        warnings.warn(
            f"the model does not use {len(skipped_keys)} of the checkpoint's tensors, such as {skipped_keys[0]}",
            stacklevel=3,
        )


def _find_omitted_layers(config: Any, settings: Collection[str]) -> range:
    """Return the indices of layers that the caller dropped, or that serve only multi-token prediction."""
    layer_count = getattr(config, "num_hidden_layers", 0)
    if any(re.fullmatch(LAYER_COUNT_KEY_PATTERN, key) for key in settings):
        return range(layer_count, 2**31)
    draft_counts = [getattr(config, key, None) for key in ("num_nextn_predict_layers", "num_mtp_modules")]
    draft_layer_count = next((count for count in draft_counts if isinstance(count, int)), 0)
    return range(layer_count, layer_count + draft_layer_count)
