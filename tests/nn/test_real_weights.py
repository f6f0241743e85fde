"""`ParallelMLP` reproduces one MLP of a pretrained model."""

import pytest
import torch

import distgemm as dg
from distgemm.nn.parameters import get_local_shard, to_local

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def recorded_tensors():
    """Return the weights, activations and gradients of one MLP, recorded while the model trains on a sentence."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(MODEL)("The quick brown fox jumps over the lazy dog again.").input_ids
    mlp = model.model.layers[5].mlp
    tensors = {}

    def record_forward(module, inputs, output):
        tensors.update(x=inputs[0][0], output=output[0])

    def record_backward(module, grad_inputs, grad_outputs):
        tensors.update(grad_x=grad_inputs[0][0], grad_output=grad_outputs[0][0])

    mlp.register_forward_hook(record_forward)
    mlp.register_full_backward_hook(record_backward)
    model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    tensors.update(
        gate_up=torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        down=mlp.down_proj.weight,
        grad_gate_up=torch.stack([mlp.gate_proj.weight.grad, mlp.up_proj.weight.grad]),
        grad_down=mlp.down_proj.weight.grad,
    )
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@pytest.mark.downloads
@pytest.mark.ranks(3, interpret=True)
def test_a_pretrained_mlp_matches_transformers(group, recorded_tensors):
    full = {name: tensor.to(group.device) for name, tensor in recorded_tensors.items()}
    hidden_size, intermediate_size = full["down"].shape
    mlp = dg.nn.ParallelMLP(hidden_size, intermediate_size, group=group, sequence_parallel=True)
    mlp.up.load_full(full["gate_up"])
    mlp.down.load_full(full["down"])
    x = get_local_shard(full["x"], {group: 0}).clone().requires_grad_()
    sizes = [len(shard) for shard in full["x"].chunk(group.size)]
    with group.using("bulk"):
        output = mlp(x, sizes)
        output.backward(get_local_shard(full["grad_output"], {group: 0}))
    for actual, name, shard_dim in (
        (output, "output", 0),
        (x.grad, "grad_x", 0),
        (to_local(mlp.up.weight.grad), "grad_gate_up", 1),
        (to_local(mlp.down.weight.grad), "grad_down", 1),
    ):
        expected = get_local_shard(full[name], {group: shard_dim})
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max().item())
