"""The command `distgemm predict`."""

import json

import pytest
import typer
from typer.testing import CliRunner

from distgemm.bench.results import load_results
from distgemm.cli.predict import predict
from distgemm.hardware import DeviceTopology, predict_collective_us


def run_predict(*args):
    app = typer.Typer()
    app.command()(predict)
    return CliRunner().invoke(app, args, catch_exceptions=False).stdout


@pytest.mark.parametrize("size", ["8388608", "8M", "8192kib"])
def test_a_collective_prediction_matches_the_cost_model(size):
    prediction = json.loads(
        run_predict(*f"--collective all_reduce --bytes {size} --gpu h200 --ranks 4 --library nccl --json".split())
    )
    assert prediction["time_us"] == predict_collective_us(
        "all_reduce", 2**23, 4, DeviceTopology.from_name("H200"), "nccl"
    )
    assert (prediction["source"], prediction["nvlink"]) == ("predicted", 4)


def test_a_workload_has_a_column_for_each_default_gpu():
    lines = [line.split() for line in run_predict().splitlines()]
    assert lines[0][0] == "Predicted:"
    assert ["A100", "H100", "H200", "B200"] in lines
    assert [line[0] for line in lines if line[1:2] == ["*"]] == ["16", "32", "72"]


def test_a_workload_prediction_in_json_is_a_results_file(tmp_path):
    (tmp_path / "[red].toml").write_text("hidden = 512\nintermediate = 2048\nranks = 3\n")
    assert "[red]" in run_predict(str(tmp_path / "[red].toml"))
    (tmp_path / "out.json").write_text(
        run_predict(str(tmp_path / "[red].toml"), "--gpu", "b200", "--tokens", "64", "--json")
    )
    results = load_results(tmp_path / "out.json")
    assert [entry.setting.ranks for entry in results if entry.setting.mode == "model"] == [2, 3, 4, 8]
    assert {(entry.setting.chip, row.tokens) for entry in results for row in entry.workloads} == {("B200", 64)}


def test_decoder_layers_add_attention_and_its_communication_to_the_mlp():
    def get_rows(options):
        document = json.loads(run_predict(*f"--gpu h100 --ranks 8 --tokens 8192 --json {options}".split()))
        return {(row["operation"], row["library"]): row for row in document["results"][0]["workloads"]}

    mlp = get_rows("")["mlp", "distgemm"]
    one_layer = get_rows("--layers 1")
    layer, baseline = one_layer["decoder_layer", "distgemm"], one_layer["decoder_layer", "baseline"]
    assert layer["wire_bytes"] == 2 * mlp["wire_bytes"]
    assert mlp["gemm_us"] < layer["gemm_us"] < layer["time_us"] < baseline["time_us"]
    assert get_rows("--layers 3")["decoder_layer", "distgemm"]["time_us"] == pytest.approx(3 * layer["time_us"])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--collective all_reduce", "--bytes 8M"),
        ("--bytes 8", "--collective all_reduce"),
        ("--collective all_reduce --bytes 8MB", "--bytes is '8MB'"),
        ("--collective all_reduce --bytes 8 --library mpi", "'mpi': use nccl or distgemm"),
        ("layer.toml --collective all_reduce --bytes 8", "not both"),
        ("--gpu tpu", "unknown GPU 'tpu'"),
        ("--tokens 0", "tokens is 0"),
    ],
)
def test_an_error_names_the_invalid_argument(args, message):
    with pytest.raises(ValueError, match=message):
        run_predict(*args.split())
