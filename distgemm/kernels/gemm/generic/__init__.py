"""This package holds the GEMM main loop that runs on every architecture, through `tl.dot`."""
