"""This module translates a rank's real kernel launches into the steps of the Promela model.

The launches determine the order of the kernels, which of them may overlap, and the peers, rounds, signatures, size
checks and destination offsets. An unknown communication kernel, sender or receiver raises KeyError, so that a new one
must be modeled.
"""

from enum import IntEnum
from typing import NamedTuple

from distgemm.kernels.comm.bulk import (
    CopyReceiver,
    NvlsReducer,
    PushSender,
    ReduceReceiver,
    handshake_kernel,
    overlapped_recv_kernel,
    send_recv_kernel,
)
from distgemm.kernels.comm.low_latency import LL_LINE_WORDS, ll_collective_kernel
from distgemm.kernels.comm.moe_all_to_all import (
    CombineReceiver,
    CombineSender,
    DispatchReceiver,
    DispatchSender,
    RoutingReceiver,
    RoutingSender,
    barrier_kernel,
)
from distgemm.kernels.comm.signal_pad import CHUNK_BYTES
from distgemm.kernels.gemm.epilogues import LLSendEpilogue, SignalingEpilogue
from distgemm.kernels.gemm.tile_schedulers import AllGatherScheduler, MGroupedScheduler

from ..kernels.comm_kernel_registry import get_argument, get_used_names, overlaps_previous
from .spin import FIRST_TILE_INDEX, HANDSHAKE_WORD_COUNT, NONE, WINDOW_SIZE, Step
from .tracing import trace_operation

ALL_WORDS_MASK = (1 << HANDSHAKE_WORD_COUNT) - 1


class Cta(NamedTuple):
    """Models one CTA. Its phases run in order, and the steps within a phase run in any order."""

    phases: list[list[Step]]
    waits_for_previous: bool = True  # whether it starts only after the previous kernel has ended


class Granularity(IntEnum):
    """Selects how finely a rank's work is divided. A finer granularity has more interleavings."""

    SERIAL = 0  # only one CTA is resident at a time, so kernels do not overlap
    PER_ROLE = 1  # one sender, one receiver and one GEMM CTA, each of which takes its peers in order
    PER_PEER = 2  # each role has one CTA per peer
    PER_WORD = 3  # handshake words and LL lines arrive one by one, and senders with no chunk also wait for handshakes


class IdAllocator:
    """Maps keys to IDs that fit in the model's bytes. IDs are even, so that RESULT_ID(id) = id + 1 is unique."""

    def __init__(self):
        self._ids = {}

    def get_id(self, *key):
        key_id = self._ids.setdefault(key, 2 * (len(self._ids) + 1))
        assert key_id < 255, f"the ID {key_id} of key={key} does not fit in a byte: use fewer operations"
        return key_id


class Scenario(NamedTuple):
    """Describes a sequence of operations that all ranks run."""

    world_size: int
    operations: tuple  # functions of a group
    granularity: Granularity
    routing: tuple = ((0, 1, 2),) * 3  # for each rank, the destination ranks of its MoE token
    arch: int = 90

    def build_programs(self, mutate_launches=list, mutate_ctas=list):
        """Return each rank's list of steps. A mutant transforms each builder's launches, or each kernel's CTAs."""
        ids = IdAllocator()
        programs = []
        for rank in range(self.world_size):
            kernels = []
            for operation_index, operation in enumerate(self.operations):
                launch_lists = trace_operation(operation, rank, self.world_size, self.arch)
                for builder_index, launches in enumerate(launch_lists):
                    translator = LaunchTranslator(self, rank, ids, builder_key=(operation_index, builder_index))
                    for launch in mutate_launches(launches):
                        kernels.append((launch, mutate_ctas(translator.translate_launch(launch))))
            programs.append(link_steps(kernels, is_serial=self.granularity == Granularity.SERIAL))
        return programs


