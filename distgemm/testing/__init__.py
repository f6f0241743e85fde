"""This package runs code on several ranks, on a machine with several GPUs, one, or none."""

from distgemm.spawn.modes import MODES, ModeError
from distgemm.spawn.outcome import Outcome, RankError
from distgemm.spawn.pool import close_pools
from distgemm.spawn.run import choose_mode, run_ranks

__all__ = ["MODES", "ModeError", "Outcome", "RankError", "choose_mode", "close_pools", "run_ranks"]
