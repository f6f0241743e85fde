"""This package holds the GEMM kernels, which compute `x [M, K] @ weight [N, K].T`.

A kernel is a main loop that the host (`distgemm/gemm/`) composes with three structs:

| struct | module | responsibility |
| --- | --- | --- |
| operands | `operands.py` | load, dequantize (`dequantize.py`), multiply and scale each K tile |
| tile scheduler | `tile_schedulers.py` | map a work index to an output tile and a K range, and wait for its inputs |
| epilogue | `epilogues.py` | apply the bias and the activation, store the tile, and signal its completion |

The main loops are:

- `generic/mainloop.py`, for every architecture, through `tl.dot`.
- `sm90/mainloop.py`, warp-specialized for Hopper: mixed-input, sparse, grouped and small-M GEMMs.
- `sm90/mainloop_dynamic_n.py`, warp-specialized for Hopper: dense GEMMs, with a run-time tile N and TMA multicast.

Blackwell (sm_100) runs the generic main loop. A dedicated `tcgen05` main loop would go in `kernels/gemm/sm100/`. It
would take the same three structs, with its inline PTX in `kernels/arch/` and its launch in `distgemm/gemm/backends/`.

Where to find:

- The split-K reduction. Within one launch, through shared memory: `SplitKReducer` in `sm90/split_k.py`. In a second
  launch, through global memory: `SplitKPartialEpilogue` in `epilogues.py` stores the partial accumulators, and
  `SplitKPartials` in `operands.py` sums them.
- The all-gather's flag wait: `AllGatherScheduler.wait_for_inputs` in `tile_schedulers.py`. The polling loop is
  `wait_flags` in `kernels/arch/ptx.py`.
- The reduce-scatter's tile flags: `SignalingEpilogue.signal_tile` in `epilogues.py`.
"""
