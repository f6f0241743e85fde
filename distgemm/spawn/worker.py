"""A process of a pool: it creates its group once, then runs the calls that the parent sends."""

import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import as_completed
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist

from distgemm.comm.bootstrap import process_group
from distgemm.comm.bootstrap.launchers import LOOPBACK, LaunchEnv
from distgemm.comm.group import Group
from distgemm.spawn.modes import RankConfig
from distgemm.spawn.module_sources import ModuleSource, ParentModuleFinder
from distgemm.spawn.outcome import Outcome, run_and_capture


class InitRequest(NamedTuple):
    """The first request. The parent's stdout and stderr follow it, then a file for stack dumps."""

    config: RankConfig
    rank: int
    store_port: int
    env: dict[str, str]


class RunRequest(NamedTuple):
    """A call to run. Stdout and stderr follow it again, since pytest replaces them for each test."""

    function: bytes
    directory: str
    sys_path: list[str]
    sources: dict[str, ModuleSource]


def serve_requests(parent: Connection) -> None:
    """Answer each request with an outcome for every rank in this process, until None arrives."""
    request: InitRequest = parent.recv()
    _redirect_output(parent)
    stack_file = recv_handle(parent)
    faulthandler.enable(stack_file)
    faulthandler.register(signal.SIGTERM, stack_file, chain=True)
    os.environ.clear()
    os.environ.update(request.env)
    torch.default_generator.seed()  # forked ranks would all draw the same numbers, unlike launched ones
    numpy.random.seed()
    finder = ParentModuleFinder()
    sys.meta_path.insert(0, finder)

    try:
        ranks = _ThreadRanks(request.config) if request.config.is_single_process else _ProcessRank(request)
    except Exception as error:
        parent.send(Outcome.from_exception(request.rank, error))
        parent.recv()
        return
    for rank in range(request.config.num_real_ranks) if request.config.is_single_process else [request.rank]:
        parent.send(Outcome(rank, "returned"))

    while call := parent.recv():
        _redirect_output(parent)
        os.chdir(call.directory)
        sys.path[:] = call.sys_path
        finder.sources = call.sources
        for outcome in ranks.run(call.function):
            sys.stdout.flush()
            sys.stderr.flush()
            parent.send(outcome)
    ranks.close()


def _redirect_output(parent: Connection) -> None:
    """Replace stdout and stderr with the next two descriptors that the parent sends."""
    for stream in (1, 2):
        descriptor = recv_handle(parent)
        os.dup2(descriptor, stream)
        os.close(descriptor)


class _ProcessRank:
    """Runs calls in the modes in which this process is one rank."""

    def __init__(self, request: InitRequest) -> None:
        config = request.config
        timeout = timedelta(seconds=config.timeout)
        local_rank = request.rank if config.mode == "gpus" else 0
        launch_env = LaunchEnv(rank=request.rank, size=config.ranks, local_rank=local_rank)
        store = dist.TCPStore(LOOPBACK, request.store_port, timeout=timeout)
        device = process_group.join_process_group(launch_env, store, timeout)
        assert dist.group.WORLD is not None
        self._group = Group(dist.group.WORLD, device=device, timeout=config.timeout)

    def run(self, function: bytes) -> Iterator[Outcome]:
        yield run_and_capture(function, self._group, abandon_on_error=True)

    def close(self) -> None:
        self._group.close()


class _ThreadRanks:
    """Runs calls in the modes in which every rank is a thread of this process."""

    def __init__(self, config: RankConfig) -> None:
        self._ranks: Any
        if config.mode == "sliced":
            from distgemm.spawn.thread_ranks import GreenContextRanks

            self._ranks = GreenContextRanks(config.ranks, config.timeout)
        else:
            from distgemm.spawn.simulated_peers import LinkSimulator

            self._ranks = LinkSimulator(config.ranks, config.timeout)

    def run(self, function: bytes) -> Iterator[Outcome]:
        futures = self._ranks.run(lambda group: run_and_capture(function, group, abandon_on_error=True))
        for future in as_completed(futures):
            rank = futures.index(future)
            error = future.exception()
            yield Outcome.from_exception(rank, error) if error else replace(future.result(), rank=rank)

    def close(self) -> None:
        self._ranks.close()
