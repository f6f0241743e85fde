"""Mixture of experts: routing, token dispatch and combine, and the experts' forward and backward passes.

Terms used throughout the package:

- An entry is a (token, k) pair: one of a token's `top_k` selected experts.
- Sorted rows hold one row per entry, grouped by expert, and each expert's rows are padded to whole tiles.
- fc1 is the grouped GEMM with `gate_up`, including the gated activation (GLU). fc2 is the one with `down`.
- H is the hidden size, I the intermediate size, and E the number of local experts.
"""
