"""Run calls on the processes that torchrun, mpirun or srun started."""

import atexit
import functools
import os
import sys
import threading
import time
import traceback
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import triton

from distgemm.comm.group import init
from distgemm.spawn.modes import RankConfig
from distgemm.spawn.outcome import GRACE_PERIOD_S, Outcome, run_and_capture

T = TypeVar("T")


class ExternalRanks:
    """The launched processes, as seen by one. Every process must make the same calls, and gets the same results.

    A call runs in a thread, so that the main threads can still communicate, on a separate group, if it hangs.
    """

    def __init__(self) -> None:
        self.group = init()
        self.interpreted = self.group.device.type == "cpu" and bool(triton.knobs.runtime.interpret)
        self.is_hung = False  # a call timed out, and these processes cannot be replaced
        self._control_group: Any = dist.new_group(backend="gloo")  # its annotated type differs between torch versions

    def get_unsupported_reason(self, config: RankConfig) -> str | None:
        """Return why these processes do not match `config`, or None if they do."""
        if (config.ranks, config.mode) != (self.group.size, self.group.mode):
            return (
                f"asked for {config.ranks} ranks in mode {config.mode!r}, "
                f"but the launcher started {self.group.size} in mode {self.group.mode!r}"
            )
        missing = [f"{name}={value}" for name, value in config.env if os.environ.get(name) != value]
        if config.interpret and not self.interpreted:
            missing.append("TRITON_INTERPRET=1")
        return f"the launcher must be started with {' '.join(missing)}" if missing else None

    def gather(self, value: T) -> list[T]:
        """Return every process's `value`, in rank order."""
        values: list[Any] = [None] * self.group.size
        dist.all_gather_object(values, value, self._control_group)
        return values

    def run(self, function: bytes, timeout: float) -> list[Outcome]:
        """Run rank 0's pickled function on every rank, and return all outcomes."""
        if self.is_hung:
            raise RuntimeError("a launched rank is still stuck in an earlier call; start the job again")
        # All run rank 0's function, so that they agree on what it refers to (a temporary directory, say).
        function = self.gather(function if self.group.rank == 0 else b"")[0]
        local_outcome: list[Outcome] = []
        thread = threading.Thread(target=lambda: local_outcome.append(self._run_in_thread(function)), daemon=True)
        thread.start()

        start_time = time.monotonic()
        deadline = start_time + timeout
        while True:
            thread.join(0.5)
            local_state = local_outcome[0].state if local_outcome else None
            statuses = self.gather((local_state, time.monotonic() > deadline))
            states = [state for state, _ in statuses]
            if all(states) or any(has_timed_out for _, has_timed_out in statuses):
                break
            if set(states) - {None, "returned"}:
                deadline = min(deadline, time.monotonic() + GRACE_PERIOD_S)

        frame = sys._current_frames().get(thread.ident or 0)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        reason = f"still running after {time.monotonic() - start_time:.0f} s"
        unfinished = Outcome(self.group.rank, "unfinished", error=reason, traceback=stack)
        outcomes = self.gather(local_outcome[0] if local_outcome else unfinished)
        if any(outcome.state == "unfinished" for outcome in outcomes):
            self.is_hung = True
            atexit.register(_exit_without_waiting)
        return outcomes

    def _run_in_thread(self, function: bytes) -> Outcome:
        if self.group.device.type == "cuda":
            torch.cuda.set_device(self.group.device)  # the current device is per thread
        return run_and_capture(function, self.group)


@functools.cache
def get_external_ranks() -> ExternalRanks:
    """Join the launched job on the first call, and return its ranks."""
    return ExternalRanks()


def _exit_without_waiting() -> None:
    """End the process at once. A normal exit would wait for the collective that hangs."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
