"""How groups start, select their algorithms, and fall back to torch.distributed."""

import gc
import logging
import os
import time
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from torch.distributed.device_mesh import init_device_mesh

import distgemm as dg
from distgemm.cases.compare import assert_equal
from distgemm.cases.inputs import make_rank_inputs, random_ternary
from distgemm.comm.algorithm import SelectionContext, select_algorithm
from distgemm.comm.bootstrap import peer_setup
from distgemm.comm.bootstrap.reasons import NoPeerMemory
from distgemm.comm.transports import workspace as workspaces
from distgemm.hardware import DeviceTopology
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm import signal_pad
from distgemm.runtime import compiler

from ..marks import PROCESSES

with_peer_memory = pytest.mark.ranks(2, 3, modes=PROCESSES, interpret=True)

H100_NODE = SelectionContext(
    topology=DeviceTopology.from_name("h100"),
    world_size=8,
    path="auto",
    no_peers=None,
    has_process_group=True,
    supports_nvls=True,
    batch_invariant=False,
)


def check_all_reduce(group, element_count=100):
    inputs = make_rank_inputs(group, element_count)
    assert_equal(dg.all_reduce(inputs[group.rank], group), sum(inputs))


def create_small_group(group):
    """Return a group whose receive buffer holds two chunks from each rank."""
    arena_bytes = signal_pad.get_recv_offset(group.size) + group.size * 2 * signal_pad.CHUNK_BYTES.value
    return dg.Group(group.process_group, arena_bytes=arena_bytes, path="bulk")


