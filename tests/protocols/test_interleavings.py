"""In every interleaving, ranks with matching calls finish with correct data, and mismatched ranks never finish."""

from itertools import combinations, product

import pytest

from ..kernels.comm_kernel_registry import find_defined_names, get_used_names
from .operations import (
    OPERATIONS,
    REPRESENTATIVE_NAMES,
    get_operations,
    make_all_to_all,
    make_linear_all_reduce,
    make_moe,
    make_moe_backward,
    make_send_recv,
    override_on_rank,
)
from .steps import Granularity, Scenario
from .tracing import trace_operation

MIXED_ROUTING = ((0, 1, 2), (2,), ())  # rank 0's token goes to every rank, rank 1's to one peer, and rank 2 has none


@pytest.fixture
def verify_scenario(verifier, record_property):
    """Return a function that asserts that no interleaving of a scenario has a violation."""

    def verify_scenario(scenario, mismatched_ranks=()):
        result = verifier.verify_programs(scenario.build_programs(), mismatched_ranks=mismatched_ranks)
        record_property("states", result.state_count)
        assert result.violation is None

    return verify_scenario


def test_every_communication_kernel_and_struct_is_modeled():
    """`probe_peers_kernel` is exempt: it runs once, at startup, and the host waits for it."""
    modeled_names = set()
    for operation in OPERATIONS.values():
        for launches in trace_operation(operation, 0, 2, 90):
            for launch in launches:
                modeled_names |= get_used_names(launch)
    assert find_defined_names() - modeled_names == {"probe_peers_kernel"}


@pytest.mark.parametrize("world_size", [2, 3])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_is_correct_three_times_in_a_row(verify_scenario, name, world_size):
    """The third call reuses the double-buffer slots of the first."""
    if world_size == 3:
        granularity = Granularity.PER_ROLE
    elif name in REPRESENTATIVE_NAMES:
        granularity = Granularity.PER_WORD
    else:
        granularity = Granularity.PER_PEER
    verify_scenario(Scenario(world_size, get_operations(name) * 3, granularity, MIXED_ROUTING))


@pytest.mark.parametrize("name", ["bulk", "nvls", "gemm_reduce_scatter"])
def test_three_ranks_are_correct_with_one_cta_per_peer(verify_scenario, name):
    verify_scenario(Scenario(3, get_operations(name) * 2, Granularity.PER_PEER))


@pytest.mark.parametrize(("first", "second"), list(combinations(REPRESENTATIVE_NAMES, 2)))
def test_two_protocols_share_a_workspace_in_both_orders(verify_scenario, first, second):
    operations = get_operations(first, second, first)
    verify_scenario(Scenario(2, operations, Granularity.PER_PEER, MIXED_ROUTING))
    verify_scenario(Scenario(3, operations, Granularity.PER_ROLE, MIXED_ROUTING))


@pytest.mark.parametrize("world_size", [2, 3])
def test_one_resident_cta_makes_progress(verify_scenario, world_size):
    for name in OPERATIONS:
        verify_scenario(Scenario(world_size, get_operations(name) * 2, Granularity.SERIAL))


def test_ll_flags_and_sequence_numbers_wrap_while_a_line_or_peer_is_idle(verify_scenario):
    idle_line = ["ll_two_lines"] + ["ll"] * 4 + ["ll_two_lines"] * 4
    verify_scenario(Scenario(2, get_operations(*idle_line), Granularity.PER_PEER))
    idle_peer = ["bulk"] + ["send_recv"] * 4 + ["ll", "nvls", "bulk", "bulk"]
    verify_scenario(Scenario(3, get_operations(*idle_peer), Granularity.PER_ROLE))


def test_collectives_are_correct_after_ring_sends_make_the_epochs_differ(verify_scenario):
    ring_sends = [make_send_recv(src, dst) for src, dst in [(0, 1), (1, 2), (2, 0), (0, 1)]]
    operations = (*ring_sends, OPERATIONS["nvls"], *ring_sends, OPERATIONS["low_latency_moe"])
    verify_scenario(Scenario(3, operations, Granularity.PER_ROLE, MIXED_ROUTING))


