"""How a group starts on nodes that CPU ranks simulate: multicast, NVLink pairs and the choice of each rank's GPU."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import make_rank_inputs
from distgemm.comm.bootstrap import peer_setup, process_group
from distgemm.comm.bootstrap.multicast import DISABLE_VARIABLE, OVERLAP_VARIABLE
from distgemm.comm.bootstrap.reasons import NoPeerMemory
from distgemm.comm.transports import workspace
from distgemm.doctor import operations
from distgemm.hardware import DeviceTopology

two_cpu_ranks = pytest.mark.ranks(2, modes=("cpu",), interpret=True)


def create_group(group, uuids=("aa", "bb"), indices=(0, 1), gpu_model="h100", has_multicast=True, has_nvlink=True):
    """Return a group on simulated GPUs, whose rendezvous reads the environment as torch's does."""
    get_rank_info = peer_setup._get_rank_info
    map_peer_memory = workspace.map_peer_memory

    def get_simulated_rank_info(*args):
        return get_rank_info(*args)._replace(
            gpu_uuid=uuids[group.rank],
            device_index=indices[group.rank],
            topology=DeviceTopology.from_name(gpu_model),
            gpus_without_nvlink=frozenset(() if has_nvlink else {uuids[1 - group.rank]}),
        )

    def rendezvous(*args):
        allows_overlap = os.environ.get(OVERLAP_VARIABLE) == "1"
        decisions = [None, None]
        dist.all_gather_object(decisions, allows_overlap)
        assert decisions[0] == decisions[1], "torch would hang"
        if indices[0] == indices[1] and not allows_overlap:
            raise RuntimeError("detected allocations from overlapping devices from different ranks")
        mapped = map_peer_memory(*args)
        if has_multicast and not allows_overlap and os.environ.get(DISABLE_VARIABLE) != "1":
            mapped.multicast_base = mapped.peer_bases[0]
        return mapped

    environment = dict(os.environ)
    with (
        mock.patch.object(peer_setup, "_get_rank_info", get_simulated_rank_info),
        mock.patch.object(workspace, "map_peer_memory", rendezvous),
    ):
        new_group = dg.Group(group.process_group)
    assert dict(os.environ) == environment
    return new_group


@two_cpu_ranks
def test_ranks_with_distinct_device_indices_get_multicast(group):
    with create_group(group) as new_group:
        assert new_group.supports_nvls
        assert operations.check_startup(new_group).status == "ok"


@two_cpu_ranks
@pytest.mark.parametrize(
    ("options", "rank_1_variables", "reason"),
    [
        ({"indices": (0, 0)}, {}, "different GPUs under one device index"),
        ({"indices": (0, 0)}, {OVERLAP_VARIABLE: "0"}, "different GPUs under one device index"),
        ({"indices": (0, 0), "uuids": ("aa", "aa")}, {}, "2 ranks share GPUs, although the node has 8"),
        ({"uuids": ("aa", "aa")}, {}, "2 ranks share GPUs"),
        ({}, {OVERLAP_VARIABLE: "1"}, f"{OVERLAP_VARIABLE}=1 is set"),
        ({}, {DISABLE_VARIABLE: "1"}, f"{DISABLE_VARIABLE}=1 is set"),
        ({"has_multicast": False}, {}, "no multicast object from the driver"),
    ],
    ids=["one-visible-gpu", "overlap-off", "one-gpu", "one-gpu-two-indices", "overlap-on", "disabled", "no-driver"],
)
def test_a_switch_without_multicast_keeps_peer_memory_and_doctor_reports_the_reason(
    group, options, rank_1_variables, reason
):
    variables = rank_1_variables if group.rank == 1 else {}
    with mock.patch.dict(os.environ, variables), create_group(group, **options) as new_group:
        assert new_group.no_peers is None
        assert not new_group.supports_nvls
        with mock.patch.object(operations, "detect_gpus", return_value=range(8)):
            result = operations.check_startup(new_group)
    assert result.status == "warning"
    assert reason in result.detail
    assert result.advice


@two_cpu_ranks
def test_a_switch_that_cannot_reduce_needs_no_multicast(group):
    with create_group(group, gpu_model="a100", has_multicast=False) as new_group:
        assert operations.check_startup(new_group).status == "ok"


@two_cpu_ranks
def test_gpus_on_different_nvlink_bridges_use_nccl(group):
    with create_group(group, gpu_model="h100 nvl", has_nvlink=False) as new_group:
        assert new_group.explain("all_reduce", 1024)[:2] == ("nccl", "NVLink does not join the GPUs of ranks 0 and 1")
        assert new_group.no_peers_code is NoPeerMemory.NO_NVLINK
        assert new_group.topology.nvlink is None


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"), interpret=True)
def test_peer_memory_ignores_the_default_device_and_dtype(group):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("cuda" if group.device.type == "cuda" else "meta"):
            inputs = make_rank_inputs(group, 100)
            with dg.Group(group.process_group) as new_group:
                assert new_group.no_peers is None
                assert new_group.mesh.size() == 2
                total = dg.all_reduce(inputs[group.rank], new_group)
                dg.barrier(new_group)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_equal(total, sum(inputs))


@contextmanager
def simulate_gpus(uuids, current_index):
    """Simulate visible GPUs, and yield their state. `current_index` is None if CUDA is not initialized."""
    state = SimpleNamespace(index=current_index or 0)
    functions = {
        "is_available": lambda: True,
        "is_initialized": lambda: current_index is not None,
        "device_count": lambda: len(uuids),
        "current_device": lambda: state.index,
        "set_device": lambda device: setattr(state, "index", device.index),
        "get_device_properties": lambda device: SimpleNamespace(uuid=uuids[device.index]),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **functions))
        stack.enter_context(mock.patch.object(process_group, "_assigned_device", None))
        yield state


@two_cpu_ranks
@pytest.mark.parametrize("caller", ["init", "Group"])
@pytest.mark.parametrize(
    ("visible_uuids", "current_indices", "first_local_rank", "expected_indices"),
    [
        (("abcd", "abcd"), (0, 0), 2, (2, 3)),
        (("abcd", "abcd"), (0, 0), None, (0, 1)),
        (("abcd", "abcd"), (None, 0), 2, (2, 3)),
        (("abcd", "abcd"), (3, 0), 0, (3, 0)),
        (("ab", "ba"), (0, 0), 0, (0, 0)),
        (("a", "b"), (0, None), 0, (0, 0)),
    ],
    ids=["none-selected", "spawned", "one-initialized", "selected", "reordered", "one-visible-gpu"],
)
def test_a_rank_of_the_callers_group_takes_its_local_gpu_unless_the_program_selects_one(
    group, caller, visible_uuids, current_indices, first_local_rank, expected_indices
):
    variables = {}
    if first_local_rank is not None:
        variables = {"RANK": str(group.rank), "WORLD_SIZE": "2", "LOCAL_RANK": str(first_local_rank + group.rank)}
    gpus = simulate_gpus(visible_uuids[group.rank], current_indices[group.rank])
    with mock.patch.dict(os.environ, variables), gpus as state:
        for _ in range(2):
            if caller == "init":
                device = process_group.init_process_group(60)
            else:
                device = process_group.resolve_device(group.process_group, "cuda", 60)
            assert device == torch.device("cuda", expected_indices[group.rank])
            assert state.index == device.index
