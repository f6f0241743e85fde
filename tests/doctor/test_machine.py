"""These tests run the doctor's machine checks on mocked machines, and check what its report redacts."""

import getpass
import socket
import sys
from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

from distgemm.doctor import devices, software
from distgemm.doctor.redaction import Redactor
from distgemm.doctor.report import DoctorReport
from distgemm.hardware import DeviceTopology
from distgemm.hardware.nccl_install import annotate_nccl_conflict

H100 = DeviceTopology.from_name("h100")
H100_NVL = DeviceTopology.from_name("h100 nvl")
L40S = DeviceTopology.from_name("l40s")


@pytest.fixture
def install_package(monkeypatch, tmp_path):
    """Hide the installed packages, and return a function that writes the metadata of a mock package."""

    def write_metadata(name, version, *requirements):
        directory = tmp_path / f"{name.replace('-', '_')}-{version}.dist-info"
        directory.mkdir()
        lines = [f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        (directory / "METADATA").write_text("\n".join(lines))

    software.check_versions()  # completes its lazy imports before sys.path is replaced
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return write_metadata


def test_two_nccl_wheels_are_named_even_if_torch_cannot_be_imported(install_package):
    install_package("torch", "2.11.0", 'nvidia-nccl-cu13==2.28.9; platform_system == "Linux"')
    install_package("nvidia-nccl-cu12", "2.27.5")
    assert "CUDA 13.0, but its NCCL is nvidia-nccl-cu12" in software.check_nccl().detail
    install_package("nvidia_nccl_cu13", "2.28.9")
    result = software.check_nccl()
    assert result.status == "failed"
    assert result.detail.startswith("nvidia-nccl-cu12==2.27.5 and nvidia-nccl-cu13==2.28.9 are both installed")
    assert result.advice.endswith("nvidia-nccl-cu12 nvidia-nccl-cu13 && pip install 'nvidia-nccl-cu13==2.28.9'")
    with pytest.raises(ImportError, match="are both installed"), annotate_nccl_conflict():
        raise ImportError("undefined symbol: ncclCommShrink")


@pytest.mark.parametrize(("triton", "status"), [("3.6.0", "ok"), ("3.9.0", "warning"), ("3.5.1", "failed")])
def test_a_version_fails_outside_distgemms_range_and_warns_outside_torchs(install_package, triton, status):
    install_package("distgemm", "0.1.0", "triton>=3.6", 'torch<2; extra == "test"')
    install_package("torch", "2.11.0+cu128", "triton==3.6.0")
    install_package("triton", triton)
    result = software.check_versions()
    assert result.status == status
    assert ("pip install 'triton" in result.advice) == (status != "ok")


@pytest.mark.parametrize(
    ("driver_cuda", "torch_cuda", "is_usable", "advice"),
    [
        (13000, "12.8", True, ""),
        (12080, "13.0", True, ""),
        (12080, "12.8", True, "cuda-bindings==12.*"),
        (12080, "13.0", False, "torch for CUDA 12"),
        (13000, None, False, "torch for CUDA 13"),
        (13000, "13.0", False, "fabricmanager"),
    ],
)
def test_the_driver_must_support_torch_and_cuda_bindings(
    install_package, monkeypatch, driver_cuda, torch_cuda, is_usable, advice
):
    install_package("cuda-bindings", "13.0.3")
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "570.1")
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: driver_cuda)
    monkeypatch.setattr(devices, "detect_gpus", lambda: [H100])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: is_usable)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    result = devices.check_driver()
    assert result.status == ("failed" if advice else "ok")
    assert advice in result.advice


@pytest.mark.parametrize(
    ("topologies", "blocked_pair", "expected_statuses"),
    [
        ([H100] * 8, None, ("ok", "ok")),
        ([H100] * 8, (5, 2), ("ok", "failed")),
        ([H100, replace(H100, num_links=12)], None, ("warning", "ok")),
        ([replace(H100, num_links=12)] * 2, None, ("warning", "ok")),
        ([H100_NVL] * 2, None, ("ok", "ok")),
        ([H100_NVL] * 4, None, ("warning", "ok")),
        ([L40S] * 2, (0, 1), ("warning", "warning")),
        ([L40S], None, ("ok", "skipped")),
    ],
)
def test_missing_links_and_peer_access_are_reported(monkeypatch, topologies, blocked_pair, expected_statuses):
    monkeypatch.setattr(devices, "_detect_topologies", lambda: topologies)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *pair: pair != blocked_pair)
    assert (devices.check_nvlink().status, devices.check_peer_access().status) == expected_statuses