@pytest.mark.parametrize(("name", "arch"), [("low_latency_moe", 90), ("moe", 90), ("moe", 80)])
def test_moe_is_correct_for_every_routing_of_two_ranks(verify_scenario, name, arch):
    for routing in product([(), (0,), (1,), (0, 1)], repeat=2):
        verify_scenario(Scenario(2, get_operations(name) * 2, Granularity.PER_PEER, routing, arch))


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("trains_gate_up", [True, False])
def test_moe_backward_is_correct(verify_scenario, trains_gate_up, arch):
    """The forward pass has an `intermediate_size` at which the receiver permutes the rows into a copy."""
    for routing in [((0, 1), (0, 1)), ((1,), ())]:
        forward = make_moe(max_tokens=512, intermediate_size=2048)
        operations = (forward, make_moe_backward(trains_gate_up=trains_gate_up), OPERATIONS["bulk"])
        verify_scenario(Scenario(2, operations, Granularity.PER_PEER, routing, arch))
    for expert_count in [2, 3]:
        operations = (make_moe_backward(expert_count, trains_gate_up), OPERATIONS["bulk"])
        routing = ((0, 1), (expert_count - 1,), (1,))
        verify_scenario(Scenario(3, operations, Granularity.PER_ROLE, routing, arch))


def test_moe_is_correct_when_every_token_goes_to_all_three_ranks(verify_scenario):
    verify_scenario(Scenario(3, get_operations("moe"), Granularity.PER_ROLE))


@pytest.mark.parametrize("max_tokens", [8, 320])
def test_moe_is_correct_when_a_rank_has_no_experts(verify_scenario, max_tokens):
    operations = (make_moe(max_tokens, max_experts=2),) * 2
    verify_scenario(Scenario(3, operations, Granularity.PER_ROLE, routing=((0, 1), (), (1,))))


@pytest.mark.parametrize("override_name", OPERATIONS)
def test_mismatched_ranks_never_finish(verify_scenario, override_name):
    """The calls differ in operation, in size, or only in path. Split-K is no mismatch, since a peer cannot see it."""
    for default_name in OPERATIONS:
        if default_name.removesuffix("_split_k") == override_name.removesuffix("_split_k"):
            continue
        mismatched_call = override_on_rank(1, OPERATIONS[override_name], OPERATIONS[default_name])
        scenario = Scenario(2, (OPERATIONS["bulk"], mismatched_call), Granularity.PER_ROLE)
        verify_scenario(scenario, mismatched_ranks=(0, 1))


@pytest.mark.parametrize("default_name", ["ll", "bulk", "nvls"])
def test_no_rank_finishes_when_one_of_three_is_mismatched(verify_scenario, default_name):
    for override_name in {"ll", "two_shot", "bulk", "nvls", "low_latency_moe"} - {default_name}:
        mismatched_call = override_on_rank(2, OPERATIONS[override_name], OPERATIONS[default_name])
        verify_scenario(Scenario(3, (mismatched_call,), Granularity.PER_ROLE), mismatched_ranks=(0, 1, 2))


def test_one_shot_and_two_shot_linear_all_reduce_are_a_mismatch(verify_scenario):
    mismatched_call = override_on_rank(1, make_linear_all_reduce("packets"), make_linear_all_reduce("two_shot"))
    verify_scenario(Scenario(2, (mismatched_call,), Granularity.PER_ROLE), mismatched_ranks=(0, 1))


def test_size_mismatch_of_one_pair_stops_that_pair(verify_scenario):
    """If the third rank finishes, its result is correct."""
    verify_scenario(Scenario(3, (make_all_to_all(extra_rows=1),), Granularity.PER_PEER), mismatched_ranks=(0, 1))
