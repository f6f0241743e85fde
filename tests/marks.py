"""Where tests run."""

import pytest

PROCESSES = ("gpus", "shared", "cpu")  # the modes that have DTensors

on_device = pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret=True)  # a GPU if there is one, or the interpreter
on_device_and_in_torch = pytest.mark.ranks(1, modes=("gpus", "cpu"), interpret="both")
on_gpu = pytest.mark.ranks(1, modes=("gpus",))
isolated_process = pytest.mark.ranks(1, modes=("cpu",))  # in a process of its own
with_dtensors = pytest.mark.ranks(2, 3, modes=PROCESSES)
