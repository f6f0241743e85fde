import pytest
import torch

import distgemm as dg
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.hardware import DeviceTopology
from distgemm.runtime import compiler, launch, precompile, target


@pytest.fixture
def mock_gpu_group(monkeypatch, tmp_path):
    """Return rank 0 of 4, with empty kernel caches, on CPU tensors that take the code paths of an H100."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(precompile, "can_run_kernels", lambda: True)
    monkeypatch.setattr(target, "INTERPRETED", True)  # so that `supports_kernels` accepts the CPU
    monkeypatch.setattr(launch, "get_current_device", lambda: None)
    monkeypatch.setattr(launch, "get_raw_stream", lambda _: 0)
    monkeypatch.setattr(launch, "get_target", lambda *_: target.Target(90, 132))
    target.supports_kernels.cache_clear()
    memory = torch.empty(2**26, dtype=torch.uint8)
    workspace = SymmetricWorkspace(memory, (memory.data_ptr(),) * 4, 0)
    yield dg.Group.from_transport(PeerMemoryTransport(workspace, 1), DeviceTopology.from_name("h100"), "gpus")
    target.supports_kernels.cache_clear()
