"""This package selects a GEMM's configuration: it lists the candidates, and takes the shortest estimated time."""