def create_modified_group(group, modify_workspace):
    """Return a new group whose workspace is modified before the self-test, and the messages of its warnings."""
    map_peer_memory = workspaces.map_peer_memory

    def map_and_modify(*args):
        workspace = map_peer_memory(*args)
        modify_workspace(workspace)
        return workspace

    with (
        mock.patch.object(workspaces, "map_peer_memory", map_and_modify),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        new_group = dg.Group(group.process_group)
    return new_group, [str(warning.message) for warning in caught]


def assert_only_rank_0_warned(group, messages):
    assert len(messages) == (1 if group.rank == 0 else 0)


@with_peer_memory
def test_a_small_all_reduce_uses_peer_memory(group):
    assert group.no_peers is None
    assert group.no_peers_code is None
    assert group.explain("all_reduce", 1024).method == "packets"


@pytest.mark.ranks(2, modes=PROCESSES, interpret=True)
def test_cached_plans_follow_the_groups_path_and_keep_nothing_alive(group):
    small_group = create_small_group(group)
    x = random_ternary(4, 64, seed=0, device=group.device)
    calls = [partial(call, x) for call in (dg.all_reduce, dg.all_gather, dg.reduce_scatter, dg.all_to_all)]
    calls += [partial(call, x, x) for call in (dg.all_gather_linear, dg.linear_reduce_scatter, dg.linear_all_reduce)]
    for path in ("bulk", "nccl"):
        small_group.path = path
        for call in calls:
            with mock.patch.object(small_group.peer_transport, "run", wraps=small_group.peer_transport.run) as run:
                call(small_group)
            assert run.called == (path == "bulk")
    small_group.close()
    with pytest.raises(RuntimeError, match="closed"):
        calls[0](small_group)
    references = [weakref.ref(small_group), weakref.ref(x)]
    del small_group, x, calls, call, run
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@with_peer_memory
def test_messages_may_be_larger_than_the_workspace(group):
    rank = group.rank
    sizes = [300, 0, 41, 129, 0, 7, 1, 64][: group.size]
    inputs = make_rank_inputs(group, sum(sizes), 128)
    weights = make_rank_inputs(group, 128, 128, seed=1)
    local_shard = inputs[0].split(sizes)[rank]
    # In the all-to-all, each rank sends the same 300 rows to every higher rank.
    message = inputs[0][:300]
    send_sizes = [300 if peer > rank else 0 for peer in range(group.size)]
    recv_sizes = [300 if peer < rank else 0 for peer in range(group.size)]
    products = [x.double() @ weight.double().T for x, weight in zip(inputs, weights, strict=True)]
    with create_small_group(group) as small_group:
        check_all_reduce(small_group, 40_001)
        assert_equal(dg.all_gather(local_shard, small_group, sizes=sizes), inputs[0])
        assert_equal(dg.reduce_scatter(inputs[rank], small_group, sizes=sizes), sum(inputs).split(sizes)[rank])
        received = dg.all_to_all(message.repeat(group.size - 1 - rank, 1), small_group, send_sizes, recv_sizes)
        assert_equal(received, message.repeat(rank, 1))
        assert_equal(dg.all_gather_linear(local_shard, weights[0], small_group, sizes), products[0])
        scattered = dg.linear_reduce_scatter(inputs[rank], weights[rank], small_group, sizes)
        assert_equal(scattered, sum(products).split(sizes)[rank])


@with_peer_memory
def test_sequence_numbers_and_ll_flags_may_wrap_and_epochs_may_exceed_32_bits(group):
    with create_small_group(group) as small_group:
        memory = small_group.peer_transport.workspace.memory
        epochs = memory[: signal_pad.SEQUENCE_OFFSET.value].view(torch.int64)
        sequences = memory[signal_pad.SEQUENCE_OFFSET.value : signal_pad.HANDSHAKE_OFFSET.value].view(torch.int64)
        ll_flags = memory[signal_pad.LL_FLAG_OFFSET.value : signal_pad.TILE_FLAG_OFFSET.value].view(torch.int32)
        epochs.fill_(2**32 - 2)
        for counters in (sequences, ll_flags):
            counters.copy_(counters % 2 - 4)  # keeps the parity, which selects the buffer
        for path in ("packets", "bulk") * 4:
            small_group.path = path
            check_all_reduce(small_group)
        peer = group.rank - 1 if group.rank else 1
        assert ll_flags[0] >= 0
        assert sequences[peer] >= 0


@pytest.mark.ranks(2, modes=("gpus", "shared"))
def test_a_rank_may_compile_while_its_peer_waits(group, tmp_path):
    with create_small_group(group) as small_group, triton.knobs.cache.scope():
        if group.rank == 1:
            triton.knobs.cache.dir = str(tmp_path)
            compiler._compiled.clear()
        check_all_reduce(small_group)
    dg.barrier(group)
    assert list(tmp_path.glob("*/send_recv_kernel.cubin"))


@pytest.mark.ranks(2, 3, modes=PROCESSES, interpret="both")
def test_a_rank_may_be_late_to_create_the_group_or_to_make_its_first_call(group):
    if group.rank == 0:
        time.sleep(1.0)
    with create_small_group(group) as small_group:
        if group.rank == 1:
            time.sleep(1.0)
        check_all_reduce(small_group)


@pytest.mark.ranks(3, modes=PROCESSES, interpret=True, env={"ITS_OWN_PROCESSES": "1"})
def test_a_group_created_after_a_subgroup_falls_back_instead_of_hanging(group):
    pair = dist.new_group([0, 1])
    if group.rank < 2:
        with dg.Group(pair) as subgroup:
            assert subgroup.no_peers is None
            check_all_reduce(subgroup)
    if group.device.type == "cpu":  # mapping files needs no rendezvous, so the counts are made to differ here
        with dg.Group(group.process_group) as world:
            assert world.no_peers is None
            check_all_reduce(world)
        if group.rank < 2:
            workspaces.rendezvous_count += 1
    world, messages = create_modified_group(group, lambda workspace: None)
    assert "make the wider groups first" in world.no_peers
    assert_only_rank_0_warned(group, messages)
    check_all_reduce(world)


@pytest.mark.ranks(4, modes=PROCESSES, interpret=True)
def test_each_dimension_of_a_mesh_can_be_a_group(group):
    mesh = init_device_mesh(group.device.type, (2, 2), mesh_dim_names=("outer", "inner"))
    with dg.Group(mesh["outer"]) as outer, dg.Group(mesh["inner"]) as inner:
        assert outer.no_peers is inner.no_peers is None
        rank = torch.tensor([group.rank], device=group.device)
        assert dg.all_gather(rank, outer).tolist() == [group.rank % 2, group.rank % 2 + 2]
        assert dg.all_gather(dg.all_gather(rank, inner), outer).tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="1-D mesh"):
        dg.Group(mesh)


