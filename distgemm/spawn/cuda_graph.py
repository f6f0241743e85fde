"""CUDA graphs that work in every rank mode."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from distgemm.comm.group import Group
from distgemm.runtime.dry_run import is_dry_run
from distgemm.spawn.thread_ranks import ThreadTransport

T = TypeVar("T")

_capture_lock = threading.Lock()


def meet_threads(group: Group) -> None:
    """Wait on the host for the other ranks, if they are threads of this process. Otherwise do nothing."""
    transport = group.peer_transport
    if not isinstance(transport, ThreadTransport):
        return
    if not is_dry_run() and not torch.cuda.is_current_stream_capturing():  # a rank does those without its peers
        transport.wait_for_ranks()


class Graph(Generic[T]):
    """Captures `fn()` on every rank. `torch.cuda.graph` would wait for the whole GPU, which threads share."""

    def __init__(self, fn: Callable[[], T], group: Group) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._group = group
        stream = torch.cuda.current_stream()
        group.synchronize()
        if group.mode != "sliced":  # freeing memory also waits for the whole GPU
            torch.cuda.empty_cache()  # a capture cannot reclaim the memory of earlier graphs
        meet_threads(group)
        if stream == torch.cuda.default_stream():  # which cannot be captured
            stream = torch.cuda.Stream()
        with _capture_lock, torch.cuda.stream(stream):
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.result = fn()
            finally:
                self._graph.capture_end()
        meet_threads(group)

    def replay(self) -> T:
        """Replay the graph on every rank, and return the result of `fn`, whose tensors now hold new values."""
        meet_threads(self._group)
        self._graph.replay()
        meet_threads(self._group)
        return self.result
