"""The benchmark suite of `distgemm bench all`."""
