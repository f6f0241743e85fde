"""This program trains tiny models with `Trainer` and `SFTTrainer`, and writes their losses as JSON.

Usage: trainer_program.py OUTPUT_DIRECTORY. Under torchrun each pair of ranks holds a sharded replica of the models.
"""

import json
import os
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from torch.distributed.device_mesh import init_device_mesh
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

import distgemm as dg
from tests.models.families import BASE_CONFIG, create_tiny_model

STEP_COUNT = 4
RESUME_STEP = 2

output_directory = Path(sys.argv[1])
group = None
replica_count = 1
if "RANK" in os.environ:
    replica_count = dg.init().size // 2
    group = dg.Group(init_device_mesh("cpu", (replica_count, 2), mesh_dim_names=("dp", "tp"))["tp"])
token_ids = torch.randint(3, BASE_CONFIG["vocab_size"], (32, 12), generator=torch.Generator().manual_seed(0)).tolist()
dataset = Dataset.from_dict({"input_ids": token_ids, "labels": token_ids})


def create_model(family):
    # A router's auxiliary loss would depend on how the examples are batched.
    model = create_tiny_model(family, router_aux_loss_coef=0.0)
    return dg.parallelize(model, group, group if family == "mixtral" else None) if group else model


def get_arguments(directory):
    return {
        "output_dir": directory,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "max_steps": STEP_COUNT,
        "per_device_train_batch_size": 2 // replica_count,
        "per_device_eval_batch_size": 8 // replica_count,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": RESUME_STEP,
        "save_steps": RESUME_STEP,
        "load_best_model_at_end": True,
    }


def create_trainer(family, directory):
    arguments = TrainingArguments(**get_arguments(directory))
    return Trainer(create_model(family), arguments, train_dataset=dataset, eval_dataset=dataset)


def create_sft_trainer(family, directory, peft_config=None):
    vocabulary = {str(index): index for index in range(BASE_CONFIG["vocab_size"])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "0")), pad_token="0", bos_token="1", eos_token="2"
    )
    model = create_model(family)
    torch.manual_seed(0)  # for the adapters' initial values
    options = {"processing_class": tokenizer, "peft_config": peft_config}
    return SFTTrainer(
        model, SFTConfig(**get_arguments(directory)), train_dataset=dataset, eval_dataset=dataset, **options
    )


def get_metrics(trainer):
    """Return the losses and gradient norms that were logged, and the loss of the final model."""
    history = trainer.state.log_history
    values = [entry[key] for entry in history for key in ("loss", "grad_norm", "eval_loss") if key in entry]
    return [*values, trainer.evaluate()["eval_loss"]]


def get_predictions(trainer):
    """Return the sum of each example's logits, for an example count that does not fill the last batch."""
    return trainer.predict(dataset.select(range(11))).predictions.sum((1, 2)).tolist()


lora_config = {"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
trainer_factories = {
    "llama": lambda directory: create_trainer("llama", directory),
    "mixtral": lambda directory: create_trainer("mixtral", directory),
    "sft": lambda directory: create_sft_trainer("llama", directory),
    "sft_lora": lambda directory: create_sft_trainer("llama", directory, LoraConfig(**lora_config)),
}
results = {}
for name, create in trainer_factories.items():
    trainer = create(output_directory / name)
    trainer.train()
    results[name] = get_metrics(trainer)
    if name == "llama":
        results["predictions"] = get_predictions(trainer)
    if group:
        trainer = create(output_directory / f"{name}_resumed")
        trainer.train(resume_from_checkpoint=str(output_directory / name / f"checkpoint-{RESUME_STEP}"))
        results[f"{name}_resumed"] = get_metrics(trainer)
if group:
    try:
        Trainer(dg.parallelize(create_tiny_model("mixtral"), ep=group), trainer.args)
    except ValueError as error:
        results["expert_parallel_error"] = str(error)
if os.environ.get("RANK", "0") == "0":
    (output_directory / "metrics.json").write_text(json.dumps(results))
