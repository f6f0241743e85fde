"""Fine-tune a model on a text file:  launch/torchrun.sh 2 examples/finetune.py README.md out

Run it again, on any number of ranks, and it resumes from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import distgemm as dg

BATCH_SIZE = 4
SEQUENCE_LENGTH = 64
CHECKPOINT_INTERVAL = 10  # steps

parser = argparse.ArgumentParser()
parser.add_argument("text", type=Path, help="the UTF-8 file to train on")
parser.add_argument("out", type=Path, help="the output directory, for the training state and the final model")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a directory, or a name on the hub")
parser.add_argument("--steps", type=int, default=20, help="the total step count, including earlier runs")
args = parser.parse_args()
output_directory = args.out.expanduser()

group = dg.init()
tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8-sig")
token_ids = torch.tensor(tokenizer(text).input_ids, device=group.device)
if len(token_ids) < 2:
    parser.error(f"{args.text} has too little text to learn from: {len(token_ids)} tokens, and at least 2 are needed")
sequences = token_ids.unfold(0, min(len(token_ids), SEQUENCE_LENGTH), 1)

model = dg.from_pretrained(args.model, tp=group, dtype=torch.float32, gather_logits=False).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
state_directory = output_directory / "state"
completed_steps = 0
if (state_directory / "state.json").exists():
    completed_steps = dg.load_checkpoint(state_directory, model, optimizer)["step"]

for step in range(completed_steps + 1, args.steps + 1):
    torch.manual_seed(step)  # All ranks draw the same batch, and so does a resumed run.
    input_ids = sequences[torch.randint(len(sequences), (BATCH_SIZE,))]
    with torch.autocast("cuda", torch.bfloat16, enabled=input_ids.is_cuda):
        loss = model(input_ids, labels=input_ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if group.rank == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)
    if step % CHECKPOINT_INTERVAL == 0 or step == args.steps:
        dg.save_checkpoint(state_directory, model, optimizer, step=step)

dg.save_pretrained(model, output_directory)
if group.rank == 0:
    tokenizer.save_pretrained(output_directory)
