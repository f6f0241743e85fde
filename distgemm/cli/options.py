"""The options that several commands have in common."""

from collections.abc import Collection
from typing import Annotated

import typer

from distgemm.cases.operands import FORMAT_PRESETS
from distgemm.kernels.comm.signal_pad import MAX_RANKS
from distgemm.testing import MODES

DEFAULT_TOKENS = "1,16,128,1024,8192"
SIZE_MULTIPLIERS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}

Ranks = Annotated[
    int | None, typer.Option(min=1, max=MAX_RANKS, help="The number of ranks to start without a launcher.")
]
Mode = Annotated[
    str | None, typer.Option(help=f"The rank mode: one of {', '.join(MODES)}. Default: the best available.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FormatName = Annotated[
    str, typer.Option("--format", help=f"WEIGHT or WEIGHT:ACTIVATIONS, from {', '.join(FORMAT_PRESETS)}.")
]
Eager = Annotated[bool, typer.Option("--eager", help="Use no CUDA graph, so that CPU launch overhead is included.")]
Tokens = Annotated[str, typer.Option(help="Comma-separated token counts.")]


def parse_choices(flag: str, text: str | None, choices: Collection[str]) -> list[str]:
    """Parse the value of `flag`, such as "dense,fp8", into distinct members of `choices`. None selects them all."""
    if text is None:
        return list(choices)
    names = text.lower().replace(",", " ").split() or [""]
    for name in names:
        if name not in choices:
            # Only --ranks has a long list of choices, which are consecutive integers.
            choices_text = ", ".join(choices) if len(choices) < 20 else f"1 to {len(choices)}"
            raise ValueError(f"{flag} has {name!r:.40}: use one or more of {choices_text}")
    return list(dict.fromkeys(names))
