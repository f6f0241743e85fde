"""This package holds all device code. The host code that compiles and launches it is in `distgemm.runtime`.

| module | contents |
| --- | --- |
| `gemm/` | GEMM main loops, and the operands, tile schedulers and epilogues that they are composed with |
| `comm/` | collectives over peer memory, and the MoE all-to-all |
| `moe/` | top-k routing, the sort by expert, permute and unpermute |
| `elementwise/` | activations, quantization, RMSNorm and RoPE |
| `arch/` | inline PTX, and its emulation for Triton's interpreter |
| `struct.py` | `KernelStruct`, the base class of composite kernel arguments |
| `tensor_views.py` | tile loads and stores, by TMA or by masked pointers |
"""
