"""This module holds the baselines of the mode `scale`, whose simulated link is PCIe to pinned host memory."""

from collections.abc import Callable

import torch
from torch import Tensor


class CopyEngineBaseline:
    """This baseline moves one rank's traffic with the copy engines, in both directions at once.

    The rank sends and receives one shard for each of `peer_count` peers, with the shape and dtype of `shard`. Only the
    time is meaningful: the buffers hold zeros.
    """

    def __init__(self, shard: Tensor, peer_count: int) -> None:
        self._recv_buffer = shard.new_zeros(peer_count, *shard.shape)
        self._send_buffer = shard.new_zeros(peer_count, *shard.shape)
        host_buffers = torch.zeros(2, peer_count, *shard.shape, dtype=shard.dtype, device="cpu", pin_memory=True)
        self._host_destination = host_buffers[0]
        self._host_source = host_buffers[1]
        self._send_stream = torch.cuda.Stream()
        self._recv_stream = torch.cuda.Stream()

    def exchange_all(self) -> None:
        """Send and receive every shard."""
        self._start_exchange(slice(None))
        self._wait_for_exchanges()

    def send_all(self) -> None:
        """Send every shard on the current stream, and receive nothing."""
        self._host_destination.copy_(self._send_buffer, non_blocking=True)

    def run_gather_pipeline(self, gemm: Callable[[Tensor], object], local_shard: Tensor) -> None:
        """Multiply each shard while the next one is in transit, as PyTorch's async-TP all-gather does."""
        for index, shard in enumerate([local_shard, *self._recv_buffer]):
            if index < len(self._recv_buffer):
                self._start_exchange(index)
            gemm(shard)
            torch.cuda.current_stream().wait_stream(self._recv_stream)
        self._wait_for_exchanges()

    def run_scatter_pipeline(self, gemm: Callable[[Tensor], Tensor], input_shards: tuple[Tensor, ...]) -> Tensor:
        """Send the partial output of each shard while the next one is computed. The local shard comes last."""
        for index, shard in enumerate(input_shards[1:]):
            gemm(shard)
            self._start_exchange(index)
        local_partial = gemm(input_shards[0])
        self._wait_for_exchanges()
        return self.reduce_received(local_partial)

    def reduce_received(self, local_partial: Tensor) -> Tensor:
        """Return the sum of the received shards and `local_partial`."""
        return self._recv_buffer.sum(0).add_(local_partial)

    def _start_exchange(self, peers: int | slice) -> None:
        """Start sending and receiving the shards of `peers`, after the work already on the current stream."""
        directions = (
            (self._send_stream, self._host_destination, self._send_buffer),
            (self._recv_stream, self._recv_buffer, self._host_source),
        )
        for stream, destination, source in directions:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                destination[peers].copy_(source[peers], non_blocking=True)

    def _wait_for_exchanges(self) -> None:
        torch.cuda.current_stream().wait_stream(self._send_stream)
        torch.cuda.current_stream().wait_stream(self._recv_stream)
