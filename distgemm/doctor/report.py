"""This module defines the result of a check, and the JSON report that holds the results."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from distgemm.doctor.redaction import Redactor, get_reported_variables
from distgemm.file_io import write_atomically

REPORT_VERSION = 1
Status = Literal["ok", "warning", "skipped", "failed", "not run"]


@dataclass(frozen=True)
class CheckTiming:
    """This record holds the time of an operation and, if it has a baseline, that baseline's name and time."""

    source: str  # the kind of hardware that was measured
    time_us: float
    baseline: str | None = None
    baseline_us: float | None = None


@dataclass(frozen=True)
class CheckResult:
    """This record holds the outcome of one check."""

    status: Status
    detail: str = ""
    advice: str = ""  # what the user can do about a failure or a warning
    traceback: str = ""
    ran_on: str = ""  # the backends whose kernels ran
    timing: CheckTiming | None = None


def make_failure(detail: str, advice: str, traceback: str = "") -> CheckResult:
    return CheckResult(status="failed", detail=detail, advice=advice, traceback=traceback)


class DoctorReport:
    """A report holds the results by section and check name, and writes them to `path` unless that is None.

    It is saved before each check with that check marked as failed, so the file is correct even if the check kills
    this process.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.sections: dict[str, dict[str, CheckResult]] = {}
        self._redactor = Redactor()
        self._settings = {name: self._redactor.redact(value) for name, value in get_reported_variables().items()}

    def add_section(self, section: str, names: list[str]) -> None:
        """Add a section whose checks have not run yet."""
        self.sections[section] = dict.fromkeys(names, CheckResult("not run", "doctor ended before this check"))

    def begin_check(self, section: str, name: str) -> None:
        advice = "Run doctor without a launcher: it then survives a rank that crashes, and shows the traceback."
        self.record(section, name, make_failure("doctor was killed or interrupted during this check", advice))
        self.save()

    def record(self, section: str, name: str, result: CheckResult) -> None:
        """Store `result`, with private data removed from its detail and traceback."""
        redact = self._redactor.redact
        self.sections[section][name] = replace(result, detail=redact(result.detail), traceback=redact(result.traceback))

    @property
    def status_counts(self) -> Counter[Status]:
        return Counter(result.status for results in self.sections.values() for result in results.values())

    @property
    def passed(self) -> bool:
        counts = self.status_counts
        return counts["failed"] == 0 and counts["not run"] == 0

    def to_json(self) -> str:
        checks = [
            _serialize_check(section, name, result)
            for section, results in self.sections.items()
            for name, result in results.items()
        ]
        document = {"version": REPORT_VERSION, "passed": self.passed, "settings": self._settings, "checks": checks}
        return json.dumps(document, indent=1)

    def save(self) -> None:
        if self.path:
            write_atomically(self.path, self.to_json() + "\n")


def _serialize_check(section: str, name: str, result: CheckResult) -> dict[str, Any]:
    """Return the JSON object of a check, without its empty fields. The keys are documented in docs/doctor.md."""
    fields: dict[str, Any] = {
        "status": result.status,
        "detail": result.detail,
        "advice": result.advice,
        "traceback": result.traceback,
        "ran_on": result.ran_on,
    }
    if result.timing:
        fields["timing"] = {
            "source": result.timing.source,
            "time_us": result.timing.time_us,
            "rival": result.timing.baseline,
            "rival_us": result.timing.baseline_us,
        }
    return {"section": section, "name": name} | {key: value for key, value in fields.items() if value}
