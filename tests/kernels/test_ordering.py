"""One GPU hides most violations of the memory model, so these tests check the ordering rules in each kernel's PTX."""

import re
from itertools import product

import pytest

from . import comm_kernel_registry
from .launches import ARCHITECTURES, WORLD_SIZE, build_launches
from .ptx_cfg import ENTRY, is_always_between, is_reachable

ALL_ARCH_OPERATIONS = ["bulk", "ll gather", "gather", "fp8 gather", "transposed gather", "scatter", "ll scatter", "moe"]
HOPPER_OPERATIONS = ["nvls all-reduce", "low-latency moe", "gathered moe", "moe backward", "bulk overlap", "peer probe"]
CASES = [*product(ALL_ARCH_OPERATIONS, ARCHITECTURES), *product(HOPPER_OPERATIONS, [90]), ("nvls all-reduce", 100)]

ACQUIRE = r"ld\.acquire\.sys"
RELEASE = r"st\.release\.sys"
LOCAL_RELEASE = r"st\.release\.gpu"
BARRIER = r"bar(rier)?\.sync"
WARP_BARRIER = r"bar(rier|\.warp)?\.sync"
STORE = r"st\.global"
LOAD = r"ld\.global"
POLL = r"ld\.volatile\.global\.b64"
LL_STORE = r"st\.relaxed\.sys\.global\.b64 \[%rd\d+\]"
TILE_LOAD = r"cp\.async\.(cg|bulk\.tensor\.3d)\.shared"
TMA_STORE = r"cp\.async\.bulk\.tensor\S*global\.shared"
PROXY_FENCE = r"fence\.proxy\.async\.global"
ALIAS_FENCE = r"fence\.proxy\.alias"
GRIDDEP_WAIT = r"griddepcontrol\.wait"
GRIDDEP_TRIGGER = r"griddepcontrol\.launch_dependents"
DATA = "|".join([STORE, LOAD, TILE_LOAD, TMA_STORE, r"st\.release", "multimem"])


class Kernel:
    """A compiled launch, whose PTX may be mutated."""

    def __init__(self, launch, arch, mutate=str):
        self.launch = launch
        self.arch = arch
        self.names = comm_kernel_registry.get_used_names(launch)
        self.code = launch.compile(arch).asm
        self.is_gluon = launch.kernel.is_gluon()
        self.ptx = mutate(self.code["ptx"])

    def has_instruction(self, instruction):
        return is_reachable(self.ptx, ENTRY, instruction)

    def is_always_between(self, start, middle, goal):
        return is_always_between(self.ptx, start, middle, goal)

    def get_argument(self, name):
        return comm_kernel_registry.get_argument(self.launch, name)


# Each rule yields pairs of a claim and whether it holds.


def check_common_rules(kernel):
    ptx = kernel.ptx
    yield "waits acquire at system scope", ptx.count("ld.acquire.sys") == ptx.count("poll:")
    yield "waits are bounded", ptx.count("poll:") == ptx.count("waited, %globaltimer") <= ptx.count("trap;")
    yield "no atomic crosses the link", not re.search(r"\b(atom|red)\.(?!\S*shared)\S*sys", ptx)
    barrier = WARP_BARRIER if kernel.is_gluon else BARRIER
    yield "all threads wait for those that poll", not is_reachable(ptx, ACQUIRE, DATA, avoiding=barrier)
    if kernel.arch >= 90:
        yield "it ends after the previous kernel", kernel.has_instruction(GRIDDEP_WAIT)
        if not comm_kernel_registry.overlaps_previous(kernel.launch):
            wait = rf"{GRIDDEP_WAIT}|barrier\.sync"  # specialized warps start when the default warps release them
            yield (
                "it waits for the previous kernel first",
                not is_reachable(ptx, ENTRY, f"{DATA}|{POLL}|{GRIDDEP_TRIGGER}", wait),
            )


