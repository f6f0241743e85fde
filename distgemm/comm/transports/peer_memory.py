"""The peer-memory transport runs a group's kernels one operation at a time, and turns their traps into errors."""

from collections.abc import Callable, Sequence
from typing import Any

from distgemm.comm.health.status_table import PeerFailure, RankStatusTable
from distgemm.comm.signature import CommError, make_mismatch_error
from distgemm.comm.transports.base import Transport
from distgemm.comm.transports.stream_order import StreamOrder
from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.kernels.comm.signal_pad import STATUS_ERROR_INDEX, STATUS_PEER_SIGNATURE_INDEX
from distgemm.runtime.launch import LaunchBuilder, LaunchPlanCache

# The timeout after Ctrl-C. It is not 0, so that a GPU that is only working through a long queue does not trap.
INTERRUPTED_TIMEOUT_S = 0.5
_MAX_TIMEOUT_S = 1e9  # twice this, in nanoseconds, fits in an int64
_SIGNATURE_BITS = 56  # of the error word


class PeerMemoryTransport(Transport):
    """Launches kernels that write directly to the peers' workspaces.

    The kernels read their timeouts from the workspace's status words, and write their errors there.
    `kernels/comm/signal_pad.py` gives the layout.
    """

    def __init__(
        self,
        workspace: SymmetricWorkspace,
        timeout: float,
        reserved_sms: int = 0,
        status_table: RankStatusTable | None = None,
    ) -> None:
        super().__init__(workspace.rank, timeout, status_table)
        self.workspace = workspace
        self.device = workspace.memory.device
        self.reserved_sms = reserved_sms
        self._status = workspace.status.numpy()
        self._error_word = self._status[STATUS_ERROR_INDEX.value :].data  # a memoryview is faster to read than an array
        self._launch_plans = LaunchPlanCache()
        self._stream_order = StreamOrder(self.device)
        self._error: CommError | None = None
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float) -> None:
        super().set_timeout(timeout)
        self.update_peer_failures({}, False)

    def update_peer_failures(self, failures: dict[int, PeerFailure], is_interrupted: bool) -> None:
        """Write the timeouts that running kernels poll. That of a failed peer is 0."""
        self.get_error()  # builds the message of a trap while the state that caused it still holds
        self._is_interrupted = is_interrupted
        max_timeout = INTERRUPTED_TIMEOUT_S if is_interrupted else _MAX_TIMEOUT_S
        timeout_ns = int(min(self.timeout, max_timeout) * 1e9)
        peer_timeouts_ns = [0 if peer in failures else timeout_ns for peer in range(self.workspace.world_size)]
        # A wait for an unknown rank lasts twice as long, so that a wait that can name the rank reports first.
        self._status[::2] = [2 * timeout_ns, *peer_timeouts_ns]

    def get_error(self) -> CommError | None:
        error_word = self._error_word[0]
        if error_word and not self._error:
            error = self._decode_error(error_word)
            self._error = self._error or error  # another thread may have set it in the meantime
        return self._error

    def _decode_error(self, error_word: int) -> CommError:
        peer = (error_word >> _SIGNATURE_BITS & 0xFF) - 2
        signature = error_word & (2**_SIGNATURE_BITS - 1)
        if peer >= 0:
            peer_signature = int(self._status[STATUS_PEER_SIGNATURE_INDEX.value + 2 * peer])
            if peer_signature:
                return make_mismatch_error(self.rank, signature, peer, peer_signature)
        return self._make_wait_error(signature, peer)

    def run(self, builder: LaunchBuilder, *args: Any, participants: Sequence[int] | None = None) -> Any:
        """Launch the kernels that `builder(target, workspace, *args)` returns, and return its outputs.

        `participants` lists the ranks that make the call, unless all do.
        """
        self._begin_operation()
        try:
            if self.device.type == "cuda":
                self._stream_order.wait_for_previous()
            launch_hook = self.get_launch_hook(participants)
            return self._launch_plans.run(
                builder, self.device, self.workspace, *args, launch_hook=launch_hook, reserved_sms=self.reserved_sms
            )
        except Exception as launch_error:
            if error := self.get_error():  # after a trap, CUDA calls fail without naming its cause
                raise error from launch_error
            raise

    def get_launch_hook(self, participants: Sequence[int] | None) -> Callable[[], None] | None:
        """Return a function to call before and after an operation's launches. Ranks that are threads need one."""
        return None
