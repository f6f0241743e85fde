"""Compile kernels on all cores, into Triton's cache on disk.

Much of a compilation is Python, so it takes processes. They fork from one fresh interpreter, which has no CUDA context.
"""

import contextlib
import io
import os
import pickle
import signal
import subprocess
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, Self

import torch
import triton

from distgemm.runtime.launch import KernelLaunch
from distgemm.runtime.process import reduce_kernel, start_interpreter

MAX_WORKERS = 32
FLUSH = b""  # the message that asks for, and then confirms, the end of all earlier jobs


class CompilePool:
    """A pool of compiler processes. A kernel that fails to compile is skipped, and raises when it is next needed.

    Attributes:
        submitted: the keys of the kernels that have been submitted.
    """

    def __init__(self) -> None:
        self.submitted: set[str] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._sender = ThreadPoolExecutor(1)  # sending blocks until the server has imported torch

    def start(self) -> None:
        """Start the server process, unless it is running. The first `submit` does this too."""
        if self._process is None:
            env = {"TRITON_CACHE_DIR": triton.knobs.cache.dir, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            self._process, self._connection = start_interpreter(
                serve_compile_jobs, env=os.environ | env, stdout=subprocess.DEVNULL
            )

    def submit(self, key: str, job: bytes) -> None:
        """Queue a result of `serialize_compile_job`, unless its `key` has been submitted before."""
        if key not in self.submitted:
            self.submitted.add(key)
            self.start()
            self._sender.submit(self._connection.send_bytes, job)

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the jobs that have been submitted so far."""
        if self.submitted:
            self._sender.submit(self._connection.send_bytes, FLUSH)
            with contextlib.suppress(EOFError, ConnectionError):
                if self._connection.poll(timeout):
                    self._connection.recv_bytes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._sender.shutdown(cancel_futures=True)


def serialize_compile_job(launch: KernelLaunch, arch: int) -> bytes:
    """Pickle a launch for `CompilePool.submit`, with kernels by name and tensors without their values."""
    buffer = io.BytesIO()
    _JobPickler(buffer).dump((launch, arch))
    return buffer.getvalue()


class _JobPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor):
            storage_offset = obj.data_ptr() % 16 // obj.itemsize  # preserves the alignment
            return _make_meta_tensor, (tuple(obj.shape), obj.stride(), obj.dtype, storage_offset)
        if isinstance(obj, triton.JITFunction):
            return reduce_kernel(obj)
        return NotImplemented


def _make_meta_tensor(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, storage_offset: int
) -> torch.Tensor:
    return torch.empty(2**48, dtype=dtype, device="meta").as_strided(shape, strides, storage_offset)


def serve_compile_jobs(client: Connection) -> None:
    """Run the server: compile each job, and answer FLUSH. The server and its workers end with the client."""
    num_workers = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    executor = ProcessPoolExecutor(num_workers, get_context("fork"))
    futures: list[Future[None]] = []
    try:
        while True:
            message = client.recv_bytes()
            if message != FLUSH:
                futures.append(executor.submit(_compile_job, message))
                continue
            while wait(futures, timeout=0.1).not_done and not client.poll():
                pass
            client.send_bytes(FLUSH)
    finally:
        os.killpg(0, signal.SIGKILL)


def _compile_job(job: bytes) -> None:
    launch, arch = pickle.loads(job)
    launch.compile(arch)