def check_handshake(kernel):
    if kernel.get_argument("recv_slices") or "barrier_kernel" in kernel.names:
        yield "all warps read a counter before one writes it", kernel.is_always_between(POLL, BARRIER, STORE)
        yield "a handshake message is released", kernel.has_instruction(RELEASE)


def check_handshake_before_flag(kernel):
    yield "the peer's handshake message comes before a flag", kernel.is_always_between(ENTRY, ACQUIRE, RELEASE)


def check_send(kernel):
    yield "a barrier lies between stores and their release", kernel.is_always_between(STORE, BARRIER, RELEASE)


def check_probe(kernel):
    yield "a probe is released", kernel.has_instruction(RELEASE)


def check_wait(kernel):
    yield "it waits", kernel.has_instruction(ACQUIRE)


def check_receive(kernel):
    yield "loads follow a wait", kernel.is_always_between(ACQUIRE, BARRIER, r"ld\.global\.cg")


def check_copy_receiver(kernel):
    yield from check_receive(kernel) if kernel.get_argument("receiver").out else check_wait(kernel)


def check_dispatch_receiver(kernel):
    yield "rows are signaled when all have arrived", kernel.is_always_between(ACQUIRE, BARRIER, LOCAL_RELEASE)
    if kernel.get_argument("receiver").permuted_rows is not None:
        yield "rows are signaled when all are copied", kernel.is_always_between(STORE, BARRIER, LOCAL_RELEASE)


def check_one_thread_per_flag(kernel):
    """Triton runs inline assembly in every thread, and gives a small tensor's elements to several."""
    ir = kernel.code["ttgir"]
    for line in re.findall(r".*st\.release\.sys.*", ir):
        if tensor := re.search(r"-> tensor<(\w+)xi32, (.*?)> loc", line):
            is_one_per_thread = f"{tensor[2]} = #ttg.blocked<{{sizePerThread = [1]," in ir
            yield "each flag has one thread", is_one_per_thread and tensor[1] == str(32 * kernel.launch.num_warps)
        else:
            yield "a CTA's flag has one thread", "%tid.x" in line


def check_nvls_reduction(kernel):
    load, store = r"multimem\.ld_reduce\.relaxed\.sys\S*acc::f32", r"multimem\.st\.relaxed\.sys"
    yield "aliases are fenced after the wait", kernel.is_always_between(ACQUIRE, ALIAS_FENCE, load)
    yield "aliases are fenced before the flag", kernel.is_always_between(store, ALIAS_FENCE, RELEASE)
    yield "a barrier lies between sums and their release", kernel.is_always_between(store, BARRIER, RELEASE)


def check_ll_send(kernel):
    yield "LL stores are whole words at system scope", kernel.has_instruction(LL_STORE)


def check_ll_collective(kernel):
    yield from check_ll_send(kernel)
    yield "each rank's LL line is polled", len(re.findall(POLL, kernel.ptx)) >= WORLD_SIZE
    yield "warps agree before any takes the slow path", kernel.is_always_between(LL_STORE, BARRIER, ACQUIRE)


def check_tile_wait(kernel):
    ptx = kernel.ptx
    # A pipelined loop skips its first wait only if it has no tile, and then its loads are predicated off.
    is_first = 0 <= ptx.find("ld.acquire.sys") < re.search(TILE_LOAD, ptx).start()
    yield "no row is loaded before its wait", is_first or kernel.is_always_between(ENTRY, ACQUIRE, TILE_LOAD)
    if kernel.arch >= 90:
        yield "a proxy fence lies between a wait and TMA", kernel.is_always_between(ACQUIRE, PROXY_FENCE, TILE_LOAD)


def check_grouped_tile_wait(kernel):
    if not getattr(kernel.get_argument("operand"), "dense", kernel.get_argument("operand")).x.row_map:
        yield from check_tile_wait(kernel)
        return
    yield "no row is loaded before its wait", kernel.is_always_between(ENTRY, ACQUIRE, r"cp\.async\.cg")
    if kernel.is_gluon:
        instructions = r"mbarrier\.try_wait", r"fence\.proxy\.async", r"wgmma\.mma_async"
        yield "a proxy fence lies between copied rows and their MMA", kernel.is_always_between(*instructions)


