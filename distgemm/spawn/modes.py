"""The rank modes, and what each needs from the machine."""

from dataclasses import dataclass

import torch

REAL_MODES = ("gpus", "sliced", "shared", "cpu")  # mode "scale" simulates the peers
MODES = (*REAL_MODES, "scale")
MAX_SLICES = 8
DEFAULT_TIMEOUT = 120.0


class ModeError(ValueError):
    """This machine, or this launch, cannot provide the ranks that were asked for."""


@dataclass(frozen=True, order=True)
class RankConfig:
    """Everything that is fixed when ranks start. Calls with equal configurations can share processes."""

    mode: str
    ranks: int
    interpret: bool = False
    env: tuple[tuple[str, str], ...] = ()
    timeout: float = DEFAULT_TIMEOUT

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}; got {self.mode!r}")
        if not isinstance(self.ranks, int) or self.ranks < 1:
            raise ValueError(f"ranks must be an integer of at least 1; got {self.ranks!r}")
        if self.interpret and self.mode != "cpu":
            raise ValueError(f"interpret=True needs mode 'cpu'; got {self.mode!r}")
        if not self.timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds; got {self.timeout!r}")

    def __str__(self) -> str:
        return f"{self.mode}{self.ranks}" + ("-interpreted" if self.interpret else "")

    @property
    def is_single_process(self) -> bool:
        """Whether all ranks are threads of one process."""
        return self.mode in ("sliced", "scale")

    @property
    def num_real_ranks(self) -> int:
        """The number of ranks that run the function. Simulated peers do not."""
        return 1 if self.mode == "scale" else self.ranks


def get_unsupported_reason(mode: str, ranks: int) -> str | None:
    """Return why this machine cannot run `ranks` ranks in `mode`, or None if it can."""
    if mode == "cpu":
        return None
    required_gpus = ranks if mode == "gpus" else 1
    available_gpus = torch.cuda.device_count()
    if available_gpus < required_gpus:
        return f"mode {mode!r} on {ranks} ranks needs {required_gpus} GPU(s), and this machine has {available_gpus}"
    if mode == "sliced" and ranks > MAX_SLICES:
        return f"mode 'sliced' runs at most {MAX_SLICES} ranks; got {ranks}"
    return None
