"""These functions run on each rank of a suite.

A wrong result is returned as a failed check instead of being raised, so that all ranks keep making the same calls.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from distgemm.bench.timing import Call, benchmark_interleaved, get_run_environment
from distgemm.cases.operands import use_format_precision
from distgemm.comm.bootstrap.multicast import DISABLE_VARIABLE, OVERLAP_VARIABLE, NoMulticast
from distgemm.comm.bootstrap.reasons import NoPeerMemory
from distgemm.comm.group import Group
from distgemm.compat.torch_api import TorchDispatchMode
from distgemm.doctor.cases import OpCase, get_comm_backend_name, get_gemm_backend_name
from distgemm.doctor.catalogue import OperationCheck
from distgemm.doctor.report import CheckResult, CheckTiming, make_failure
from distgemm.hardware import detect_gpus

VERIFY_ROUNDS = 3
TIMING_REPEATS = 5

_GEMM_OPERATOR_NAME = re.compile(r"(mm|mv|dot)(_|$)")  # matches torch's addmm, _grouped_mm and so on
_REPORT_ADVICE = "Report it, and attach the doctor's report."
_VISIBLE_DEVICES_ADVICE = "Give all ranks of a node the same CUDA_VISIBLE_DEVICES; with Slurm, use --gpus-per-node."
_MULTICAST_ADVICE = {
    NoMulticast.EQUAL_INDICES: _VISIBLE_DEVICES_ADVICE,
    NoMulticast.OVERLAP_ALLOWED: f"Unset {OVERLAP_VARIABLE}: distgemm sets it by itself where it is needed.",
    NoMulticast.DISABLED: f"Unset {DISABLE_VARIABLE}.",
    NoMulticast.UNAVAILABLE: "Check that nvidia-fabricmanager is running, and that TORCH_SYMMMEM is unset. A virtual "
    "machine may have no multicast.",
}

# `verify_operation` leaves its case here for `time_operation`. Thread ranks share the table, so the key is the group.
_verified_cases: dict[Group, OpCase] = {}


def check_startup(group: Group) -> CheckResult:
    """Report the outcome of the group's own start-up check of peer memory and multicast."""
    detail = f"mode {group.mode} on {get_run_environment(group).chip}"
    if group.size == 1:
        return CheckResult("ok", detail)

    if group.peer_transport is None:
        detail += f", without peer memory: {group.no_peers}"
        if group.no_peers_code is NoPeerMemory.FAILED_CHECK:
            advice = "Jobs still run, on NCCL. Free 512 MiB on each GPU, and let the ranks see each other's GPUs."
            return make_failure(detail, f"{advice} If it still fails: {_REPORT_ADVICE}")
        if group.device.type == "cuda":
            advice = "Such a group uses NCCL. For overlap, keep groups in one node and one NVLink domain."
            return CheckResult("warning", detail, advice)
        return CheckResult("ok", detail)

    if group.no_multicast is NoMulticast.FAILED_CHECK:
        return make_failure(f"{detail}: {group.no_multicast.value}", f"Jobs still run, without it. {_REPORT_ADVICE}")
    detail += ", with peer memory"
    if group.supports_nvls:
        detail += " and in-switch (NVLS) reduction"
    if group.mode == "shared":
        gpu_count = len(detect_gpus())
        if gpu_count >= group.size:
            detail += f"; {group.size} ranks share GPUs, although the node has {gpu_count}"
            return CheckResult("warning", detail, f"Ranks on one GPU are time-sliced. {_VISIBLE_DEVICES_ADVICE}")
    if group.mode == "gpus" and group.no_multicast:
        detail += f", but without in-switch (NVLS) reduction: {group.no_multicast.value}"
        return CheckResult("warning", detail, _MULTICAST_ADVICE[group.no_multicast])
    return CheckResult("ok", detail)


