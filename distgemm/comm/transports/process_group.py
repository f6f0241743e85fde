"""The process-group transport moves data with torch.distributed: NCCL on GPUs, and gloo on CPUs."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distgemm.comm.health.checksums import CallChecksums
from distgemm.comm.health.signature_log import SignatureLog
from distgemm.comm.health.status_table import PeerFailure, RankStatusTable
from distgemm.comm.signature import UNKNOWN_RANK, CommError, encode_signature, make_mismatch_error
from distgemm.comm.transfer import EMPTY_SLICE, CollectiveDesc, Slice, as_bytes
from distgemm.comm.transports.base import Transport
from distgemm.runtime.dry_run import is_dry_run, make_placeholder

PeerBuffers = dict[int, tuple[Tensor, Tensor]]  # the send buffer and the receive buffer for each peer

NCCL_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64)
FINAL_COMPARISON_TIMEOUT_S = 2.0
_FAILURE_REPORT_TIMEOUT_S = 1.0

# These gloo tags are chosen so as not to collide with the application's.
_HANDSHAKE_TAG = 0x6467_0001
_DATA_TAG = 0x6467_0002
_NEVER_SENT_TAG = 0x6467_0003


class _Message(NamedTuple):
    peer: int
    is_recv: bool
    buffer: Tensor  # uint8


class _GlooRequest(NamedTuple):
    peer: int
    work: dist.Work


class ProcessGroupTransport(Transport):
    """Runs collectives on a torch process group, and adds the checks and error messages that NCCL and gloo lack.

    Ranks that share host memory compare their NCCL calls in `signature_log`. Others compare checksums in the store.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup,
        timeout: float,
        status_table: RankStatusTable | None = None,
        signature_log: SignatureLog | None = None,
    ) -> None:
        super().__init__(process_group.rank(), timeout, status_table)
        self.process_group = process_group
        self.world_size = process_group.size()
        self._error: CommError | None = None

        self._signature_log = signature_log
        self._checksums = CallChecksums(process_group.get_group_store(), self.rank)
        # In a call of all ranks, each compares only with its two neighbors in the ring: if those agree, all do.
        neighbors = {(self.rank + offset) % self.world_size: 0 for offset in (-1, 1)}
        self._neighbor_size_checks = neighbors if self.world_size > 1 else {}

        self._gloo_request: _GlooRequest | None = None  # the one that this rank is waiting for
        self._last_polled_gloo_request: _GlooRequest | None = None

        self.nccl_call_count = 0  # of the calls in which all ranks take part
        self.last_nccl_call: tuple[int, Sequence[int]] | None = None  # its signature and its ranks
        self.is_in_nccl = False  # NCCL's first call blocks the host until the peers have made theirs
        self.pending_error: CommError | None = None  # the error to report if the device does not become idle
        self._lagging_since: dict[tuple[int, int], float] = {}  # by a peer and its NCCL call count

    def get_error(self) -> CommError | None:
        return self._error

    def record_error(self, error: CommError) -> CommError:
        """Record `error` unless there is an earlier one, and return the recorded error."""
        self._error = self._error or error
        return self._error

    def update_peer_failures(self, failures: dict[int, PeerFailure], is_interrupted: bool) -> None:
        self._is_interrupted = is_interrupted
        request = self._gloo_request
        is_blocked = request is not None and request is self._last_polled_gloo_request
        if request and is_blocked and (is_interrupted or request.peer in failures):
            self._abort_gloo_waits(request.peer)
        self._last_polled_gloo_request = request
        self.pending_error = self._diagnose_nccl(failures)

    def _abort_gloo_waits(self, peer: int) -> None:
        """Make a receive time out. gloo has no way to interrupt a wait, but any timeout ends all its other waits."""
        with suppress(RuntimeError):
            work = self.process_group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT_TAG)
            work.wait(timedelta(milliseconds=1))

    def _diagnose_nccl(self, failures: dict[int, PeerFailure]) -> CommError | None:
        """Return the error that would explain NCCL's kernels hanging, since they have no timeout of their own.

        A peer blocks them if it has made fewer calls than this rank, and has failed or stalled.
        """
        if self.last_nccl_call is None:
            return None
        signature, ranks = self.last_nccl_call
        peer_counts = self.status_table.exchange_nccl_counts(self.nccl_call_count) if self.status_table else {}
        now = time.monotonic()
        lagging = {(peer, count) for peer, count in peer_counts.items() if count < self.nccl_call_count}
        self._lagging_since = {key: self._lagging_since.get(key, now) for key in lagging}
        for peer in ranks:
            if peer in failures and failures[peer].nccl_call_count < self.nccl_call_count:
                return self._make_wait_error(signature, peer)
        for (peer, _), start_time in self._lagging_since.items():
            if now - start_time > self.timeout:
                return self._make_wait_error(signature, peer)
        return self._make_wait_error(signature, UNKNOWN_RANK) if self._is_interrupted else None

    def compare_calls(self) -> None:
        """Record an error if the store shows that ranks' calls differed. It does network I/O, so no call runs it."""
        if not self._error and (error := self._checksums.compare()):
            self.record_error(error)

    def compare_last_calls(self) -> None:
        """Do as `compare_calls` does, but wait briefly for the peers' checksums. No call may follow."""
        if not self._error and (error := self._checksums.finish(FINAL_COMPARISON_TIMEOUT_S)):
            self.record_error(error)

    def wait_for_peers(self) -> None:
        """Run a barrier over gloo. Unlike torch's collectives, it names a late rank and does not block Ctrl-C."""
        if "gloo" not in dist.get_backend_config(self.process_group):
            return
        empty_slices = (EMPTY_SLICE,) * self.world_size
        signature = encode_signature("Group", torch.uint8, 0)
        desc = CollectiveDesc(signature=signature, sends=empty_slices, receives=empty_slices, shape=(0,))
        self.run(torch.empty(0, device="cpu"), desc)

    def run_nccl_collective(
        self, collective: str, signature: int, x: Tensor, shape: Sequence[int], src: int = 0
    ) -> Tensor:
        """Run NCCL's own collective, with equal shards and an output of `shape`.

        NCCL chooses the order and the precision of its sums.
        """
        if is_dry_run():
            return make_placeholder(shape, x.dtype, x.device, [x])
        self._begin_operation()
        is_in_place = collective in ("all_reduce", "broadcast")
        out = x.clone() if is_in_place else x.new_empty(shape)
        ranks = range(self.world_size)
        self._call_nccl(signature, ranks, self._neighbor_size_checks, self._launch_collective, collective, x, out, src)
        return out

    def _call_nccl(
        self, signature: int, ranks: Sequence[int], size_checks: dict[int, int], launch: Callable[..., None], *args: Any
    ) -> None:
        """Record a call for comparison with the peers', then run `launch(*args)`.

        Allocate all buffers first: a rank that fails in `launch` and retries is one call ahead in the signature log.
        """
        if self._signature_log is None:
            self._checksums.queue.append((signature, size_checks))
        elif error := self._signature_log.record_and_check(signature, size_checks):
            raise self.record_error(error)
        if len(ranks) == self.world_size:
            self.nccl_call_count += 1
        self.last_nccl_call = (signature, ranks)
        self.is_in_nccl = True
        try:
            launch(*args)
        finally:
            self.is_in_nccl = False

    def _launch_collective(self, collective: str, x: Tensor, out: Tensor, src: int) -> None:
        group = self.process_group
        if collective == "all_reduce":
            dist.all_reduce(out, group=group)
        elif collective == "broadcast":
            dist.broadcast(as_bytes(out), group=group, group_src=src)
        elif collective == "all_gather":
            dist.all_gather_into_tensor(as_bytes(out), as_bytes(x), group)
        else:
            dist.reduce_scatter_tensor(out.view(-1), x.view(-1), group=group)

    def run(self, x: Tensor, desc: CollectiveDesc) -> Tensor:
        """Run any collective as point-to-point messages. The result has the same bits as over peer memory."""
        if is_dry_run():
            return make_placeholder(desc.shape, x.dtype, x.device, [x])
        self._begin_operation()
        out = x.new_empty(desc.shape)
        send_buffers = [_view_slice(x, send_slice) for send_slice in desc.sends]
        if desc.op:
            recv_buffers = [out.new_empty(out.numel()) for _ in desc.receives]
        else:
            recv_buffers = [_view_slice(out, recv_slice) for recv_slice in desc.receives]
        peers = [peer for peer in desc.peers if peer != self.rank]
        buffers = {peer: (send_buffers[peer], recv_buffers[peer]) for peer in peers}
        size_checks = {peer: desc.compute_size_check(self.rank, peer) for peer in peers}
        if x.is_cuda:
            self._call_nccl(desc.signature, [self.rank, *peers], size_checks, self._exchange_over_nccl, buffers)
        else:
            self._check_signatures(desc.signature, size_checks)
            self._exchange_over_gloo(desc.signature, _DATA_TAG, buffers)
        recv_buffers[self.rank].copy_(send_buffers[self.rank])
        if desc.op:
            out.view(-1).copy_(reduce_in_order(recv_buffers, desc.op))
        return out

    def _check_signatures(self, signature: int, size_checks: dict[int, int]) -> None:
        """Exchange handshakes over gloo, which would abort the process or return garbage if the sizes differed."""
        buffers: PeerBuffers = {}
        for peer, size_check in size_checks.items():
            messages = torch.tensor([[signature, size_check], [0, 0]], device="cpu")
            buffers[peer] = (messages[0], messages[1])
        self._exchange_over_gloo(signature, _HANDSHAKE_TAG, buffers)
        for peer, (local_message, peer_message) in buffers.items():
            if not local_message.equal(peer_message):
                raise self.record_error(make_mismatch_error(self.rank, signature, peer, int(peer_message[0])))

    def _exchange_over_nccl(self, buffers: PeerBuffers) -> None:
        operations = []
        for message in _list_messages(buffers):
            function = dist.irecv if message.is_recv else dist.isend
            operations.append(dist.P2POp(function, message.buffer, group=self.process_group, group_peer=message.peer))
        if operations:
            for work in dist.batch_isend_irecv(operations):
                work.wait()

    def _exchange_over_gloo(self, signature: int, tag: int, buffers: PeerBuffers) -> None:
        deadline = time.monotonic() + self.timeout
        peer = UNKNOWN_RANK  # the peer that an error refers to
        requests = []
        try:
            for message in _list_messages(buffers):
                peer = message.peer
                function = self.process_group.recv if message.is_recv else self.process_group.send
                requests.append(_GlooRequest(peer=peer, work=function([message.buffer], peer, tag)))
            while requests:
                request = requests.pop(0)
                peer = request.peer
                self._gloo_request = request
                request.work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
        except RuntimeError as error:
            self._wait_for_failure_report(peer, min(deadline, time.monotonic() + _FAILURE_REPORT_TIMEOUT_S))
            raise self.record_error(self._make_wait_error(signature, peer)) from error
        finally:
            self._gloo_request = None

    def _wait_for_failure_report(self, peer: int, deadline: float) -> None:
        """Wait until the status table says why `peer` failed. Its connections close a moment before that."""
        while self.status_table and peer not in self.status_table.get_failed_peers() and time.monotonic() < deadline:
            time.sleep(0.01)


def _list_messages(buffers: PeerBuffers) -> list[_Message]:
    """Return a send and then a receive for each peer, without the empty ones."""
    messages = []
    for peer, (send_buffer, recv_buffer) in buffers.items():
        if send_buffer.numel():
            messages.append(_Message(peer=peer, is_recv=False, buffer=as_bytes(send_buffer)))
        if recv_buffer.numel():
            messages.append(_Message(peer=peer, is_recv=True, buffer=as_bytes(recv_buffer)))
    return messages


def reduce_in_order(values: Sequence[Tensor], op: str) -> Tensor:
    """Reduce the ranks' values as `kernels/comm/reductions.py` does. The result has the accumulator's dtype."""
    acc_dtype = values[0].dtype
    if acc_dtype.is_floating_point:
        acc_dtype = torch.promote_types(acc_dtype, torch.float32)
    combine = torch.add if op == "sum" else torch.maximum
    return reduce(combine, (value.to(acc_dtype) for value in values))


def _view_slice(tensor: Tensor, element_slice: Slice | None) -> Tensor:
    element_slice = element_slice or EMPTY_SLICE
    return tensor.view(-1).narrow(0, element_slice.start, element_slice.size)
