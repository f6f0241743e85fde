"""This package provides groups of ranks, their transports, and collectives without autograd."""
