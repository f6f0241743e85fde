"""Run the cases of `bench all` within a time budget.

Cases run in batches: a dry run collects a batch's kernels, a process pool compiles them, and then each case is timed.
"""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

import torch

from distgemm.bench.results import Results, RunEnvironment, SuiteResult
from distgemm.bench.suite.cases import BenchmarkCase
from distgemm.bench.suite.measure import measure_case
from distgemm.bench.suite.startup import measure_startup
from distgemm.bench.suite.tables import format_summary
from distgemm.comm.group import Group
from distgemm.runtime.compile_pool import CompilePool, serialize_compile_job
from distgemm.runtime.dry_run import enter_dry_run
from distgemm.runtime.launch import KernelLaunch
from distgemm.spawn.cuda_graph import meet_threads
from distgemm.spawn.outcome import RankError
from distgemm.spawn.pool import MAX_POOLS
from distgemm.spawn.run import run_ranks

MAX_BATCH_SIZE = 32
ESTIMATED_CASE_SECONDS = 1.5  # including compilation
MIN_CASE_TIMEOUT_SECONDS = 120
MAX_CASE_TIMEOUT_SECONDS = 600
MAX_CACHED_MEMORY_FRACTION = 0.2

CaseFunction = Callable[[Group, BenchmarkCase], Any]


class BenchmarkSuite:
    """Runs cases in order, and starts none after `budget_seconds`.

    Attributes:
        pending: the cases that have not run.
        failures: each case that failed, with the outcome of its failing rank.
    """

    def __init__(self, cases: Sequence[BenchmarkCase], budget_seconds: float) -> None:
        self.pending = list(cases)
        self.failures: list[tuple[BenchmarkCase, str]] = []
        self._num_cases = len(cases)
        self._budget_seconds = budget_seconds
        self._case_timeout = min(max(budget_seconds, MIN_CASE_TIMEOUT_SECONDS), MAX_CASE_TIMEOUT_SECONDS)
        self._gaps: dict[RunEnvironment, list[SuiteResult]] = {}
        self._start_time = monotonic()

    @property
    def results(self) -> list[Results]:
        """The results so far, by run environment."""
        return [Results(setting, gaps=gaps) for setting, gaps in self._gaps.items()]

    def run(self) -> None:
        """Run until no case is pending or the budget is spent."""
        # The first batch has one case of each feature, so that every feature reports early.
        batch_size = len({case.feature for case in self.pending})
        with CompilePool() as compile_pool:
            while self.pending and self._remaining_seconds > 0:
                batch = self._get_next_batch(batch_size)
                cases_to_compile = [case for case in batch if case.mode != "cpu" and case.feature != "startup"]
                if cases_to_compile:
                    self._precompile(cases_to_compile, compile_pool)
                for case in batch:
                    if self._remaining_seconds > 0:
                        self._run_case(case)
                batch_size = min(int(self._remaining_seconds / ESTIMATED_CASE_SECONDS) + 1, MAX_BATCH_SIZE)

    @property
    def _remaining_seconds(self) -> float:
        return self._budget_seconds - (monotonic() - self._start_time)

    def _print_progress(self, message: str) -> None:
        print(f"{monotonic() - self._start_time:5.1f} s  {message}", file=sys.stderr, flush=True)

    def _get_next_batch(self, max_size: int) -> list[BenchmarkCase]:
        """Return the next cases, limited to as many worker pools as can be alive at the same time."""
        candidates = self.pending[:max_size]
        pool_keys = list(dict.fromkeys((case.world_size, case.mode) for case in candidates))[:MAX_POOLS]
        return [case for case in candidates if (case.world_size, case.mode) in pool_keys]

    def _precompile(self, cases: list[BenchmarkCase], compile_pool: CompilePool) -> None:
        """Compile in parallel every kernel that `cases` need and no cache holds."""
        self._print_progress(f"collecting the kernels of {len(cases)} cases")
        compile_pool.start()
        initial_job_count = len(compile_pool.submitted)
        for case in cases:
            if self._remaining_seconds <= 0:
                break
            try:
                for compile_jobs in self._run_on_ranks(_collect_compile_jobs, case):
                    for kernel_name, compile_job in compile_jobs.items():
                        compile_pool.submit(kernel_name, compile_job)
            except RankError as error:
                self._print_progress(f"cannot precompile {case}: {error}")
        self._print_progress(f"compiling {len(compile_pool.submitted) - initial_job_count} kernels")
        compile_pool.wait(max(self._remaining_seconds, 0))

    def _run_case(self, case: BenchmarkCase) -> None:
        """Time `case`, and record its results or its failure."""
        case_number = self._num_cases - len(self.pending) + 1
        self._print_progress(f"{case_number}/{self._num_cases} {case}")
        try:
            if case.feature == "startup":
                results = measure_startup(case, self._case_timeout)
            else:
                results = self._run_on_ranks(measure_case, case)[0]
        except RankError as error:
            print(error, file=sys.stderr)
            self.failures.append((case, str(error.outcomes[error.rank])))
        else:
            self._gaps.setdefault(results.setting, []).extend(results.gaps)
            for gap in results.gaps:
                print(f"{'':9}{format_summary(gap)}", file=sys.stderr, flush=True)
        self.pending.remove(case)

    def _run_on_ranks(self, function: CaseFunction, case: BenchmarkCase) -> list[Any]:
        run_on_rank = partial(_run_and_free_cache, function, case)
        return run_ranks(run_on_rank, case.world_size, mode=case.mode, timeout=self._case_timeout)


def _is_first_rank_of_process(group: Group) -> bool:
    """In mode "sliced" the ranks are threads of one process, and share its allocator and kernel cache."""
    return group.mode != "sliced" or group.rank == 0


def _run_and_free_cache(function: CaseFunction, case: BenchmarkCase, group: Group) -> Any:
    """Run `function`, and then empty a large allocator cache, because several worker pools may share one GPU."""
    result = function(group, case)
    if group.device.type == "cuda":
        group.synchronize()
        meet_threads(group)
        _, total_bytes = torch.cuda.mem_get_info()
        is_cache_large = torch.cuda.memory_reserved() > MAX_CACHED_MEMORY_FRACTION * total_bytes
        if is_cache_large and _is_first_rank_of_process(group):
            gc.collect()
            torch.cuda.empty_cache()
    return result


def _collect_compile_jobs(group: Group, case: BenchmarkCase) -> dict[str, bytes]:
    """Dry-run `case`, and return a serialized compile job for each kernel that no cache holds."""
    compile_jobs: dict[str, bytes] = {}

    def record_cache_miss(kernel_name: str, launch: KernelLaunch, arch: int) -> None:
        if kernel_name not in compile_jobs:
            compile_jobs[kernel_name] = serialize_compile_job(launch, arch)

    if case.style == "compiled":  # `torch.compile` launches the same kernels as an eager call
        case = case._replace(style="eager")
    if _is_first_rank_of_process(group):  # the other threads would find the same kernels, sequentially
        with enter_dry_run(record_cache_miss):
            measure_case(group, case)
    return compile_jobs
