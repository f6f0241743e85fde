"""How a call ended on each rank, and which rank failed first."""

import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self
from unittest import SkipTest

from distgemm.comm.group import Group
from distgemm.spawn import serialization

GRACE_PERIOD_S = 3.0  # for the other ranks to report, once one has failed


@dataclass(frozen=True)
class Outcome:
    """The result of a call on one rank. A rank is "unfinished" if it was still running when the call timed out."""

    rank: int
    state: Literal["returned", "skipped", "raised", "died", "unfinished"]
    value: Any = None
    error: str = ""
    traceback: str = ""
    time: float = field(default_factory=time.time)

    @classmethod
    def from_exception(cls, rank: int, error: BaseException) -> Self:
        """Record an exception as text, so that it can be sent to another process."""
        if isinstance(error, SkipTest):
            return cls(rank, "skipped", error=str(error))
        raise_time = time.time()  # before the traceback is formatted, which is slow
        summary = f"{type(error).__name__}: {error}"
        traceback_text = "".join(traceback.format_exception(error))
        return cls(rank, "raised", error=summary, traceback=traceback_text, time=raise_time)

    def __str__(self) -> str:
        headline = self.error.partition("\n")[0]
        return f"rank {self.rank} {self.state}" + (f": {headline}" if headline else "")


class RankError(RuntimeError):
    """A rank raised, died or hung. `rank` is the first cause, and `outcomes` holds every rank's outcome."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        super().__init__(outcomes)
        self.outcomes = list(outcomes)
        failed = [outcome for outcome in outcomes if outcome.state in ("raised", "died")]
        # A rank that hangs cannot be distinguished from those that wait for it, so all stacks are shown.
        hung = [outcome for outcome in outcomes if outcome.state == "unfinished"]
        self._causes = [min(failed, key=lambda outcome: outcome.time)] if failed else hung
        self.rank = self._causes[0].rank

    def __str__(self) -> str:
        causes = {cause.rank: f"{cause}\n\n{cause.traceback}" for cause in self._causes}
        other_ranks = [str(outcome) for outcome in self.outcomes if outcome.rank not in causes]
        return "\n".join([*causes.values(), *other_ranks])


def run_and_capture(function: bytes, group: Group, abandon_on_error: bool = False) -> Outcome:
    """Run a pickled function on this rank. The value stays pickled, so that sending the outcome cannot fail.

    With `abandon_on_error`, an exception is reported to the peers, which makes the group unusable.
    """
    try:
        value = serialization.loads(function)(group)
        group.synchronize()
        return Outcome(group.rank, "returned", serialization.dumps(value))
    except BaseException as error:
        outcome = Outcome.from_exception(group.rank, error)
        if abandon_on_error and outcome.state == "raised":
            group.abandon(error)
        comm_error = group.get_error()
        if comm_error and comm_error is not error:  # torch reported the kernel's trap first
            return replace(
                outcome, error=f"{outcome.error}\n{comm_error}", traceback=f"{outcome.traceback}{comm_error}\n"
            )
        return outcome


def all_succeeded_or_skipped(outcomes: Sequence[Outcome]) -> bool:
    """Return whether all ranks ended in the same way without an error, and so can run another call."""
    return {outcome.state for outcome in outcomes} in ({"returned"}, {"skipped"})


def unwrap_outcomes(outcomes: Sequence[Outcome]) -> list[Any]:
    """Return every rank's value, or raise RankError or SkipTest."""
    outcomes = [
        replace(outcome, value=serialization.loads(outcome.value, device="cpu")) if outcome.value else outcome
        for outcome in outcomes
    ]
    states = {outcome.state for outcome in outcomes}
    if "skipped" in states and not states & {"raised", "died"}:
        raise SkipTest(next(outcome.error for outcome in outcomes if outcome.state == "skipped"))
    if states != {"returned"}:
        raise RankError(outcomes)
    return [outcome.value for outcome in outcomes]
