"""Reachability in the control-flow graph of PTX. Inline assembly counts as straight-line code."""

import re
from functools import lru_cache

ENTRY = r"\.entry"
NEVER = "(?!)"
_RELEVANT_INSTRUCTION = re.compile(r"\.entry|\$L__BB|global|shared|bar|fence|wait|wgmma|griddep|ret")


@lru_cache(maxsize=4)
def _build_graph(ptx):
    """Return the instructions that access memory, wait or branch, and the indices of each one's successors."""
    statements = re.split(r"[;\n]", re.sub("//.*", "", ptx))
    instructions = [statement.strip() for statement in statements if _RELEVANT_INSTRUCTION.search(statement)]
    labels = {text[:-1]: index for index, text in enumerate(instructions) if re.fullmatch(r"\$L__BB\w+:", text)}
    successors = []
    for index, instruction in enumerate(instructions):
        targets = [labels[label] for label in re.findall(r"\$L__BB\w+(?!\w|:)", instruction)]
        is_unconditional_jump = re.match(r"bra(\.uni)?\s+\$|ret", instruction)
        if index + 1 < len(instructions) and not is_unconditional_jump:
            targets.append(index + 1)
        successors.append(targets)
    return instructions, successors


def is_reachable(ptx, start, goal, avoiding=NEVER):
    """Return whether control can pass from a match of `start` to a match of `goal` without a match of `avoiding`."""
    instructions, successors = _build_graph(ptx)
    start, goal, avoiding = map(re.compile, (start, goal, avoiding))
    pending = []
    for index, instruction in enumerate(instructions):
        if start.search(instruction):
            pending += successors[index]
    visited = set()
    while pending:
        index = pending.pop()
        if index in visited or avoiding.search(instructions[index]):
            continue
        if goal.search(instructions[index]):
            return True
        visited.add(index)
        pending += successors[index]
    return False


def is_always_between(ptx, start, middle, goal):
    """Return whether `goal` is reachable from `start`, and only through `middle`."""
    return is_reachable(ptx, start, goal) and not is_reachable(ptx, start, goal, avoiding=middle)
