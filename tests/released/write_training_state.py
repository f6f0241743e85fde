"""Write data/training_state/ with distgemm at commit 01a19c6, on a machine without a GPU:

    PYTHONPATH=<checkout of 01a19c6> python tests/released/write_training_state.py

`state/` comes from `save_checkpoint` and `pretrained/` from `save_pretrained`, both on 2 ranks after two AdamW steps.
`expected.safetensors` comes from the same steps on an unsharded model, which uses only torch and transformers.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

import distgemm as dg
from distgemm.testing import run_ranks

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "data" / "training_state"


def create_model():
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=8,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=11,
        initializer_range=0.3,
    )
    return LlamaForCausalLM(config)


def train_model(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.8, 0.9), eps=1e-3)
    input_ids = torch.arange(11)[None]
    for _ in range(2):
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
    return optimizer


def write_checkpoints(group):
    model = dg.parallelize(create_model(), tp=group)
    optimizer = train_model(model)
    schedule = {"milestones": {3: 1}, "range": (0.5, None), "name": "cosine"}
    counts = torch.arange(6).view(2, 3)
    dg.save_checkpoint(OUTPUT_DIRECTORY / "state", model, optimizer, step=2, schedule=schedule, counts=counts)
    dg.save_pretrained(model, OUTPUT_DIRECTORY / "pretrained")


def write_expected_values():
    model = create_model()
    optimizer = train_model(model)
    tensors = {}
    for name, parameter in model.named_parameters():
        tensors[f"weight/{name}"] = parameter.detach()
        tensors[f"exp_avg/{name}"] = optimizer.state[parameter]["exp_avg"]
        tensors[f"exp_avg_sq/{name}"] = optimizer.state[parameter]["exp_avg_sq"]
    save_file(tensors, OUTPUT_DIRECTORY / "expected.safetensors")


if __name__ == "__main__":
    run_ranks(write_checkpoints, 2, mode="cpu")
    write_expected_values()
