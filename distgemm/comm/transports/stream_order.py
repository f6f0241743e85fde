"""This module orders a group's operations across CUDA streams, whether they run eagerly or in a CUDA graph.

All operations of a group share one workspace, so no two of them may run at once.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, finalize

import torch
from cuda.bindings import driver as cu

from distgemm.compat.torch_api import get_raw_stream
from distgemm.compat.torch_patches import register_graph_hooks
from distgemm.runtime.driver import call_driver, make_context_current


@dataclass
class _Capture:
    """Records the stream of each group's latest operation in one CUDA graph."""

    capture_id: int | None
    last_streams: dict["StreamOrder", torch.cuda.Stream] = field(default_factory=dict)


_active_captures: dict[int | None, _Capture] = {}  # by the driver's capture id
_graph_captures: WeakKeyDictionary[torch.cuda.CUDAGraph, _Capture] = WeakKeyDictionary()


class StreamOrder:
    """Makes each operation of one group wait for the previous one, if that was issued on another stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_stream: torch.cuda.Stream | None = None  # outside of captures

    def wait_for_previous(self) -> None:
        """Call this before each operation, with the operation's stream current."""
        stream_handle = get_raw_stream(self._device.index)
        is_same_stream = self._last_stream is not None and self._last_stream.cuda_stream == stream_handle
        if is_same_stream and not _active_captures:
            return
        make_context_current(self._device.index)
        if capture := _active_captures.get(_get_capture_id(stream_handle)):
            # A graph cannot depend on work outside it. Its replays are ordered as whole operations instead.
            capture.last_streams[self] = self._wait_for_stream(capture.last_streams.get(self))
        else:
            self._last_stream = self._wait_for_stream(self._last_stream)

    def _wait_for_stream(self, previous: torch.cuda.Stream | None) -> torch.cuda.Stream:
        """Make the current stream wait for `previous`, and return the current stream."""
        current = torch.cuda.current_stream(self._device)
        if previous is not None and previous != current and _is_same_capture(previous, current):
            current.wait_stream(previous)
        return current


def _is_same_capture(first: torch.cuda.Stream, second: torch.cuda.Stream) -> bool:
    """Return whether both streams belong to one capture, or to none. Only then may one wait for the other."""
    return _get_capture_id(first.cuda_stream) == _get_capture_id(second.cuda_stream)


def _get_capture_id(stream_handle: int) -> int | None:
    """Return the id of the capture that a stream belongs to, or None. Streams that fork from it share the id."""
    if not stream_handle:  # the default stream cannot be captured, and querying it during a capture is an error
        return None
    status, capture_id, *_ = call_driver(cu.cuStreamGetCaptureInfo, stream_handle)
    return int(capture_id) if status == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE else None


def _start_capture(graph: torch.cuda.CUDAGraph) -> None:
    capture = _Capture(_get_capture_id(torch.cuda.current_stream().cuda_stream))
    _graph_captures[graph] = capture
    _active_captures[capture.capture_id] = capture
    finalize(graph, _active_captures.pop, capture.capture_id, None)  # a capture that fails may skip `_end_capture`


def _end_capture(graph: torch.cuda.CUDAGraph) -> None:
    if capture := _graph_captures.get(graph):
        _active_captures.pop(capture.capture_id, None)


def _order_replay(graph: torch.cuda.CUDAGraph) -> None:
    """Order a replay as one operation of each group that the graph uses."""
    if capture := _graph_captures.get(graph):
        for stream_order in capture.last_streams:
            stream_order.wait_for_previous()


register_graph_hooks(_start_capture, _end_capture, _order_replay)