def test_gpus_on_different_bridges_are_named(monkeypatch):
    monkeypatch.setattr(devices, "_get_uuids", lambda: ["aa", "cc"])
    monkeypatch.setattr(devices, "detect_topology", lambda uuid: H100_NVL)
    monkeypatch.setattr(devices, "find_gpus_without_nvlink", lambda uuid: {"aa", "cc"} - {uuid})
    result = devices.check_nvlink()
    assert result.status == "warning"
    assert result.detail.endswith("NVLink does not connect GPUs 0 and 1")


@pytest.mark.parametrize(
    ("check", "name", "value"),
    [
        (devices.check_gpus, "CUDA_LAUNCH_BLOCKING", "1"),
        (devices.check_nvlink, "NCCL_NVLS_ENABLE", "0"),
        (devices.check_peer_access, "NCCL_P2P_DISABLE", "1"),
        (devices.check_peer_access, "NCCL_P2P_LEVEL", "LOC"),
    ],
)
def test_a_variable_that_disables_a_faster_path_is_named(monkeypatch, check, name, value):
    properties = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=0, uuid="aa")
    monkeypatch.setattr(devices, "detect_topology", lambda uuid: H100)
    monkeypatch.setattr(devices, "supports_kernels", lambda device: True)
    monkeypatch.setattr(devices, "find_gpus_without_nvlink", lambda uuid: set())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *pair: True)
    monkeypatch.delenv(name, raising=False)
    assert check().status == "ok"
    monkeypatch.setenv(name, value)
    result = check()
    assert (result.status, result.advice) == ("warning", f"Unset {name}.")
    assert f"{name}={value}" in result.detail


@pytest.mark.parametrize(("library", "status"), [("Open MPI", "ok"), ("MPICH", "failed")])
def test_the_mpi_library_must_match_the_launcher(monkeypatch, library, status):
    monkeypatch.setattr(software, "read_launch_env", lambda: SimpleNamespace(launcher="Open MPI", uses_mpi=True))
    monkeypatch.setattr(software, "load_mpi", lambda _: SimpleNamespace(get_vendor=lambda: (library, (4, 1))))
    monkeypatch.setattr(software, "mpi4py", SimpleNamespace(rc=SimpleNamespace()))
    assert software.check_mpi().status == status


def test_a_report_holds_only_listed_variables(monkeypatch):
    uuid = "0a1b2c3d-0000-1111-2222-333344445555"
    for name, value in {"NCCL_ALGO": "Ring", "NCCL_HOSTID": "host-1", "CUDA_VISIBLE_DEVICES": f"GPU-{uuid}"}.items():
        monkeypatch.setenv(name, value)
    text = DoctorReport(None).to_json()
    assert '"NCCL_ALGO": "Ring"' in text
    assert not any(private_text in text for private_text in ("NCCL_HOSTID", "PATH", uuid))


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("token hf_abcDEF123 refused", "token <private> refused"),
        ('File "/home/ada/work/acme/x.py", line 3', 'File "<directory>/x.py", line 3'),
        ("/scratch/acme/cache/x.json is bad", "<directory>/x.json is bad"),
        ("ada@node7.acme.example:29500, node7", "<private>@<private>:29500, <private>"),
        ("/tmp/torchinductor_ada is full", "<directory>/torchinductor_<private> is full"),
        ("peer [192.0.2.7]:80 or 2001:db8::1f.", "peer [<address>]:80 or <address>."),
        ("adapter: c10d::send, 12:30:05, 450 GB/s, 1 / 2 at 2.28.9 and cublas==13.1.0.3", None),
    ],
)
def test_identifying_data_is_redacted_from_errors(monkeypatch, text, redacted):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.acme.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    variables = {"HF_TOKEN": "hf_abcDEF123", "HOME": "/home/ada", "NCCL_VERSION": "2.28.9"}
    monkeypatch.setattr("os.environ", variables)
    assert Redactor().redact(text) == (redacted or text)