def link_steps(kernels, is_serial):
    """Flatten a list of (launch, CTAs) into steps, and set each step's `dependency_mask`.

    A kernel ends after the previous one. With programmatic dependent launch (PDL), it may start as soon as the
    previous one triggers its dependents.
    """
    steps = []
    completed_at_trigger = 0  # the number of steps that have completed when the latest kernel triggers its dependents
    for launch, ctas in kernels:
        earlier_step_count = len(steps)
        completed_at_start = completed_at_trigger if launch.launch_pdl else earlier_step_count
        for cta in ctas:
            dependencies = set(range(earlier_step_count if cta.waits_for_previous else completed_at_start))
            for phase in cta.phases:
                phase_start = len(steps)
                for step in phase:
                    step_index = len(steps)
                    mask = encode_dependencies(step_index, range(step_index) if is_serial else dependencies)
                    steps.append(step._replace(dependency_mask=mask))
                dependencies.update(range(phase_start, len(steps)))
        if overlaps_previous(launch) or triggers_before_waiting(launch):
            completed_at_trigger = completed_at_start
        else:
            completed_at_trigger = earlier_step_count
    return steps


def encode_dependencies(step_index, dependency_indices):
    """Return the `dependency_mask` of a step. The model makes it depend on every step that is outside its window."""
    distances = {step_index - index for index in dependency_indices}
    assert distances >= set(range(WINDOW_SIZE, step_index + 1)), (
        f"step {step_index} may run concurrently with a step that is at least WINDOW_SIZE={WINDOW_SIZE} steps earlier"
    )
    return sum(1 << (WINDOW_SIZE - distance) for distance in distances if distance < WINDOW_SIZE)


def triggers_before_waiting(launch):
    """Return whether the kernel triggers its dependents before it waits for the previous kernel."""
    mainloop_config = get_argument(launch, "mainloop_config")
    if mainloop_config:
        return mainloop_config.trigger_dependents_early
    return "pdl_trigger_then_wait" in launch.kernel.src


