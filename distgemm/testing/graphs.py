"""This module exports the CUDA graph helpers that work in every rank mode."""

from distgemm.spawn.cuda_graph import Graph, meet_threads

__all__ = ["Graph", "meet_threads"]
