"""This package holds the host side of GEMMs on one GPU.

`builder.py` turns tensors into a `GemmProblem`, takes a `GemmConfig` from `heuristics/`, and has one of `backends/`
build the kernel launch. `linear.py` and `grouped.py` are the entry points.
"""
