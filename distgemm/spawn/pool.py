"""Worker processes that stay alive from call to call, until one fails."""

import atexit
import contextlib
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.reduction import send_handle

from distgemm.comm.bootstrap.launchers import serve_store
from distgemm.spawn.forkserver import ForkServer
from distgemm.spawn.modes import DEFAULT_TIMEOUT, RankConfig
from distgemm.spawn.module_sources import get_module_sources
from distgemm.spawn.outcome import GRACE_PERIOD_S, Outcome, RankError, all_succeeded_or_skipped
from distgemm.spawn.worker import InitRequest, RunRequest, serve_requests

MAX_POOLS = 3
# Variables that are read on import, so that workers which differ in them cannot come from one fork server.
_READ_ON_IMPORT = ("TRITON", "TORCH", "PYTORCH", "PYTHON", "OMP_", "LD_", "CUDA_VISIBLE_DEVICES")
# The end of the stack of a thread whose target is in the package `comm.health`.
_HEALTH_THREAD = re.compile(r'comm/health/\w+\.py", line \d+ in \w+\n\s+File "[^"]*threading\.py", line \d+ in run')

_pools: dict[RankConfig, "WorkerPool"] = {}  # least recently used first
_servers: dict[frozenset[tuple[str, str]], ForkServer] = {}


def run_in_pool(function: bytes, config: RankConfig) -> list[Outcome]:
    """Run a pickled function on the pool for `config`, which is started if necessary."""
    pool = _pools.pop(config, None) or WorkerPool(config)
    try:
        if not pool.is_ready:
            pool.kill()
            if len(_pools) >= MAX_POOLS:
                _pools.pop(next(iter(_pools))).close()
            pool.start()
        outcomes = pool.run(function)
        if all_succeeded_or_skipped(outcomes):
            _pools[config] = pool
        return outcomes
    finally:
        if config not in _pools:
            pool.kill()


def close_pools() -> None:
    """End the idle ranks, and free their GPU memory. The next call starts new ones."""
    while _pools:
        _pools.popitem()[1].close()


@atexit.register
def _shut_down() -> None:
    close_pools()
    for server in _servers.values():
        server.close()


class WorkerPool:
    """The worker processes of one configuration."""

    def __init__(self, config: RankConfig) -> None:
        self._config = config
        self._workers: list[_Worker] = []

    @property
    def is_ready(self) -> bool:
        """Whether all workers are alive. An idle worker sends nothing, so a readable connection means it has died."""
        return bool(self._workers) and not any(worker.connection.poll() for worker in self._workers)

    def start(self) -> None:
        """Fork the workers, and wait until they have created their group. Raises RankError if any fails to."""
        config = self._config
        variables = _get_worker_variables(config)
        startup_timeout = max(config.timeout, DEFAULT_TIMEOUT)
        self._store = serve_store(0, one_node=True, timeout=timedelta(seconds=startup_timeout))
        server = _get_fork_server(variables)
        all_ranks = list(range(config.num_real_ranks))
        ranks_by_worker = [all_ranks] if config.is_single_process else [[rank] for rank in all_ranks]
        for ranks in ranks_by_worker:
            self._workers.append(_Worker(server, ranks))
        for worker in self._workers:
            request = InitRequest(
                config=config, rank=worker.ranks[0], store_port=self._store.port, env={**os.environ, **variables}
            )
            worker.send(request, files=[1, 2, worker.stack_file.fileno()])
        outcomes = self._collect_outcomes(startup_timeout)
        if not all_succeeded_or_skipped(outcomes):
            raise RankError(outcomes)

    def run(self, function: bytes) -> list[Outcome]:
        """Run a pickled function on every rank, and return the outcomes in rank order."""
        request = RunRequest(function=function, directory=os.getcwd(), sys_path=sys.path, sources=get_module_sources())
        sys.stdout.flush()
        for worker in self._workers:
            worker.send(request, files=[1, 2])
        return self._collect_outcomes(self._config.timeout)

    def close(self) -> None:
        """Give the ranks a grace period to close their groups, then kill the workers."""
        deadline = time.monotonic() + GRACE_PERIOD_S
        for worker in self._workers:
            worker.send(None)
        for worker in self._workers:
            worker.connection.poll(max(0, deadline - time.monotonic()))
        self.kill()

    def kill(self) -> None:
        """Kill the workers at once."""
        while self._workers:
            self._workers.pop().kill()

    def _collect_outcomes(self, timeout: float) -> list[Outcome]:
        """Wait for every rank's outcome. After the first failure, the others get only a grace period."""
        outcomes: dict[int, Outcome] = {}
        start_time = time.monotonic()
        deadline = start_time + timeout
        while busy := {worker.connection: worker for worker in self._workers if set(worker.ranks) - set(outcomes)}:
            readable = wait(list(busy), min(deadline - time.monotonic(), 60))
            if not readable and time.monotonic() >= deadline:
                reason = f"still running after {time.monotonic() - start_time:.0f} s"
                for worker in busy.values():
                    worker.interrupt()
                for worker in busy.values():
                    outcomes = worker.mark_timed_out(reason) | outcomes
            for connection, worker in busy.items():
                if connection in readable:
                    outcomes = worker.receive() | outcomes
            if any(outcome.state != "returned" for outcome in outcomes.values()):
                deadline = min(deadline, time.monotonic() + GRACE_PERIOD_S)
        return [outcomes[rank] for rank in sorted(outcomes)]


