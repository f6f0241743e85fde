"""References to the parameters that `dg.parallelize` replaces raise instead of silently doing nothing."""

import pytest
import torch

import distgemm as dg
from distgemm.nn.parameters import to_local

from ..marks import PROCESSES
from .families import create_tiny_model, draw_input_ids

pytestmark = pytest.mark.ranks(2, modes=PROCESSES)


def test_an_earlier_optimizer_and_other_stale_references_raise(group):
    model = create_tiny_model("llama", group.device, num_hidden_layers=1)
    parameters = list(model.parameters())
    merged_weight = model.model.layers[0].mlp.up_proj.weight
    norm_values = model.model.norm.weight.detach()
    optimizers = [torch.optim.AdamW(parameters, fused=True), torch.optim.SGD([merged_weight], lr=1.0)]
    dg.parallelize(model, group)
    ids = draw_input_ids(group.device)
    model(ids, labels=ids).loss.backward()

    for use_reference in (
        *(optimizer.step for optimizer in optimizers),
        lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0),
        lambda: torch.optim.SGD(parameters, lr=1.0),
        lambda: merged_weight.requires_grad_(False),
        lambda: merged_weight.data,
        lambda: 2 * merged_weight,
    ):
        with pytest.raises(RuntimeError, match="create the optimizer.* after dg.parallelize"):
            use_reference()
    assert repr(merged_weight) == "StaleParameter(shape=[96, 36]), replaced by dg.parallelize"
    assert to_local(model.model.norm.weight).equal(norm_values)
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert not to_local(model.model.norm.weight).equal(norm_values)


def test_a_gradient_hook_that_would_be_lost_is_rejected(group):
    model = create_tiny_model("llama", group.device, num_hidden_layers=1)
    weight = model.model.norm.weight
    for register_hook in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        with register_hook(print), pytest.raises(ValueError, match=r"gradient hook on model\.norm\.weight"):
            dg.parallelize(model, group)
    assert type(weight) is torch.nn.Parameter
