"""The host runtime: compile, load and launch kernels."""
