"""The topology_module `distgemm topology`."""

import importlib
import json

import pytest
import typer
from typer.testing import CliRunner

from distgemm.hardware import DeviceTopology, GpuInfo

topology_module = importlib.import_module("distgemm.cli.topology")
TOPOLOGIES = [DeviceTopology.from_name("B200"), DeviceTopology.from_name("H100 PCIe"), DeviceTopology("[red]L4")]


@pytest.fixture
def run_topology(monkeypatch):
    def invoke(topologies, *args):
        gpus = [GpuInfo(index, f"GPU-{index}", topology) for index, topology in enumerate(topologies)]
        monkeypatch.setattr(topology_module, "detect_gpus", lambda: gpus)
        app = typer.Typer()
        app.command()(topology_module.topology)
        return CliRunner().invoke(app, args, catch_exceptions=False).stdout

    return invoke


def test_each_gpu_has_a_line(run_topology):
    lines = {" ".join(line.split()) for line in run_topology(TOPOLOGIES).splitlines()}
    assert {"0 B200 5 18 switch 900 GB/s", "1 H100 PCIe 4 12 bridge 300 GB/s", "2 [red]L4 none 0 PCIe -"} <= lines


def test_json_has_the_same_figures(run_topology):
    gpus = json.loads(run_topology(TOPOLOGIES, "--json"))["gpus"]
    assert [(gpu["nvlink"], gpu["peak_gbs"]) for gpu in gpus] == [(5, 900), (4, 300), (None, None)]


def test_no_gpu_is_not_an_error(run_topology):
    assert "No NVIDIA GPU" in run_topology([])
    assert json.loads(run_topology([], "--json")) == {"gpus": []}
