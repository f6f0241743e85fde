"""This package holds the layer benchmarks of `distgemm run`: an MLP, an MoE layer and whole decoder layers."""
