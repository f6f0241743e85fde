"""Write data/quantized/ and data/documents/ with distgemm at commit 01a19c6:

    PYTHONPATH=<checkout of 01a19c6> python tests/released/write_files.py

This script uses that commit's names. It is a record of how the files were made, and is not kept up with renames.
"""

# ruff: noqa: I001 (ruff would sort the modules that no longer exist as third-party ones)
from pathlib import Path

import torch
from safetensors.torch import save_file

import distgemm as dg
from distgemm.bench import results
from distgemm.doctor.findings import Finding, Report, Timing
from distgemm.formats import FORMATS, read_quantized, to_state_dict
from distgemm.gemm import tuning
from distgemm.gemm.plan import Plan, Problem
from distgemm.kernels.target import Target

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "data"
COLUMN_COUNT = 136  # more than one group of 128, and not a multiple of 32


def list_cases():
    """Return the format, the options, the shape and the dtype of each case, by its name."""
    matrix = 3, COLUMN_COUNT
    cases = {
        f"{format}-{scaling}": (format, {"scaling": scaling}, matrix, torch.bfloat16)
        for format, description in FORMATS.items()
        for scaling in description.scalings
    }
    return cases | {
        "fp8-block": ("fp8", {"scaling": "block"}, (129, COLUMN_COUNT), torch.bfloat16),
        "int4-group-zeros": ("int4", {"group_size": 32, "zero_points": True}, matrix, torch.float16),
        "int4-row-zeros": ("int4", {"scaling": "row", "zero_points": True}, matrix, torch.float32),
        "int4-group-int8": ("int4", {"group_size": 64, "activations": "int8"}, matrix, torch.bfloat16),
        "nvfp4-group-experts": ("nvfp4", {"activations": "nvfp4"}, (2, *matrix), torch.bfloat16),
    }


def read_permuted_weight():
    """Return a GPTQ weight with `desc_act`, which is the only source of a permutation."""
    tensors = {
        "layer.qweight": torch.randint(-(2**31), 2**31, (8, 8), dtype=torch.int32),
        "layer.qzeros": torch.randint(-(2**31), 2**31, (2, 1), dtype=torch.int32),
        "layer.scales": torch.rand(2, 8).half(),
        "layer.g_idx": (torch.randperm(64) // 32).int(),
    }
    return read_quantized(tensors, "layer", {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True})


def write_quantized_weights(directory):
    torch.manual_seed(0)
    weights = {"int4-group-permuted": read_permuted_weight()}
    expected = {}
    for name, (format, options, shape, dtype) in list_cases().items():
        expected[f"{name}.source"] = torch.randn(shape).to(dtype)
        weights[name] = dg.quantize(expected[f"{name}.source"], format, **options)
    state = {}
    for name, weight in weights.items():
        state |= to_state_dict(weight, f"{name}.")
        expected[f"{name}.dequantized"] = weight.dequantize(torch.float32).contiguous()
    save_file(state, directory / "weights.safetensors")
    save_file(expected, directory / "expected.safetensors")
    torch.save(weights, directory / "weights.pt")


def write_tuning_table(file):
    target = Target(90, 132)
    table = {
        tuning.key_of(Problem(1000, 4096, 4096, "16-bit"), target): Plan(64, 64, 64, specialized=True, used=48),
        # Each field has its own value, so that a reader which confuses two of them fails.
        tuning.key_of(Problem(16, 512, 256, "fp8", True), target): Plan(128, 256, 64, True, 2, 3, 4, 5, 6, 7, 8, 9),
    }
    file.write_text(tuning.table_json(table) + "\n")


def write_results(file):
    measured = results.Results(
        results.Setting("H100", 4, 450.0, 8, "gpus", "measured on NVLink"),
        [results.CollectiveTime("all_reduce", "distgemm", "bfloat16", 2**20, 16.0, 0, "peer memory")],
        [results.WorkloadTime("llama", 4096, "all_gather_linear", "distgemm", 110.0, 100.0, 40.0, 2.2e10, 5.5e6)],
        [results.GemmTime("down", "fp8", 100, 200, 500, "distgemm", 4.0, 250000, 1979.0, 3350.0, "128x256x64")],
        [results.MoeTime("mixtral", "int4", 64, "uniform", "forward", "distgemm", 50.0, 3e9, 7000000)],
        [
            results.Gap(
                "fused", "llama", "bf16", "mlp", "layer", "eager", "forward", 512, 20.0, "torch", 30.0, *range(10, 16)
            )
        ],
    )
    predicted = results.Results(results.Setting("A100", None, None, 2, "gpus", "predicted"))
    file.write_text(results.results_json(measured, predicted) + "\n")


def write_doctor_report(file):
    report = Report(file)
    report.expect("machine", ["versions", "links", "launcher"])
    report.expect("2 ranks", ["all_reduce", "linear", "moe"])
    timing = Timing("measured on NVLink", 12.5, "NCCL", 25.0)
    report.record("machine", "versions", Finding("ok", "torch 2.11"))
    report.record("machine", "links", Finding("warning", "a link is down", "Check the bridge."))
    report.record("machine", "launcher", Finding("skipped", "no launcher"))
    report.record("2 ranks", "all_reduce", Finding("ok", ran_on="peer memory", timing=timing))
    report.record("2 ranks", "linear", Finding("failed", "wrong values", "Report it.", "AssertionError"))
    report.save()


if __name__ == "__main__":
    for name in ("quantized", "documents"):
        (OUTPUT_DIRECTORY / name).mkdir(parents=True, exist_ok=True)
    write_quantized_weights(OUTPUT_DIRECTORY / "quantized")
    write_tuning_table(OUTPUT_DIRECTORY / "documents" / "tuning.json")
    write_results(OUTPUT_DIRECTORY / "documents" / "results.json")
    write_doctor_report(OUTPUT_DIRECTORY / "documents" / "doctor.json")