@with_peer_memory
def test_a_group_that_spans_nodes_uses_torch_distributed_and_logs_why(group):
    with (
        mock.patch.dict(os.environ, DISTGEMM_NODE=f"node{group.rank % 2}"),
        mock.patch.object(peer_setup.logger, "debug") as log_debug,
    ):
        spanning_group = dg.Group(group.process_group)
    assert "the group spans nodes" in log_debug.call_args.args
    assert spanning_group.no_peers_code is NoPeerMemory.MULTI_NODE
    assert spanning_group.explain("all_reduce", 1024)[:2] == ("nccl", "the group spans nodes")
    x = random_ternary(2 * group.size, 16, seed=0, device=group.device)
    weight = random_ternary(8, 16, seed=1, device=group.device)
    check_all_reduce(spanning_group)
    assert_equal(dg.all_gather_linear(x.chunk(group.size)[group.rank], weight, spanning_group), x @ weight.T)
    assert_equal(dg.linear_all_reduce(x, weight, spanning_group), group.size * x @ weight.T)


@with_peer_memory
def test_all_ranks_fall_back_if_one_ranks_writes_are_lost(group):
    unrelated_memory = torch.zeros(2**24, dtype=torch.uint8, device=group.device)

    def redirect_writes_to_rank_0(workspace):
        if group.rank == 1:
            workspace.peer_bases = (unrelated_memory.data_ptr(), *workspace.peer_bases[1:])

    fallback_group, messages = create_modified_group(group, redirect_writes_to_rank_0)
    assert fallback_group.no_peers_code is NoPeerMemory.FAILED_CHECK
    assert "writes from ranks [1] did not arrive" in fallback_group.explain("all_reduce", 8).reason
    assert_only_rank_0_warned(group, messages)
    check_all_reduce(fallback_group)


@pytest.mark.ranks(2, 3, modes=("cpu",), interpret=True)
@pytest.mark.parametrize("switch_works", [True, False])
def test_nvls_is_used_only_if_it_passes_the_self_test(group, switch_works):
    """The interpreter emulates the multimem instructions. In a broken switch, they do nothing."""

    def add_multicast_address(workspace):
        workspace.multicast_base = workspace.peer_bases[0]

    multimem_all_reduce = ptx.multimem_all_reduce if switch_works else lambda *args: None
    with mock.patch.object(ptx, "multimem_all_reduce", multimem_all_reduce):
        nvls_group, _ = create_modified_group(group, add_multicast_address)
    nvls_group.path = "switch"
    assert nvls_group.no_peers is None
    assert (nvls_group.explain("all_reduce", 2**16).method == "switch") == switch_works
    for element_count in (8, 40_008, 7):
        check_all_reduce(nvls_group, element_count)


@pytest.mark.parametrize(
    ("settings", "collective", "nbytes", "expected_algorithms"),
    [
        ({"supports_nvls": False}, "all_reduce", 2**12, {"packets"}),
        ({"supports_nvls": False}, "all_reduce", 2**20, {"two_shot"}),
        ({}, "all_reduce", 2**30, {"switch", "nccl"}),
        ({"batch_invariant": True}, "all_reduce", 2**30, {"two_shot"}),
        ({"path": "packets"}, "all_gather", 2**30, {"bulk"}),
        ({"path": "nccl"}, "all_gather", 8, {"nccl"}),
    ],
)
def test_the_algorithm_depends_on_the_size_and_the_groups_settings(settings, collective, nbytes, expected_algorithms):
    assert select_algorithm(H100_NODE._replace(**settings), collective, nbytes).method in expected_algorithms


def test_the_selected_algorithm_is_logged_once_with_its_reason(caplog):
    select_algorithm.cache_clear()
    with caplog.at_level(logging.DEBUG, "distgemm.comm.algorithm"):
        for _ in range(2):
            choice = select_algorithm(H100_NODE, "all_gather", 1024)
    assert caplog.messages == [f"all_gather of 1024 bytes with world_size=8 uses {choice.method}: {choice.reason}"]