def verify_operation(group: Group, check: OperationCheck) -> CheckResult:
    """Run the operation of `check` several times, compare each result, and record which backends ran it."""
    skip_reason = get_skip_reason(group, check.path)
    if skip_reason:
        return CheckResult("skipped", skip_reason)

    with apply_check_settings(check, group):
        case = check.build_case(group)
        _verified_cases[group] = case
        zero_input = torch.zeros_like(case.x) if isinstance(case.x, Tensor) else case.x.map(torch.zeros_like)
        results = []
        for _ in range(VERIFY_ROUNDS):
            for _ in range(2):  # so that neither half of a double buffer still holds the expected result
                case.run(zero_input)
            results.append(case.run(case.x))
        with _FallbackDetector() as detector:
            results.append(case.run(case.x))
    group.synchronize()

    backends = []
    if check.has_gemm:
        backends.append(get_gemm_backend_name(group) if detector.saw_gemm else "distgemm")
    if group.size > 1:
        backends.append(get_comm_backend_name(group) if detector.saw_collective else "distgemm")
    ran_on = " + ".join(dict.fromkeys(backends))

    try:
        for result in results:
            case.reference.assert_matches(result)
    except AssertionError as error:
        message = " ".join(str(error).split())
        return CheckResult(
            status="failed",
            detail=f"wrong result on rank {group.rank}: {message}",
            advice=f"{get_workaround(check, group.size)} {_REPORT_ADVICE}",
            ran_on=ran_on,
        )
    return CheckResult("ok", ran_on=ran_on)


def time_operation(group: Group, check: OperationCheck) -> CheckTiming:
    """Time the case that `verify_operation` has just passed, and its baseline.

    This is a separate call to the ranks, so that a baseline that hangs does not lose the result of the verification.
    """
    case = _verified_cases.pop(group)
    calls: dict[str, Call] = {"distgemm": lambda: case.run(case.x)}
    if case.baseline:
        calls["baseline"] = case.baseline.run
    repeats = TIMING_REPEATS if group.mode in ("gpus", "sliced") else 1  # the other modes are slow
    with apply_check_settings(check, group):
        times_us = benchmark_interleaved(group, calls, repeats=repeats, rounds=repeats, graphed=case.supports_graphs)
    source = get_run_environment(group).source
    if group.mode == "shared":
        source += ", by time-sliced ranks"
    return CheckTiming(
        source=source,
        time_us=times_us["distgemm"],
        baseline=case.baseline.name if case.baseline else None,
        baseline_us=times_us.get("baseline"),
    )


def get_skip_reason(group: Group, path: str) -> str | None:
    """Return why forcing `path` would only run another algorithm, or None if the group supports it."""
    if path == "nccl":
        return None if group.process_group_transport else "ranks that are threads have no NCCL"
    if path != "peer" and group.peer_transport is None:
        return group.no_peers
    if path == "switch" and not group.supports_nvls:
        return "the group has no in-switch (NVLS) reduction"
    return None


def get_workaround(check: OperationCheck, world_size: int) -> str:
    """Return advice for a user on whose machine `check` has failed."""
    if world_size == 1:
        return "Do not use this operation in this format here, and try the Triton version that your torch requires."
    if check.path == "nccl":
        return "Run with NCCL_DEBUG=WARN to see NCCL's log. In a container, allow more shared memory."
    return 'Until it is fixed, use dg.init(path="nccl").'


@contextmanager
def apply_check_settings(check: OperationCheck, group: Group) -> Iterator[None]:
    """Disable autograd, force the check's path and, on a single rank, set its FP32 precision."""
    # The precision is process-wide, so thread ranks would race to set and restore it.
    precision = use_format_precision(check.precision) if group.size == 1 else nullcontext()
    with torch.no_grad(), group.using(check.path), precision:
        yield


class _FallbackDetector(TorchDispatchMode):
    """This mode records whether torch ran a GEMM or a collective. distgemm's kernels bypass the dispatcher."""

    saw_gemm = False
    saw_collective = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_gemm |= bool(_GEMM_OPERATOR_NAME.search(operator.overloadpacket.__name__))
        self.saw_collective |= operator.namespace == "c10d"
        return operator(*args, **(kwargs or {}))