class _Worker:
    """The parent's view of one process, which holds one rank or all of them."""

    def __init__(self, server: ForkServer, ranks: list[int]) -> None:
        self.ranks = ranks
        self._server = server
        self._pid, self.connection = server.fork(serve_requests)
        self.stack_file = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed in kill)

    def send(self, message: InitRequest | RunRequest | None, files: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports the death
            self.connection.send(message)
            for file in files:
                send_handle(self.connection, file, self._pid)

    def receive(self) -> dict[int, Outcome]:
        """Return the next outcome by rank, or "died" outcomes for all ranks if the process has ended."""
        try:
            outcome = self.connection.recv()
        except (EOFError, OSError):
            # The peers may have detected the death, and raised, a moment earlier.
            death_time = time.time() - 1
            stacks = self._read_stacks()
            exit_code = self.kill()
            if exit_code is not None and exit_code < 0:
                cause = f"killed by {signal.Signals(-exit_code).name}"
            else:
                cause = f"exit code {exit_code}"
            return {rank: Outcome(rank, "died", error=cause, traceback=stacks, time=death_time) for rank in self.ranks}
        return {outcome.rank: outcome}

    def interrupt(self) -> None:
        """Make the process write its stacks and exit."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)

    def mark_timed_out(self, reason: str) -> dict[int, Outcome]:
        """Return "unfinished" outcomes, with the stacks that `interrupt` requested."""
        self.connection.poll(1)
        stacks = self._read_stacks()
        return {rank: Outcome(rank, "unfinished", error=reason, traceback=stacks) for rank in self.ranks}

    def kill(self) -> int | None:
        """Kill the process, and return its exit code. Returns None if it was killed before."""
        if self.connection.closed:
            return None
        exit_code = self._server.kill(self._pid)
        self.connection.close()
        self.stack_file.close()
        return exit_code

    def _read_stacks(self) -> str:
        """Return the dumped stacks, without those of the watchdog's threads, which say nothing about a rank."""
        self.stack_file.seek(0)
        stacks = self.stack_file.read().split("\n\n")
        return "\n\n".join(stack for stack in stacks if not _HEALTH_THREAD.search(stack))


def _get_worker_variables(config: RankConfig) -> dict[str, str]:
    variables = {"OMP_NUM_THREADS": "1", "TRITON_INTERPRET": "1" if config.interpret else "0"}
    if config.mode == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if config.is_single_process:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # streams that share a hardware queue wait for each other
    return variables | dict(config.env)


def _get_fork_server(variables: dict[str, str]) -> ForkServer:
    """Return a server that was started with those of `variables` that are read on import."""
    import_variables = {name: value for name, value in variables.items() if name.startswith(_READ_ON_IMPORT)}
    key = frozenset(import_variables.items())
    if key not in _servers or not _servers[key].is_alive:
        # Optimizers and DTensors import the compiler on first use, which takes each worker a second or two.
        preload = ["torch._dynamo", "torch.distributed.tensor"]
        if "pytest" in sys.modules:
            preload.append("pytest")
        # Only without a GPU: the import could initialize CUDA, which forked workers then cannot use.
        if "transformers" in sys.modules and variables.get("CUDA_VISIBLE_DEVICES") == "":
            preload.append("transformers.modeling_utils")
        _servers[key] = ForkServer({**os.environ, **import_variables}, preload)
    return _servers[key]
