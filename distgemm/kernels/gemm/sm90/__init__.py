"""This package holds Hopper's warp-specialized GEMM main loops, in Gluon.

| module | contents |
| --- | --- |
| `mainloop.py` | the main loop for mixed-input, sparse, grouped and small-M GEMMs |
| `mma_dense.py`, `mma_mixed_input.py`, `mma_sparse.py` | its MMA structs, which consume one pipeline stage at a time |
| `split_k.py` | its split-K reduction, across warpgroups and across a cluster |
| `mainloop_dynamic_n.py` | the main loop for dense GEMMs, with a run-time tile N and TMA multicast |
| `wgmma_codegen.py` | its consumers' K loop, as generated PTX |
| `pipeline.py` | the producer-consumer protocol, and the stage counter of both main loops |
| `signal_warp.py`, `smem_channel.py` | the warp that sets tile flags, and messages between partitions |
"""