def get_chunk_index(byte_offset, sender):
    """Return the flag index of `sender`'s slice at `byte_offset`, as if no slice were longer than one chunk."""
    return min(byte_offset // CHUNK_BYTES.value, sender) + sender


class LaunchTranslator:
    """Translates the launches of one builder on one rank into CTAs. It must be given the launches in order."""

    def __init__(self, scenario, rank, ids, builder_key):
        self.world_size = scenario.world_size
        self.routing = scenario.routing
        self.granularity = scenario.granularity
        self.rank = rank
        self.all_ranks = range(self.world_size)
        self.peers = [peer for peer in self.all_ranks if peer != rank]
        self.ids = ids
        self.builder_key = builder_key

        # The state that earlier launches leave for later ones.
        self.data_id = ids.get_id(builder_key, 0)
        self.signature = 0
        self.round_count = 0
        self.has_copied_input = False  # the current round began with a local copy, and has had no handshake yet
        self.has_read_routing = False
        self.has_dispatched = False
        self.has_run_first_gemm = False
        self.gathered_reads = []  # the steps of each GEMM that follows an all-gather

    def translate_launch(self, launch):
        """Return the CTAs that model `launch`, or none if it does not access the workspace."""
        kernel_name = launch.kernel.__name__
        if kernel_name.endswith("gemm_kernel"):
            ctas = self.translate_gemm(scheduler=launch.args[1], epilogue=launch.args[2])
            return [cta._replace(waits_for_previous=not overlaps_previous(launch)) for cta in ctas]
        if get_used_names(launch):
            translators = {
                handshake_kernel: self.translate_handshake,
                barrier_kernel: self.translate_barrier,
                ll_collective_kernel: self.translate_ll_collective,
                send_recv_kernel: self.translate_send_recv,
                overlapped_recv_kernel: self.translate_overlapped_recv,
            }
            comm, *args = launch.args
            self.signature = self.ids.get_id("signature", comm.signature)
            return translators[launch.kernel](launch.grid, *args)
        is_first_sort = kernel_name == "scatter_indices_kernel" and not self.has_read_routing
        if is_first_sort or kernel_name == "glu_backward_kernel":
            self.has_read_routing = True
            return self.make_role_ctas([self.make_step("READ_ROUTING")])
        if kernel_name == "permute_tokens_kernel":
            return self.make_role_ctas(self.make_step("READ_TOKEN", buffer_index=slot) for slot in self.get_sources())
        return []

    # Steps and CTAs

    def make_step(self, kind, **fields):
        return Step(kind=kind, data_id=self.data_id, signature=self.signature, **fields)

    def make_role_ctas(self, steps):
        """Return one CTA for each step, or at a coarse granularity one CTA that runs the steps in order."""
        phases = [[step] for step in steps]
        if self.granularity >= Granularity.PER_PEER:
            return [Cta(phases=[phase]) for phase in phases]
        return [Cta(phases=phases)]

    def get_size_check_id(self, size_check):
        return self.ids.get_id("size_check", size_check) if size_check else 0

    def get_ring_peers(self, stride):
        return [(self.rank + peer_offset * stride) % self.world_size for peer_offset in range(1, self.world_size)]

    def split_handshake(self, step):
        """Return the step that starts a handshake message, and the steps that then write its words one by one."""
        if self.granularity == Granularity.PER_WORD and step.peer != self.rank:
            word_masks = [1 << word for word in range(HANDSHAKE_WORD_COUNT)]
            return step, [step._replace(kind="WRITE_HANDSHAKE", write_mask=mask) for mask in word_masks]
        return step._replace(write_mask=ALL_WORDS_MASK), []

    def make_handshake_cta(self, send_steps, wait_kind):
        """Return a CTA that sends handshake messages and waits for the peers'. It may poll before its words arrive."""
        send_phase = []
        wait_phase = []
        for step in send_steps:
            start, word_writes = self.split_handshake(step)
            send_phase.append(start)
            wait_phase += [*word_writes, step._replace(kind=wait_kind)]
        return Cta(phases=[send_phase, wait_phase])

    def make_ll_sends(self, line):
        """Return the steps that send one LL line to every rank."""
        rank_masks = [1 << rank for rank in self.all_ranks]
        if self.granularity != Granularity.PER_WORD:
            rank_masks = [sum(rank_masks)]
        return [self.make_step("SEND_LL_LINE", buffer_index=line, write_mask=mask) for mask in rank_masks]

    def make_receiver_ctas(self, chunk_by_peer, expects_result=False):
        """Return the CTAs that read a chunk from each peer. With `expects_result`, each holds a sum, not an input."""
        steps = [
            self.make_step("RECEIVE_CHUNK", peer=peer, buffer_index=index) for peer, index in chunk_by_peer.items()
        ]
        if expects_result:
            steps = [step._replace(data_id=step.data_id + 1) for step in steps]  # RESULT_ID in the model
        return self.make_role_ctas(steps)

    # Kernels. A communication kernel's method takes its CTA count, and its arguments after `comm`.

    def translate_handshake(self, cta_count, recv_slices, size_checks, local_copy):
        if not self.has_copied_input:
            self.data_id = self.ids.get_id(self.builder_key, self.round_count)
            self.round_count += 1
        self.has_copied_input = recv_slices is None

        if recv_slices is None:
            # The copy covers the whole NVLS input: every index that `get_chunk_index` can return.
            chunk_count = 2 * self.world_size - 1
            return [Cta(phases=[[self.make_step("STORE_LOCAL", buffer_index=index)] for index in range(chunk_count)])]

        ctas = []
        for peer in self.all_ranks:
            step = self.make_step("START_EPOCH", peer=peer)
            if peer != self.rank and recv_slices.sizes[peer] >= 0:
                chunk_index = get_chunk_index(recv_slices.starts[peer], peer)
                step = step._replace(buffer_index=chunk_index, size_check=self.get_size_check_id(size_checks[peer]))
                start, word_writes = self.split_handshake(step)
                ctas.append(Cta(phases=[[start], word_writes]))
            else:
                ctas += self.make_role_ctas([step])
        if local_copy:
            chunk_index = get_chunk_index(local_copy.dst_range[0], self.rank)
            ctas += self.make_role_ctas([self.make_step("STORE_LOCAL", buffer_index=chunk_index)])
        return ctas

    def translate_barrier(self, cta_count):
        steps = [self.make_step("START_EPOCH", peer=peer, buffer_index=0) for peer in self.all_ranks]
        return [self.make_handshake_cta([step], "WAIT_HANDSHAKE") for step in steps]

    def translate_ll_collective(self, cta_count, source, out, line_count, op):
        signature_sends = [self.make_step("SEND_SIGNATURE", peer=peer) for peer in self.peers]
        handshake_cta = self.make_handshake_cta(signature_sends, "POLL_SIGNATURE")
        ctas = [handshake_cta._replace(waits_for_previous=source is not None)]
        for line in range(line_count):
            sends = self.make_ll_sends(line) if source else []
            ctas.append(Cta(phases=[sends, [self.make_step("RECEIVE_LL_LINE", buffer_index=line)]]))
        return ctas

    def translate_send_recv(self, cta_count, sender, receiver, sender_cta_count, overlap_previous):
        ctas = []
        if sender_cta_count:
            ctas += [cta._replace(waits_for_previous=not overlap_previous) for cta in self.translate_sender(sender)]
        if cta_count > sender_cta_count:
            ctas += self.translate_receiver(receiver, sender)
        return ctas

    def translate_overlapped_recv(self, cta_count, receiver):
        return [cta._replace(waits_for_previous=False) for cta in self.translate_receiver(receiver, sender=None)]

    def translate_gemm(self, scheduler, epilogue):
        if isinstance(scheduler, AllGatherScheduler):
            chunk_indices = [get_chunk_index(scheduler.rank_offsets[rank], rank) for rank in self.all_ranks]
            self.gathered_reads = [self.make_step("READ_LOCAL", source_index=chunk_indices[self.rank])]
            for peer in self.get_ring_peers(stride=1):
                self.gathered_reads.append(self.make_step("RECEIVE_CHUNK", peer=peer, buffer_index=chunk_indices[peer]))
        if self.gathered_reads:
            return self.make_role_ctas(self.gathered_reads)

        if isinstance(epilogue, LLSendEpilogue):
            word_count = epilogue.words_per_rank or epilogue.rows * epilogue.columns // 2
            line_count = word_count // LL_LINE_WORDS.value
            return self.make_role_ctas(step for line in range(line_count) for step in self.make_ll_sends(line))

        if isinstance(scheduler, MGroupedScheduler) and not self.has_run_first_gemm:
            self.has_run_first_gemm = True
            step = self.make_step("READ_TOKEN", overlaps_gemm=scheduler.comm is not None)
            return self.make_role_ctas(step._replace(buffer_index=slot) for slot in self.get_sources())

        signals_tiles = isinstance(epilogue, SignalingEpilogue)
        if isinstance(scheduler, MGroupedScheduler):
            tiles = list(self.get_sources())
        elif signals_tiles:
            tiles = [*self.get_ring_peers(stride=1), self.rank]
        else:
            return []
        kind = "STORE_TILE" if signals_tiles else "STORE_LOCAL"
        return self.make_role_ctas(self.make_step(kind, buffer_index=FIRST_TILE_INDEX + tile) for tile in tiles)

    def translate_sender(self, sender):
        translators = {
            PushSender: self.translate_push_sender,
            NvlsReducer: self.translate_nvls_reducer,
            RoutingSender: self.translate_routing_sender,
            DispatchSender: self.translate_dispatch_sender,
            CombineSender: self.translate_combine_sender,
        }
        return translators[type(sender)](sender)

    def translate_receiver(self, receiver, sender):
        """Return the CTAs of `receiver`. `sender` is the sender in the same kernel, if there is one."""
        translators = {
            CopyReceiver: self.translate_copy_receiver,
            ReduceReceiver: self.translate_reduce_receiver,
            RoutingReceiver: self.translate_routing_receiver,
            DispatchReceiver: self.translate_dispatch_receiver,
            CombineReceiver: self.translate_combine_receiver,
        }
        return translators[type(receiver)](receiver, sender)

    # The senders and receivers of the bulk and NVLS protocols

    def translate_push_sender(self, sender):
        overlaps_gemm = sender.gemm_dependency is not None
        steps = []
        for peer in self.get_ring_peers(sender.stride):
            if sender.source.sizes[peer] < 0:
                continue
            step = self.make_step(
                "PUSH_CHUNK",
                peer=peer,
                source_index=FIRST_TILE_INDEX + peer if overlaps_gemm else NONE,
                overlaps_gemm=overlaps_gemm,
                size_check=self.get_size_check_id(sender.size_checks[peer]),
            )
            steps.append(step)
            if self.granularity == Granularity.PER_WORD:
                steps.append(step._replace(kind="WAIT_HANDSHAKE"))  # a CTA that has no chunk
        return self.make_role_ctas(steps)

    def translate_nvls_reducer(self, sender):
        chunk_index = get_chunk_index(sender.shard_range[0], self.rank)
        handshake_waits = [self.make_step("WAIT_HANDSHAKE", peer=peer) for peer in self.peers]
        phases = [[step] for step in handshake_waits]
        phases.append([self.make_step("NVLS_REDUCE", buffer_index=chunk_index)])
        phases.append(
            [self.make_step("SET_CHUNK_FLAG", peer=rank, buffer_index=chunk_index) for rank in self.all_ranks]
        )
        ctas = [Cta(phases=phases)]
        if self.granularity == Granularity.PER_WORD:
            ctas += self.make_role_ctas(handshake_waits)  # CTAs that have no chunk
        return ctas

    def translate_copy_receiver(self, receiver, sender):
        source_ranks = self.get_ring_peers(self.world_size - receiver.stride)
        if receiver.local_source is None:
            source_ranks.insert(0, self.rank)
        slices = receiver.recv_slices
        chunk_by_peer = {
            peer: get_chunk_index(slices.starts[peer], peer) for peer in source_ranks if slices.sizes[peer] >= 0
        }
        return self.make_receiver_ctas(chunk_by_peer, expects_result=isinstance(sender, NvlsReducer))

    def translate_reduce_receiver(self, receiver, sender):
        slot_bytes = receiver.sizes[1]
        ctas = self.make_receiver_ctas({peer: get_chunk_index(peer * slot_bytes, peer) for peer in self.peers})
        if sender and sender.gemm_dependency:
            ctas += self.make_role_ctas([self.make_step("READ_LOCAL", source_index=FIRST_TILE_INDEX + self.rank)])
        return ctas

    # The senders and receivers of the MoE all-to-all

    def get_slot_peers(self):
        """Map each slot to the rank on which this rank's token has that slot."""
        return {slot: (self.rank + slot) % self.world_size for slot in range(self.world_size)}

    def get_destinations(self):
        """Map each slot to which this rank's token is routed to the destination rank."""
        return {slot: peer for slot, peer in self.get_slot_peers().items() if peer in self.routing[self.rank]}

    def get_sources(self):
        """Map each local slot that receives a token to the token's source rank."""
        source_by_slot = {slot: (self.rank - slot) % self.world_size for slot in range(self.world_size)}
        return {slot: peer for slot, peer in source_by_slot.items() if self.rank in self.routing[peer]}

    def make_token_ctas(self, kind, peer_by_slot, **fields):
        steps = [self.make_step(kind, peer=peer, buffer_index=slot, **fields) for slot, peer in peer_by_slot.items()]
        return self.make_role_ctas(steps)

    def translate_routing_sender(self, sender):
        slots_with_token = self.get_destinations() if sender.rows else {}
        steps = []
        for slot, peer in self.get_slot_peers().items():
            kind = "SEND_ROUTING_AND_TOKEN" if slot in slots_with_token else "SEND_ROUTING"
            steps.append(self.make_step(kind, peer=peer, buffer_index=slot))
        return self.make_role_ctas(steps)

    def translate_routing_receiver(self, receiver, sender):
        return self.make_role_ctas(self.make_step("WAIT_ROUTING", buffer_index=slot) for slot in range(self.world_size))

    def translate_dispatch_sender(self, sender):
        if self.has_dispatched:  # a second dispatch sends other rows with the same routing
            self.data_id = self.ids.get_id(self.builder_key, 1)
        self.has_dispatched = True
        return self.make_token_ctas("DISPATCH_TOKEN", self.get_destinations())

    def translate_dispatch_receiver(self, receiver, sender):
        source_index = NONE if receiver.permuted_rows is None else 0
        return self.make_token_ctas("RECEIVE_TOKEN", self.get_sources(), source_index=source_index)

    def translate_combine_sender(self, sender):
        return self.make_token_ctas(
            "SEND_SUM",
            self.get_sources(),
            source_index=NONE if sender.unpermute.weights is None else 0,
            overlaps_gemm=sender.gemm_dependency is not None,
        )

    def translate_combine_receiver(self, receiver, sender):
        slot_by_peer = {peer: slot for slot, peer in self.get_destinations().items()}
        return self.make_receiver_ctas(slot_by_peer, expects_result=True)
