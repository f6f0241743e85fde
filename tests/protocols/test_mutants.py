"""Each mutant removes one element from a protocol that passes, and Spin must find the violation."""

from dataclasses import replace

import pytest

from distgemm.kernels.comm.bulk import CopyReceiver, send_recv_kernel
from distgemm.kernels.comm.moe_all_to_all import barrier_kernel

from .operations import OPERATIONS, get_operations, make_all_to_all, make_moe_backward, override_on_rank
from .spin import Violation
from .steps import Granularity, Scenario


def make_scenario(world_size, *names, granularity=Granularity.PER_ROLE):
    return Scenario(world_size, get_operations(*names), granularity, routing=((0, 1, 2), (0, 1), ()))


def make_repeated_scenario(name, granularity=Granularity.PER_ROLE):
    """Return a scenario in which two ranks run the operation `name` three times."""
    return make_scenario(2, name, name, name, granularity=granularity)


def list_mechanism_mutants():
    """Return pytest parameters: a mechanism of the model, and a scenario that must fail without it."""
    mutants = []

    def add_mutant(mechanism, name, scenario):
        mutants.append(pytest.param(mechanism, scenario, id=f"{mechanism}-{name}"))

    for mechanism in ["HANDSHAKE_WAIT", "CHUNK_FLAG_WAIT", "RELEASE", "RELEASE_AT_SYSTEM_SCOPE"]:
        for name in ["bulk", "all_gather_gemm", "gemm_reduce_scatter", "nvls", "low_latency_moe", "moe"]:
            add_mutant(mechanism, name, make_repeated_scenario(name))
    for name in ["bulk", "nvls", "low_latency_moe"]:
        add_mutant("PEER_EPOCH", name, make_scenario(3, "send_recv", name))
    for mechanism in ["LL_FLAG_WAIT", "LL_DOUBLE_BUFFER"]:
        for name in ["ll", "ll_gemm"]:
            add_mutant(mechanism, name, make_repeated_scenario(name))
    for name in ["gemm_reduce_scatter", "moe"]:
        add_mutant("TILE_FLAG_WAIT", name, make_repeated_scenario(name))
    add_mutant("HANDSHAKE_DOUBLE_BUFFER", "ll", make_repeated_scenario("ll"))
    add_mutant("HANDSHAKE_DOUBLE_BUFFER", "bulk", make_repeated_scenario("bulk", Granularity.PER_WORD))
    add_mutant("HANDSHAKE_WAIT_ALL_WORDS", "bulk", make_repeated_scenario("bulk", Granularity.PER_WORD))
    add_mutant("HANDSHAKE_RELEASE", "nvls", make_repeated_scenario("nvls"))
    add_mutant("WIDE_EPOCHS", "bulk", make_scenario(3, "bulk", "send_recv", "bulk"))
    return mutants


@pytest.mark.parametrize(("mechanism", "scenario"), list_mechanism_mutants())
def test_disabled_mechanism_causes_a_violation(verifier, mechanism, scenario):
    programs = scenario.build_programs()
    assert verifier.verify_programs(programs).violation is None
    assert verifier.verify_programs(programs, disabled_mechanism=mechanism).violation is not None


@pytest.mark.parametrize(
    "operation",
    [
        pytest.param(override_on_rank(1, OPERATIONS["ll_gemm"], OPERATIONS["ll"]), id="ll"),
        pytest.param(override_on_rank(1, OPERATIONS["broadcast"], OPERATIONS["bulk"]), id="bulk"),
        pytest.param(make_all_to_all(extra_rows=1), id="size_check"),
    ],
)
def test_disabled_mismatch_check_lets_a_mismatched_rank_finish(verifier, operation):
    programs = Scenario(2, (operation,), Granularity.PER_ROLE).build_programs()
    assert verifier.verify_programs(programs, mismatched_ranks=(0, 1)).violation is None
    result = verifier.verify_programs(programs, disabled_mechanism="MISMATCH_CHECK", mismatched_ranks=(0, 1))
    assert result.violation is Violation.UNDETECTED_MISMATCH


def remove_later_barriers(launches):
    return [launch for index, launch in enumerate(launches) if index == 0 or launch.kernel is not barrier_kernel]


def remove_second_barrier(launches):
    """In the MoE backward pass, the second barrier separates the dispatch of the gradient from that of the tokens."""
    barrier_indices = [index for index, launch in enumerate(launches) if launch.kernel is barrier_kernel]
    return [launch for index, launch in enumerate(launches) if index != barrier_indices[1]]


