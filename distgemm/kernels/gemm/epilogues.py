"""Epilogues take the FP32 accumulator of a finished tile, and store it or send it to other ranks."""

import triton
import triton.language as tl

from distgemm.compat.triton_api import arange, is_present
from distgemm.kernels.arch import ptx
from distgemm.kernels.comm.low_latency import load_ll_flags, send_ll_lines
from distgemm.kernels.comm.signal_pad import TILE_FLAG_OFFSET, DeviceComm, load_epoch
from distgemm.kernels.elementwise.activations import apply_activation, transform_up
from distgemm.kernels.gemm.tile_schedulers import WorkTile
from distgemm.kernels.struct import KernelStruct
from distgemm.kernels.tensor_views import MatrixView, RowVectorView


@triton.jit
def _split_n(acc: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the left and the right half of a tile's columns."""
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _deinterleave(acc: tl.tensor, interleave_size: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the even and the odd segments of a tile, whose segments have `interleave_size` columns."""
    row_count: tl.constexpr = acc.shape[0]
    half_n: tl.constexpr = acc.shape[1] // 2
    segments = acc.reshape(row_count, half_n // interleave_size, 2, interleave_size)
    return segments.permute(0, 1, 3, 2).reshape(row_count, half_n, 2).split()


@triton.jit
def _add_bias(acc: tl.tensor, bias: KernelStruct, tile: WorkTile, half: tl.constexpr = 0) -> tl.tensor:
    """Add the bias, if there is one, to a full tile, or to its left (`half` = 0) or right (`half` = 1) half."""
    if is_present(bias):
        offsets = arange(acc.shape[1]) + half * acc.shape[1]
        acc += bias.load(bias, tile.batch, tile.tile_n, 0, offsets)[None, :]
    return acc


class Epilogue(KernelStruct):
    """This is the interface between a main loop and its epilogue.

    For each tile, every main loop calls:

    1. `prepared = prepare(tile)`, before the K loop.
    2. `store(acc, tile, prepared)`, after the K loop, with the same `tile`. Subclasses define it.
    3. `signal_tile(linear_index, epoch)`, at any later time, with the result of `load_epoch()`.

    A Hopper main loop runs steps 1 and 2 in each consumer warpgroup, on that warpgroup's subtile. It runs step 3 once
    for the full tile, in the signal warp, and only if its config sets `signals_tiles`.
    """

    @triton.jit
    def prepare(self, tile: WorkTile) -> tl.tensor:
        """Load what `store` needs from global memory, so that the K loop hides the latency."""
        return 0

    @triton.jit
    def load_epoch(self) -> tl.tensor:
        """Load the flag value that `signal_tile` writes. It is constant during a launch."""
        return 0

    @triton.jit
    def signal_tile(self, linear_index: tl.tensor, epoch: tl.tensor) -> None:
        """Tell a concurrent kernel that the tile has been stored."""
        pass


class BiasActivationEpilogue(Epilogue):
    """This epilogue adds the bias, applies the activation and stores the tile."""

    out: MatrixView
    preactivation: MatrixView | None  # The pre-activation, for the backward pass; [2, M, N / 2] if gated.
    bias: RowVectorView | None
    activation: str | None  # The name of the activation.
    gated: bool
    interleave_size: tl.constexpr  # Gate and up alternate in segments of this many columns; 0 means half of the tile.
    subtiled: bool  # Store two half tiles, which halves the staging buffer of a TMA store.

    @triton.jit
    def store(self, acc: tl.tensor, tile: WorkTile, prepared: tl.tensor) -> None:
        if self.gated:
            if self.interleave_size > 0:
                gate, up = _deinterleave(_add_bias(acc, self.bias, tile), self.interleave_size)
            else:
                gate, up = _split_n(acc)
                gate = _add_bias(gate, self.bias, tile)
                up = _add_bias(up, self.bias, tile, half=1)
            if is_present(self.preactivation):
                self.preactivation.store(self.preactivation, 0, tile.tile_m, tile.tile_n, gate)
                self.preactivation.store(self.preactivation, 1, tile.tile_m, tile.tile_n, up)
            output = apply_activation(gate, self.activation) * transform_up(up, self.activation)
            self.out.store(self.out, tile.batch, tile.tile_m, tile.tile_n, output)
        elif self.subtiled:
            left, right = _split_n(acc)
            self.store_ungated(self, _add_bias(left, self.bias, tile), tile, 2 * tile.tile_n)
            self.store_ungated(self, _add_bias(right, self.bias, tile, half=1), tile, 2 * tile.tile_n + 1)
        else:
            self.store_ungated(self, _add_bias(acc, self.bias, tile), tile, tile.tile_n)

    @triton.jit
    def store_ungated(self, preactivation: tl.tensor, tile: WorkTile, tile_column: tl.tensor) -> None:
        """Activate and store a tile or a subtile. `tile_column` is in units of its width."""
        if is_present(self.preactivation):
            self.preactivation.store(self.preactivation, tile.batch, tile.tile_m, tile_column, preactivation)
        self.out.store(self.out, tile.batch, tile.tile_m, tile_column, apply_activation(preactivation, self.activation))


class SignalingEpilogue(Epilogue):
    """This epilogue stores a tile, and then sets the tile's flag so that a concurrent kernel may send it."""

    epilogue: BiasActivationEpilogue
    comm: DeviceComm

    @triton.jit
    def prepare(self, tile: WorkTile) -> tl.tensor:
        return self.epilogue.prepare(self.epilogue, tile)

    @triton.jit
    def store(self, acc: tl.tensor, tile: WorkTile, prepared: tl.tensor) -> None:
        self.epilogue.store(self.epilogue, acc, tile, prepared)

    @triton.jit
    def load_epoch(self) -> tl.tensor:
        return load_epoch(self.comm)

    @triton.jit
    def signal_tile(self, linear_index: tl.tensor, epoch: tl.tensor) -> None:
        # A release does not order TMA stores, so they must complete first.
        ptx.wait_tma_stores()
        # The kernel that reads the flag runs on the same GPU.
        ptx.store_flag_release(self.comm.local_base + TILE_FLAG_OFFSET + 8 * linear_index, epoch, "gpu")


class LLSendEpilogue(Epilogue):
    """This epilogue sends a tile of 16-bit values directly to the ranks that reduce it, by the LL protocol.

    A word is 32 bits: two adjacent output columns.
    """

    comm: DeviceComm
    bias: RowVectorView | None
    rows: int
    columns: int
    block_m: tl.constexpr
    block_n: tl.constexpr
    dtype: tl.constexpr
    words_per_rank: int | None  # The shard size of a reduce-scatter. None sends every word to every rank.

    @triton.jit
    def locate_words(self, tile: WorkTile) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Return each word's destination rank, its index in that rank's shard, and a mask.

        The tensors are 1-D, so that the stores coalesce.
        """
        words_per_tile_row: tl.constexpr = self.block_n // 2
        offsets = tl.arange(0, self.block_m * words_per_tile_row)
        rows = tile.tile_m * self.block_m + offsets // words_per_tile_row
        word_columns = tile.tile_n * words_per_tile_row + offsets % words_per_tile_row
        word_indices = rows * (self.columns // 2) + word_columns
        mask = (rows < self.rows) & (word_columns < self.columns // 2)
        if self.words_per_rank is None:
            return 0, word_indices, mask
        else:
            return word_indices // self.words_per_rank, word_indices % self.words_per_rank, mask

    @triton.jit
    def prepare(self, tile: WorkTile) -> tl.tensor:
        """Load the LL flag to send with each word."""
        _, word_indices, mask = self.locate_words(self, tile)
        return load_ll_flags(self.comm, word_indices, mask)

    @triton.jit
    def store(self, acc: tl.tensor, tile: WorkTile, ll_flags: tl.tensor) -> None:
        output = _add_bias(acc, self.bias, tile).to(self.dtype)
        bits = output.to(tl.uint16, bitcast=True).to(tl.uint32)
        low, high = bits.reshape(self.block_m * self.block_n // 2, 2).split()
        dst_ranks, word_indices, mask = self.locate_words(self, tile)
        if self.words_per_rank is None:
            for peer in tl.static_range(len(self.comm.peer_bases)):
                send_ll_lines(self.comm, self.comm.peer_bases[peer], word_indices, low | high << 16, ll_flags, mask)
        else:
            dst_bases = self.comm.get_peer_base(self.comm, dst_ranks)
            send_ll_lines(self.comm, dst_bases, word_indices, low | high << 16, ll_flags, mask)


class SplitKPartialEpilogue(Epilogue):
    """This epilogue stores one partial accumulator of a split-K GEMM. A second launch reduces them."""

    partials: MatrixView  # FP32 [split_k, rows, tile columns], with the tiles stacked along the rows.
    first_tile: int  # The linear index of the first tile that is split.

    @triton.jit
    def store(self, acc: tl.tensor, tile: WorkTile, prepared: tl.tensor) -> None:
        self.partials.store(self.partials, tile.split, tile.linear_index - self.first_tile, 0, acc)
