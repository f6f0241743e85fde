"""This module runs the checks in order, and continues after one that fails, crashes or hangs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import NamedTuple, TypeVar

import torch

from distgemm.comm.bootstrap.launchers import LaunchEnv
from distgemm.comm.group import Group
from distgemm.compat.triton_api import INTERPRETED
from distgemm.doctor import catalogue, devices, operations, software
from distgemm.doctor.catalogue import CheckSuite, OperationCheck
from distgemm.doctor.isolated_call import IsolatedCall, IsolatedCallError
from distgemm.doctor.precompile import precompile_suites
from distgemm.doctor.report import CheckResult, DoctorReport, make_failure
from distgemm.spawn import serialization
from distgemm.spawn.external_ranks import get_external_ranks
from distgemm.spawn.modes import RankConfig, get_unsupported_reason
from distgemm.spawn.outcome import unwrap_outcomes
from distgemm.spawn.pool import run_in_pool
from distgemm.testing import ModeError, RankError, close_pools, run_ranks

T = TypeVar("T")

logger = logging.getLogger(__name__)

# These section and check names are stored in the report.
MACHINE_SECTION = "this machine"
STARTUP_CHECK = "start-up"
GPU_CHECK = "GPUs"
MACHINE_CHECKS: dict[str, Callable[[], CheckResult]] = {
    "versions": software.check_versions,
    "NCCL": software.check_nccl,
    "launcher": software.check_launcher,
    "MPI": software.check_mpi,
    "driver": devices.check_driver,
    GPU_CHECK: devices.check_gpus,
    "NVLink": devices.check_nvlink,
    "peer access": devices.check_peer_access,
}
MAX_HANGS = 3  # per suite; the remaining checks would most likely hang too


class DoctorOptions(NamedTuple):
    """These are the command-line options that select and limit the checks."""

    ranks: int | None = None
    mode: str | None = None
    only: str = ""  # a substring of the names of the operation checks to run
    timeout: float = 120.0  # seconds for each check


class DoctorRunner:
    """The runner executes the checks and records their results in `report`.

    Under a launcher, every process creates one. Rank 0's also runs the checks that need no other rank, and its report
    is the one that is saved.
    """

    def __init__(
        self, launch_env: LaunchEnv, options: DoctorOptions, report: DoctorReport, show_progress: Callable[[str], None]
    ) -> None:
        self._launch_env = launch_env
        self._options = options
        self._report = report
        self._show_progress = show_progress
        self._single_device_checks = self._filter_checks(catalogue.list_single_device_checks())
        self._path_checks = self._filter_checks(catalogue.list_path_checks())
        self._multi_rank_checks = self._path_checks + self._filter_checks(catalogue.list_multi_rank_format_checks())

    def run(self) -> None:
        """Run the machine checks, then each suite. Raises ValueError if `options.only` selects no check."""
        has_multi_rank_checks = bool(self._multi_rank_checks) and self._options.ranks != 1
        if not self._single_device_checks and not has_multi_rank_checks:
            raise ValueError(f"--only: no check has {self._options.only!r} in its name; try linear, moe or int4")

        is_rank_zero = self._launch_env.rank == 0
        if is_rank_zero:
            self._check_machine()
        # This process forks, so it reads the check's result instead of initializing CUDA.
        gpu_result = self._report.sections.get(MACHINE_SECTION, {}).get(GPU_CHECK)
        has_gpu = gpu_result is not None and gpu_result.status in ("ok", "warning") and not INTERPRETED

        suites = [suite for suite in self._select_suites(has_gpu) if is_rank_zero or suite.mode is None]
        for suite in suites:
            self._report.add_section(suite.title, [STARTUP_CHECK, *(check.name for check in suite.checks)])
        self._report.save()
        if has_gpu and self._options.mode != "cpu":
            self._precompile(suites)

        for suite in suites:
            if self._start_ranks(suite):
                self._run_suite(suite)
            else:
                self._abort_suite(suite, "the ranks did not start")
            if has_gpu:  # a GPU in exclusive-process mode could not start the next suite's ranks
                close_pools()
        self._report.save()

    def _filter_checks(self, checks: list[OperationCheck]) -> list[OperationCheck]:
        return [check for check in checks if self._options.only in check.name]

    def _check_machine(self) -> None:
        """Run the machine checks concurrently, each in a child process."""
        self._report.add_section(MACHINE_SECTION, list(MACHINE_CHECKS))
        calls = {name: IsolatedCall(check, self._options.timeout) for name, check in MACHINE_CHECKS.items()}
        for name, call in calls.items():
            self._begin_check(MACHINE_SECTION, name)
            try:
                result = call.wait_for_result()
            except IsolatedCallError as error:
                advice = "Check that nvidia-smi and pip check work. If they do, report it with the doctor's report."
                result = make_failure(error.summary, advice, error.traceback_text)
            self._report.record(MACHINE_SECTION, name, result)

    def _select_suites(self, has_gpu: bool) -> list[CheckSuite]:
        """Return the non-empty suites for this machine and these options."""
        mode = "gpus" if has_gpu and self._options.mode != "cpu" else "cpu"
        suites = [CheckSuite(world_size=1, mode=mode, checks=self._single_device_checks)]
        world_size = self._get_world_size(has_gpu)
        if world_size != 1:
            suites += self._select_multi_rank_suites(world_size, has_gpu)
        return [suite for suite in suites if suite.checks]

    def _get_world_size(self, has_gpu: bool) -> int:
        if self._options.ranks:
            return self._options.ranks
        if self._launch_env.launcher:
            return self._launch_env.size
        gpu_count = torch.cuda.device_count() if has_gpu else 0
        return max(gpu_count, 2)

    def _select_multi_rank_suites(self, world_size: int, has_gpu: bool) -> list[CheckSuite]:
        mode, reason = self._select_multi_rank_mode(world_size, has_gpu)
        logger.debug("doctor: world_size=%d uses mode=%s, because %s", world_size, mode, reason)
        suites = [CheckSuite(world_size=world_size, mode=mode, checks=self._multi_rank_checks)]
        if mode == "sliced" and not self._options.mode:
            # Thread ranks exercise concurrent kernels, but only processes exercise NCCL and the peer-memory setup.
            suites.append(CheckSuite(world_size=2, mode="shared", checks=self._path_checks))
        return suites

    def _select_multi_rank_mode(self, world_size: int, has_gpu: bool) -> tuple[str | None, str]:
        """Return the rank mode, which is None for the launcher's processes, and the reason for it."""
        if self._launch_env.launcher:
            return None, "a launcher has started the ranks"
        if self._options.mode:
            return self._options.mode, "--mode selects it"
        if not has_gpu:
            return "cpu", "there is no usable GPU"
        if not get_unsupported_reason("gpus", world_size):
            return "gpus", "there is a GPU for each rank"
        if not get_unsupported_reason("sliced", world_size):
            return "sliced", "there are fewer GPUs than ranks"
        return "shared", "there are fewer GPUs than ranks, and one GPU cannot be partitioned among them"

    def _precompile(self, suites: list[CheckSuite]) -> None:
        self._show_progress("compiling")
        try:
            IsolatedCall(partial(precompile_suites, suites), self._options.timeout).wait_for_result()
        except IsolatedCallError as error:
            self._show_progress(f"each check will compile its own kernels ({error.summary})")

    def _start_ranks(self, suite: CheckSuite) -> bool:
        """Run the start-up check, and return whether the ranks started."""
        self._begin_check(suite.title, STARTUP_CHECK)
        try:
            result = _get_worst_result(self._call_on_ranks(suite, operations.check_startup))
        except (RuntimeError, ModeError) as error:
            if isinstance(error, ModeError):
                advice = "Omit --ranks and --mode, or change them."
            else:
                advice = "Fix any failure above, free the GPUs' memory, and run with NCCL_DEBUG=WARN for details."
            self._report.record(suite.title, STARTUP_CHECK, _convert_to_failure(error, advice))
            return False
        self._report.record(suite.title, STARTUP_CHECK, result)
        return True

    def _run_suite(self, suite: CheckSuite) -> None:
        """Verify and time each check, until the launched ranks are lost or MAX_HANGS checks have hung."""
        hang_count = 0
        timing_enabled = True
        for check in suite.checks:
            self._begin_check(suite.title, check.name)
            is_verified = False
            ranks_are_lost = False
            start_time = monotonic()
            try:
                rank_results = self._call_on_ranks(suite, partial(operations.verify_operation, check=check))
                result = _get_worst_result(rank_results)
                is_verified = True
                if result.status == "ok" and timing_enabled:
                    timings = self._call_on_ranks(suite, partial(operations.time_operation, check=check))
                    result = replace(result, timing=timings[0])
            except RuntimeError as error:
                # The elapsed time identifies a hang, whether the ranks or their parent timed out first.
                if monotonic() - start_time >= self._options.timeout:
                    hang_count += 1
                if suite.mode is None:
                    ranks_are_lost = get_external_ranks().is_hung or not isinstance(error, RankError)
                if is_verified:
                    timing_enabled = False  # a broken NCCL would fail every later baseline too
                    advice = "Its result was correct, but timing it failed, so no later check is timed."
                else:
                    advice = operations.get_workaround(check, suite.world_size)
                advice += " If the machine is only slow, raise --timeout; otherwise report it."
                result = _convert_to_failure(error, advice)
            self._report.record(suite.title, check.name, result)

            if ranks_are_lost:
                self._abort_suite(suite, "a launched rank died or hung; doctor replaces ranks only without a launcher")
                return
            if hang_count == MAX_HANGS:
                self._abort_suite(suite, f"{hang_count} checks hung: select others with --only")
                return

    def _call_on_ranks(self, suite: CheckSuite, function: Callable[[Group], T]) -> list[T]:
        timeout = self._options.timeout
        if suite.mode is None:
            return run_ranks(function, suite.world_size, mode=self._options.mode, timeout=timeout)
        unsupported_reason = get_unsupported_reason(suite.mode, suite.world_size)
        if unsupported_reason:
            raise ModeError(unsupported_reason)
        interpret = INTERPRETED and suite.mode == "cpu"
        rank_config = RankConfig(mode=suite.mode, ranks=suite.world_size, interpret=interpret, timeout=timeout)
        # Unlike `run_ranks`, this starts worker processes even under a launcher.
        return unwrap_outcomes(run_in_pool(serialization.dumps(function), rank_config))

    def _begin_check(self, section: str, name: str) -> None:
        counts = self._report.status_counts
        check_number = counts.total() - counts["not run"] + 1
        self._show_progress(f"{check_number}/{counts.total()} {section}: {name}")
        self._report.begin_check(section, name)

    def _abort_suite(self, suite: CheckSuite, reason: str) -> None:
        """Record `reason` for each check of `suite` that has not run."""
        for name, result in self._report.sections[suite.title].items():
            if result.status == "not run":
                self._report.record(suite.title, name, CheckResult("not run", reason))


def _get_worst_result(rank_results: list[CheckResult]) -> CheckResult:
    return max(rank_results, key=lambda result: (result.status == "failed", result.status == "warning"))


def _convert_to_failure(error: Exception, advice: str) -> CheckResult:
    """Return a failure whose detail is the first line of `error`, and whose traceback is the other lines."""
    summary, _, traceback = str(error).partition("\n")
    return make_failure(summary, advice, traceback.strip())