def skip_waits_for_empty_slices(launches):
    def exclude_empty_slices(argument):
        if not isinstance(argument, CopyReceiver):
            return argument
        sizes = tuple(-1 if size == 0 else size for size in argument.recv_slices.sizes)
        return replace(argument, recv_slices=replace(argument.recv_slices, sizes=sizes))

    return [replace(launch, args=tuple(map(exclude_empty_slices, launch.args))) for launch in launches]


def launch_senders_last(launches):
    return sorted(launches, key=lambda launch: launch.kernel is send_recv_kernel)


def reverse_ctas(ctas):
    """Give the receivers the lowest CTA indices."""
    return ctas[::-1]


def duplicate_flag_stores(ctas):
    """Store each NVLS flag of rank 0 twice."""

    def duplicate_in_phase(phase):
        return phase + [step for step in phase if step.kind == "SET_CHUNK_FLAG" and step.peer == 0]

    return [cta._replace(phases=[duplicate_in_phase(phase) for phase in cta.phases]) for cta in ctas]


def make_early_start_mutation(kind):
    """Return a mutation after which the CTAs that have a step of `kind` do not wait for the previous kernel."""

    def mutate_cta(cta):
        if any(step.kind == kind for phase in cta.phases for step in phase):
            return cta._replace(waits_for_previous=False)
        return cta

    return lambda ctas: [mutate_cta(cta) for cta in ctas]


# Each entry is a scenario, the keyword arguments of its `build_programs`, and the expected violation.
PROGRAM_MUTANTS = {
    "no_barrier_before_combine": (
        make_repeated_scenario("moe"),
        {"mutate_launches": remove_later_barriers},
        Violation.INVALID_READ,
    ),
    "tokens_overwrite_gradient": (
        Scenario(2, (make_moe_backward(),), Granularity.PER_ROLE),
        {"mutate_launches": remove_second_barrier},
        Violation.INVALID_READ,
    ),
    "no_wait_for_empty_slices": (
        make_scenario(3, "broadcast", "all_gather_gemm"),
        {"mutate_launches": skip_waits_for_empty_slices},
        Violation.INVALID_READ,
    ),
    "gemm_before_senders": (
        make_repeated_scenario("all_gather_gemm", Granularity.SERIAL),
        {"mutate_launches": launch_senders_last},
        Violation.DEADLOCK,
    ),
    "receivers_before_senders": (
        make_repeated_scenario("bulk", Granularity.SERIAL),
        {"mutate_ctas": reverse_ctas},
        Violation.DEADLOCK,
    ),
    "flag_stored_twice": (
        make_scenario(3, "nvls", "bulk", granularity=Granularity.PER_PEER),
        {"mutate_ctas": duplicate_flag_stores},
        Violation.DEADLOCK,
    ),
    "handshake_overlaps_local_copy": (
        make_scenario(2, "nvls"),
        {"mutate_ctas": make_early_start_mutation("START_EPOCH")},
        Violation.INVALID_READ,
    ),
    "local_read_overlaps_gemm": (
        make_scenario(2, "gemm_reduce_scatter"),
        {"mutate_ctas": make_early_start_mutation("READ_LOCAL")},
        Violation.INVALID_READ,
    ),
    "ll_flag_update_overlaps_gemm": (
        make_scenario(2, "ll_gemm", granularity=Granularity.PER_WORD),
        {"mutate_ctas": make_early_start_mutation("RECEIVE_LL_LINE")},
        Violation.DEADLOCK,
    ),
    "sort_overlaps_routing_receive": (
        make_scenario(2, "moe"),
        {"mutate_ctas": make_early_start_mutation("READ_ROUTING")},
        Violation.INVALID_READ,
    ),
}


@pytest.mark.parametrize(("scenario", "mutation", "expected"), PROGRAM_MUTANTS.values(), ids=PROGRAM_MUTANTS)
def test_mutated_launches_or_ctas_cause_a_violation(verifier, scenario, mutation, expected):
    assert verifier.verify_programs(scenario.build_programs()).violation is None
    assert verifier.verify_programs(scenario.build_programs(**mutation)).violation is expected


def test_search_that_exceeds_max_depth_fails(verifier):
    with pytest.raises(AssertionError, match="search is incomplete"):
        verifier.verify_programs(make_repeated_scenario("bulk").build_programs(), max_depth=20)
