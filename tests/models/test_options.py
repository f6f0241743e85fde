"""`from_pretrained` takes transformers' usual arguments, and `quantize` leaves modules out."""

import copy

import pytest
import torch

import distgemm as dg
from distgemm.nn.quantized_weight import QuantizedWeight

from ..marks import PROCESSES
from .families import assert_close, create_ternary_model, create_tiny_model, draw_input_ids
from .test_sequence_parallel import draw_batch

COMMIT = "a" * 40


@pytest.mark.ranks(1, modes=PROCESSES)
def test_a_hub_model_loads_from_the_given_cache_in_the_named_dtype(group, tmp_path):
    repository = tmp_path / "models--owner--model"
    create_tiny_model("llama").half().save_pretrained(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)

    def load(dtype):
        return dg.from_pretrained("owner/model", group, dtype=dtype, cache_dir=tmp_path, local_files_only=True)

    assert load("auto").dtype == torch.float16
    assert load("bfloat16").dtype == torch.bfloat16
    with pytest.raises(ValueError, match="dtype='bf16' must be a torch dtype"):
        load("bf16")


@pytest.mark.ranks(2, modes=PROCESSES)
def test_excluded_modules_stay_unquantized_beside_quantized_ones(group):
    reference = create_ternary_model("qwen3", group.device)
    model = dg.parallelize(copy.deepcopy(reference), group)
    with pytest.raises(ValueError, match="exclude has 'proj', which matches no module"):
        model.quantize("int8", exclude=["proj"])

    model.quantize("int8", exclude=["layers.0", "up_proj", "[ko]_proj"], activations=None)
    quantized = [name for name, module in model.named_modules() if isinstance(module, QuantizedWeight)]
    expected = ["self_attn.q_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.down_proj"]
    assert quantized == [f"model.layers.1.{name}.weight" for name in expected]
    for input_ids in (draw_input_ids(group.device), draw_batch(group.device)):
        assert_close(model(input_ids).logits, reference(input_ids).logits)
