"""This module builds Spin's verifier for `ranks.pml`, and runs it on one program for each rank."""

import re
import shutil
import struct
import subprocess
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

# These must equal the model's constants of the same names.
MAX_RANKS = 3
MAX_STEPS = 128
WINDOW_SIZE = 16
NONE = -1
FIRST_TILE_INDEX = 6
HANDSHAKE_WORD_COUNT = 4

MEMORY_LIMIT_MB = 1024
TIMEOUT_S = 120


class Step(NamedTuple):
    """Mirrors `Step` in `workspace.pml`, which documents the fields. `kind` is the name of a Promela mtype."""

    kind: str | None
    peer: int = NONE
    buffer_index: int = NONE
    source_index: int = NONE
    overlaps_gemm: bool = False
    data_id: int = 0
    signature: int = 0
    size_check: int = 0
    write_mask: int = 0
    dependency_mask: int = 0


class Violation(Enum):
    """Names the kinds of protocol violation that the model detects."""

    DEADLOCK = auto()
    FALSE_MISMATCH = auto()
    UNDETECTED_MISMATCH = auto()
    INVALID_READ = auto()


class SpinResult(NamedTuple):
    """Holds the first violation that a search found, if any, and the number of states that it stored."""

    violation: Violation | None
    state_count: int


VIOLATION_PATTERNS = {
    Violation.DEADLOCK: "invalid end state",
    Violation.FALSE_MISMATCH: r"assertion violated +programs\S*has_mismatch",
    Violation.UNDETECTED_MISMATCH: r"assertion violated +!\(programs\S*has_mismatch",
    Violation.INVALID_READ: r"assertion violated .*(data_id|value)==",
}


def find_missing_tools():
    return [tool for tool in ("spin", "gcc") if not shutil.which(tool)]


class Verifier:
    """Compiles the model in `build_directory`. The programs are run-time input, so one build serves all tests."""

    def __init__(self, build_directory):
        self._build_directory = build_directory
        self._run_command("spin", "-a", Path(__file__).with_name("ranks.pml"))
        defines = ["-DSAFETY", "-DNOREDUCE", "-DNOCOMP", "-DSFH", f"-DMEMLIM={MEMORY_LIMIT_MB}"]
        self._run_command("gcc", "-Og", "-w", *defines, "-o", "pan", "pan.c")
        mtypes = re.findall(r'case (\d+): Printf\("([A-Z_]+)"\)', (build_directory / "pan.c").read_text())
        self._mtype_values = {None: 0} | {name: int(value) for value, name in mtypes}

    def _run_command(self, *command, stdin=b""):
        result = subprocess.run(command, input=stdin, cwd=self._build_directory, capture_output=True, timeout=TIMEOUT_S)
        assert result.returncode == 0, result.stdout.decode() + result.stderr.decode()
        return result.stdout.decode()

    def _encode_input(self, programs, disabled_mechanism, mismatched_ranks):
        """Return the bytes that the model's `init` reads, padded to MAX_RANKS programs of MAX_STEPS steps."""
        values = [len(programs), self._mtype_values[disabled_mechanism]]
        for rank in range(MAX_RANKS):
            steps = programs[rank] if rank < len(programs) else []
            assert len(steps) <= MAX_STEPS, f"rank {rank} has {len(steps)} steps, but MAX_STEPS={MAX_STEPS}"
            values += [len(steps), rank in mismatched_ranks]
            padding = [Step(kind=None)] * (MAX_STEPS - len(steps))
            for kind, *fields in steps + padding:
                values += [self._mtype_values[kind], *fields]
        return struct.pack(f"{len(values)}i", *values)

    def verify_programs(self, programs, disabled_mechanism=None, mismatched_ranks=(), max_depth=10_000):
        """Search every interleaving of `programs`, up to the first violation.

        Args:
            programs: A list of steps for each rank.
            disabled_mechanism: The name of a mechanism that the model omits, for a mutant.
            mismatched_ranks: The ranks that must not finish, because a peer's call differs from theirs. If there are
                any, a deadlock is no violation: the real kernels would time out.
            max_depth: The limit of Spin's search depth.

        Raises:
            AssertionError: The search exceeded its depth or memory limit.
        """
        options = ["-n", "-w20", f"-m{max_depth}"]
        if mismatched_ranks:
            options.append("-E")  # ignore invalid end states
        stdin = self._encode_input(programs, disabled_mechanism, mismatched_ranks)
        report = self._run_command("./pan", *options, stdin=stdin)
        state_count = int(float(re.search(r"(\S+) states, stored", report)[1]))
        for violation, pattern in VIOLATION_PATTERNS.items():
            if re.search(f"pan:1: {pattern}", report):
                return SpinResult(violation=violation, state_count=state_count)
        assert "errors: 0" in report, report
        assert not re.search("not completed|too small|MEMLIM|out of memory", report), (
            f"the search is incomplete with max_depth={max_depth} and MEMORY_LIMIT_MB={MEMORY_LIMIT_MB}:\n{report}"
        )
        return SpinResult(violation=None, state_count=state_count)
