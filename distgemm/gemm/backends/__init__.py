"""This package has one backend for each GEMM main loop.

To add an architecture, such as Blackwell with `tcgen05`: put its kernel in `kernels/gemm/sm100/`, its candidates and
cost model in `heuristics/`, and a subclass of `base.GemmBackend` here. Then add it to `registry.BACKENDS_BY_ARCH`.
"""
