"""This module fills Triton's cache on all cores, so that the checks, which run one at a time, need not compile."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from distgemm.comm.group import Group
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import DEFAULT_BYTES, SymmetricWorkspace
from distgemm.doctor.catalogue import CheckSuite
from distgemm.doctor.operations import apply_check_settings, get_skip_reason
from distgemm.runtime.compile_pool import CompilePool, serialize_compile_job
from distgemm.runtime.dry_run import enter_dry_run
from distgemm.runtime.launch import KernelLaunch
from distgemm.spawn.green_contexts import create_slice_streams, get_sliced_topology


def precompile_suites(suites: Sequence[CheckSuite]) -> None:
    """Dry-run each check as rank 0 of a group whose other ranks do not exist, and compile the kernels that it needs.

    Errors are ignored here, because the check itself reports them.
    """
    memory = torch.empty(DEFAULT_BYTES["cuda"], dtype=torch.uint8, device="cuda")
    with CompilePool() as pool:

        def submit_compile_job(name: str, launch: KernelLaunch, arch: int) -> None:
            pool.submit(name, serialize_compile_job(launch, arch))

        for suite in suites:
            workspace = SymmetricWorkspace(memory, (memory.data_ptr(),) * suite.world_size, rank=0)
            transport = PeerMemoryTransport(workspace, timeout=1)
            group = Group.from_transport(transport, get_sliced_topology(), "sliced")
            # The stream determines the SM count, and so the kernel configurations.
            is_sliced = suite.mode == "sliced"
            stream = create_slice_streams(1, suite.world_size)[0] if is_sliced else torch.cuda.current_stream()
            with torch.cuda.stream(stream), enter_dry_run(submit_compile_job):
                for check in suite.checks:
                    if get_skip_reason(group, check.path):
                        continue
                    with suppress(Exception), apply_check_settings(check, group):
                        case = check.build_case(group)
                        case.run(case.x)
        pool.wait()