def check_tile_signal(kernel):
    flag = LOCAL_RELEASE
    if kernel.arch < 90:
        yield "a barrier lies between a tile and its flag", kernel.is_always_between(STORE, BARRIER, flag)
        return
    if kernel.is_gluon:  # another warp sets the flag, once it receives the tile's index through shared memory
        yield "the flag follows the shared-memory channel", kernel.is_always_between(ENTRY, r"mbarrier\.try_wait", flag)
        yield (
            "a warpgroup synchronizes before it reports",
            kernel.is_always_between(PROXY_FENCE, WARP_BARRIER, r"mbarrier\.arrive\."),
        )
        flag = r"st\.shared\S*\.b32"
    else:
        yield "a barrier lies between a tile and its flag", kernel.is_always_between(PROXY_FENCE, BARRIER, flag)
    yield (
        "a TMA store completes before its flag",
        kernel.is_always_between(TMA_STORE, r"cp\.async\.bulk\.wait_group 0", flag),
    )
    yield "a proxy fence lies between a TMA store and its flag", kernel.is_always_between(TMA_STORE, PROXY_FENCE, flag)


RULES = {
    "probe_peers_kernel": [check_probe],
    "handshake_kernel": [check_handshake],
    "barrier_kernel": [check_handshake, check_wait],
    "ll_collective_kernel": [check_ll_collective],
    "send_recv_kernel": [check_wait, check_one_thread_per_flag],
    "overlapped_recv_kernel": [check_wait],
    "PushSender": [check_handshake_before_flag, check_send],
    "GemmTileDependency": [check_receive],
    "CopyReceiver": [check_copy_receiver],
    "ReduceReceiver": [check_receive],
    "NvlsReducer": [check_nvls_reduction],
    "RoutingSender": [check_send],
    "TokenSource": [check_send],
    "TokenBufferLayout": [check_send],
    "RoutingReceiver": [check_wait],
    "DispatchSender": [check_send],
    "DispatchReceiver": [check_dispatch_receiver],
    "CombineSender": [check_send],
    "CombineReceiver": [check_receive],
    "AllGatherScheduler": [check_tile_wait],
    "MGroupedScheduler": [check_grouped_tile_wait],
    "SignalingEpilogue": [check_tile_signal],
    "LLSendEpilogue": [check_ll_send],
}


def find_violations(kernel):
    rules = dict.fromkeys(
        [check_common_rules, *(rule for name in sorted(kernel.names) for rule in RULES.get(name, ()))]
    )
    return (claim for rule in rules for claim, holds in rule(kernel) if not holds)


def get_communicating_launches(operation, arch):
    return [launch for launch in build_launches(operation, arch) if comm_kernel_registry.get_used_names(launch)]


@pytest.mark.parametrize(("operation", "arch"), CASES)
def test_kernels_follow_the_ordering_rules(operation, arch):
    for launch in get_communicating_launches(operation, arch):
        assert list(find_violations(Kernel(launch, arch))) == [], comm_kernel_registry.get_used_names(launch)


def test_every_communicating_kernel_and_struct_has_rules_and_is_compiled():
    checked = [launch for case in CASES for launch in get_communicating_launches(*case)]
    compiled_names = {name for launch in checked for name in comm_kernel_registry.get_used_names(launch)}
    assert comm_kernel_registry.find_defined_names() == RULES.keys()
    assert RULES.keys() <= compiled_names
    assert comm_kernel_registry.find_mainloop_modules() == {
        launch.kernel.fn.__module__ for launch in checked if launch.kernel.__name__.endswith("gemm_kernel")
    }


