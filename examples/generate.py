"""Answer a prompt with one model on all ranks:  launch/torchrun.sh 2 examples/generate.py "What is NVLink?" """

import argparse

from transformers import AutoTokenizer

import distgemm as dg

parser = argparse.ArgumentParser()
parser.add_argument("prompt")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a directory, or a name on the hub")
parser.add_argument("--tokens", type=int, default=48, help="the maximum number of new tokens")
args = parser.parse_args()

group = dg.init()
model = dg.from_pretrained(args.model, tp=group)
tokenizer = AutoTokenizer.from_pretrained(args.model)

prompt = args.prompt
if tokenizer.chat_template:
    chat = [{"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(prompt, add_special_tokens=not tokenizer.chat_template, return_tensors="pt").to(group.device)
output_ids = model.generate(**inputs, max_new_tokens=args.tokens)
if group.rank == 0:
    prompt_length = inputs.input_ids.shape[1]
    print(tokenizer.decode(output_ids[0, prompt_length:], skip_special_tokens=True))
