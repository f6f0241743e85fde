"""transformers' `Trainer` and TRL's `SFTTrainer` train, evaluate and resume a sharded model as on one device."""

import json
import sys

import pytest

from ..jobs import REPO_ROOT, run_job, skip_under_launcher

PROGRAM_PATH = REPO_ROOT / "tests" / "models" / "trainer_program.py"


@skip_under_launcher
def test_training_evaluation_and_resuming_match_one_device(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPO_ROOT))

    def run_program(name, *launcher):
        process = run_job(*launcher, PROGRAM_PATH, tmp_path / name)
        assert process.returncode == 0, process.stderr
        return json.loads((tmp_path / name / "metrics.json").read_text())

    unsharded = run_program("unsharded", sys.executable)
    for world_size in (2, 4):
        sharded = run_program(f"{world_size}_ranks", REPO_ROOT / "launch" / "torchrun.sh", world_size)
        assert sharded["predictions"] == pytest.approx(unsharded["predictions"], abs=0.1)
        for name in ("llama", "mixtral", "sft", "sft_lora"):
            assert sharded[name] == pytest.approx(unsharded[name], rel=1e-3), name
            assert sharded[f"{name}_resumed"] == pytest.approx(sharded[name], rel=1e-6), name
        assert "Trainer needs a model with tp" in sharded["expert_parallel_error"]