# Each is a substitution that a faulty edit could make in the PTX, and the kernels or structs that it is applied to.
MUTANTS = {
    "no release": (RELEASE, "st.relaxed.sys", RULES),
    "a release at GPU scope": (RELEASE, "st.release.gpu", RULES),
    "no release of a tile": (LOCAL_RELEASE, "st.relaxed.gpu", RULES),
    "a tile's release at CTA scope": (LOCAL_RELEASE, "st.release.cta", RULES),
    "no acquire": (ACQUIRE, "ld.relaxed.sys", RULES),
    "an acquire at GPU scope": (ACQUIRE, "ld.acquire.gpu", RULES),
    "an endless wait": (r"mov\.u64 waited, %globaltimer", "bra poll", RULES),
    "an atomic flag": (r"st(\.release\.sys)", r"red\1.max", RULES),
    "no barrier after a wait": (
        r"(0xffffffff;) bar\.sync 0;",
        r"\1",
        ["barrier_kernel", "PushSender", "NvlsReducer", "CombineSender"],
    ),
    "no barrier before a flag store": (r"(%tid\.x;) bar\.sync 0;", r"\1", ["PushSender", "RoutingSender"]),
    "no barrier of Triton's": (
        r"bar\.sync\s\s+\d+",
        "",
        ["barrier_kernel", "ll_collective_kernel", "NvlsReducer", "DispatchSender"],
    ),
    "no barrier at all": (
        WARP_BARRIER,
        "nop",
        RULES.keys() - {"probe_peers_kernel", "LLSendEpilogue", "handshake_kernel"},
    ),
    "no proxy fence": (PROXY_FENCE, "", RULES),
    "no fence before an MMA": (r"(?s)fence\.proxy\.async\.shared::cta(?=.*wgmma)", "", ["RowIndexMap"]),
    "a store is only read, not written": (r"(cp\.async\.bulk\.wait_group) 0", r"\1.read 0", ["SignalingEpilogue"]),
    "no alias fence after the wait": (rf"(?s){ALIAS_FENCE}(?=.*multimem\.ld_reduce)", "", RULES),
    "no alias fence before the flag": (rf"(?s){ALIAS_FENCE}(?!.*multimem\.ld_reduce)", "", RULES),
    "sums loaded at GPU scope": (r"(ld_reduce\.relaxed)\.sys", r"\1.gpu", RULES),
    "sums stored at GPU scope": (r"(multimem\.st\.relaxed)\.sys", r"\1.gpu", RULES),
    "LL stores at GPU scope": (
        r"(?<!multimem\.)(st\.relaxed)\.sys",
        r"\1.gpu",
        ["ll_collective_kernel", "LLSendEpilogue"],
    ),
    "LL lines polled through the cache": (POLL, "ld.global.b64", ["ll_collective_kernel"]),
    "no wait for the previous kernel": (GRIDDEP_WAIT, "", RULES),
}


@pytest.mark.parametrize(("old", "new", "names"), MUTANTS.values(), ids=MUTANTS)
def test_a_mutant_breaks_a_rule_in_each_kernel_that_it_changes(old, new, names):
    mutants = [
        Kernel(launch, arch, lambda ptx: re.sub(old, new, ptx))
        for operation, arch in CASES
        if arch in (90, 100)
        for launch in get_communicating_launches(operation, arch)
        if comm_kernel_registry.get_used_names(launch) & set(names)
    ]
    changed = [kernel for kernel in mutants if kernel.ptx != kernel.code["ptx"]]
    assert changed
    assert [(kernel.arch, kernel.names) for kernel in changed if not any(find_violations(kernel))] == []


def test_is_always_between_follows_branches():
    loop = "bra $L__BB2;\n$L__BB1:\nst.release.sys.global;\n$L__BB2:\nst.global;{}bar.sync;\nbra $L__BB1;"
    assert is_always_between(loop.format(""), STORE, BARRIER, RELEASE)
    assert not is_always_between(loop.format("@p bra $L__BB1;"), STORE, BARRIER, RELEASE)
    assert not is_always_between(loop.format("ret;"), STORE, BARRIER, RELEASE)
