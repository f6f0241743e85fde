"""These tests fit the cost models to synthetic times, which need no GPU."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from distgemm.bench import fit_heuristics, gemm
from distgemm.bench.fit_heuristics import TimingSample
from distgemm.bench.shapes import WeightShape
from distgemm.bench.tune import rank_candidates
from distgemm.gemm.config import GemmProblem, WeightEncoding, WeightKind
from distgemm.runtime.target import Target

H100 = Target(90, 132)
PROBLEM_FIELDS = {
    "generic": {"mma_kind": "tf32"},
    "sm90_dense": {"mma_kind": "16-bit", "n_alignment": 8},
    "sm90_mixed_input": {"mma_kind": "16-bit", "weight_encoding": WeightEncoding(WeightKind.INTEGERS, 4.125, 128)},
}


def make_synthetic_samples(model_name):
    """Return the shipped model, a model with two other constants, and samples with the second one's times."""
    samples = []
    for m in (1, 32, 200, 2048):
        for n, k in ((512, 1024), (7168, 8192)):
            problem = GemmProblem(m=m, n=n, k=k, **PROBLEM_FIELDS[model_name])
            configs = fit_heuristics.subsample_candidates(rank_candidates(problem, H100), 4)
            samples += [TimingSample(target=H100, problem=problem, config=config, time_us=1.0) for config in configs]
    (model,) = fit_heuristics.group_by_cost_model(samples)
    params = model.params._replace(
        memory_bytes_per_ns=0.6 * model.params.memory_bytes_per_ns,
        overheads=model.params.overheads._replace(launch_ns=5000),
    )
    samples = [
        replace(sample, time_us=model.formula(sample.config, sample.problem, H100, params)) for sample in samples
    ]
    return model, model._replace(params=params), samples


@pytest.mark.parametrize("model_name", PROBLEM_FIELDS)
def test_fit_recovers_changed_constants_despite_an_outlier(model_name):
    model, true_model, samples = make_synthetic_samples(model_name)
    outlier = replace(samples[0], time_us=10 * samples[0].time_us)
    fitted_model = fit_heuristics.fit_cost_model(model, [*samples, outlier], max_iterations=12)
    assert model.formula.__module__.endswith(model_name)
    assert fit_heuristics.compute_errors(model, samples).median_error > 0.1
    assert fit_heuristics.compute_errors(fitted_model, samples).median_error < 0.02
    assert fitted_model.params.memory_bytes_per_ns == pytest.approx(true_model.params.memory_bytes_per_ns, rel=0.1)


def test_fit_command_prints_the_record_and_errors_of_saved_samples(tmp_path):
    path = tmp_path / "samples.jsonl"
    _, _, samples = make_synthetic_samples("sm90_mixed_input")
    fit_heuristics.append_samples(path, samples[:5])
    fit_heuristics.append_samples(path, samples[5:])
    assert fit_heuristics.read_samples(path) == samples
    output = CliRunner().invoke(fit_heuristics.app, ["fit", str(path)], catch_exceptions=False).stdout
    assert "MixedInputCostParams(dequant_instruction_ns=" in output
    assert "held-out samples, before: median error" in output
    assert "held-out samples, after: median error" in output


def test_measurement_saves_the_timed_candidates(tmp_path, monkeypatch):
    def time_all_but_the_first(group, x, weight, configs):
        return dict.fromkeys(configs[1:], 5.0)

    for module in (fit_heuristics, gemm):
        monkeypatch.setattr(module, "require_gpu_target", lambda group: H100)
    monkeypatch.setattr(fit_heuristics, "time_exact_configs", time_all_but_the_first)
    path = tmp_path / "samples.jsonl"
    group = SimpleNamespace(device=torch.device("meta"))
    fit_heuristics.measure_samples(group, path, [WeightShape("weight", 1024, 1024)], [512], ["bf16"], max_configs=4)
    samples = fit_heuristics.read_samples(path)
    assert [(sample.problem.m, sample.time_us) for sample in samples] == [(512, 5.0)] * 3


@pytest.mark.parametrize(("text", "message"), [("", "has no samples"), ("{}", "missing required field `target`")])
def test_invalid_samples_file_is_rejected(tmp_path, text, message):
    path = tmp_path / "samples.jsonl"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        fit_heuristics.run_fit_command(path)
