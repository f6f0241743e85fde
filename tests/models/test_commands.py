"""These tests start the examples and `distgemm run --layers` as users do."""

import json
import re
from itertools import pairwise

import pytest
from typer.testing import CliRunner

from distgemm.cli import app

from ..jobs import REPO_ROOT, run_job, skip_under_launcher
from .families import create_tiny_model

pytestmark = skip_under_launcher


def run_example(launcher, world_size, name, *args):
    process = run_job(REPO_ROOT / "launch" / launcher, world_size, REPO_ROOT / "examples" / name, *args)
    assert process.returncode == 0, process.stderr
    return process.stdout


def create_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({f"w{token_id}": token_id for token_id in range(53)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def test_the_examples_fine_tune_resume_on_another_world_size_and_generate(tmp_path):
    from transformers import AutoModelForCausalLM

    tokenizer = create_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    create_tiny_model("llama", num_hidden_layers=1, eos_token_id=None).save_pretrained(tmp_path)
    text_file = tmp_path / "text.txt"
    text_file.write_text("w3 w5 w8 w13 w21\r\n", encoding="utf-8-sig")
    output_directory = tmp_path / "out"

    finetune_args = ("finetune.py", text_file, output_directory, "--model", tmp_path)
    stdout = run_example("torchrun.sh", 1, *finetune_args, "--steps", 2)
    stdout += run_example("mpirun.sh", 2, *finetune_args, "--steps", 4)
    steps, losses = zip(*re.findall(r"step (\d): loss (\S+)", stdout), strict=True)
    assert steps == ("1", "2", "3", "4")
    assert all(float(loss) < float(previous_loss) for previous_loss, loss in pairwise(losses))

    reference = AutoModelForCausalLM.from_pretrained(output_directory)
    expected_ids = reference.generate(**tokenizer("w3 w5", return_tensors="pt"), max_new_tokens=5)
    stdout = run_example("torchrun.sh", 2, "generate.py", "w3 w5", "--model", output_directory, "--tokens", 5)
    assert stdout.splitlines()[-1] == tokenizer.decode(expected_ids[0, 2:])


def invoke_run_command(*args):
    result = CliRunner().invoke(app, ["run", *map(str, args), "--mode", "cpu", "--json"], catch_exceptions=False)
    assert result.exit_code == 0
    return json.loads(result.stdout)


def test_run_checks_and_times_decoder_layers_and_compares_fp8_training(tmp_path):
    options = ("--layers", 1, "--ranks", 2)
    create_tiny_model("qwen3_moe", dtype="float32", mlp_only_layers=[]).config.save_pretrained(tmp_path)
    results = invoke_run_command(tmp_path, *options, "--tokens", 5)
    rows = results["decoder"]
    assert [(row["operation"], row["tokens"]) for row in rows] == [("prefill", 5), ("decode", 1), ("train", 5)]
    assert [row["operation"] for row in results["layer"]] == ["decoder_layer"] * 2 + ["decoder_layer_training"] * 2

    workload_file = tmp_path / "small.toml"
    workload_file.write_text('hidden = 32\nintermediate = 64\nheads = 2\ndtype = "fp32"')
    rows = invoke_run_command(workload_file, *options, "--tokens", 5, "--whole", "--format", "int4")["decoder"]
    assert len(rows) == 2
    rows = invoke_run_command(workload_file, *options, "--tokens", 1025, "--passes", "train")["layer"]
    assert [(row["library"], row["tokens"]) for row in rows] == [("distgemm", 1025), ("baseline", 1025)]

    losses = invoke_run_command(workload_file, *options, "--tokens", 64, "--learn", 20)["losses"]
    baseline_losses, fp8_losses = losses.values()
    assert baseline_losses[-1] < 0.8 * baseline_losses[0]
    assert fp8_losses != baseline_losses
    assert fp8_losses == pytest.approx(baseline_losses, rel=0.02)
    with pytest.raises(ValueError, match="need --layers"):
        invoke_run_command(workload_file, "--whole")
