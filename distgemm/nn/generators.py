"""This module sets temporary states on torch's default generators: one for all ranks, or one for each rank."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.runtime.dry_run import is_dry_run

# The Philox offsets that one rank may consume in one substream. torch requires a multiple of 4.
SUBSTREAM_LENGTH = 2**34 + 4
OFFSET_MODULUS = 2**62


def has_generator_per_rank(group: Group | None) -> bool:
    """Return whether `group` has several processes. Ranks that are threads of one process share its generators."""
    return group is not None and group.size > 1 and group.process_group is not None


@contextmanager
def use_first_rank_generators(*groups: Group | None) -> Iterator[None]:
    """Make all ranks of `groups` draw the values that the first rank draws. It is a collective that blocks the host.

    A generator whose state equals the first rank's advances as usual. Any other is restored on exit.
    """
    process_groups = [group for group in groups if group and has_generator_per_rank(group)]
    if not process_groups or is_dry_run():
        yield
        return
    saved_states = {}
    try:
        for device in dict.fromkeys((torch.device("cpu"), process_groups[0].device)):
            generator = _get_default_generator(device)
            local_state = generator.get_state()
            shared_state = local_state
            for group in process_groups:
                shared_state = collectives.broadcast(shared_state.to(group.device), group, 0).cpu()
            if not shared_state.equal(local_state):
                saved_states[generator] = local_state
                generator.set_state(shared_state)
        yield
    finally:
        for generator, state in saved_states.items():
            generator.set_state(state)


def synchronize_initialization(layer: torch.nn.Module, *groups: Group | None) -> AbstractContextManager[None]:
    """Return a context in which all ranks of `groups` draw the same initial values for `layer`.

    It is a collective, unless the layer is on the meta device.
    """
    if any(parameter.is_meta for parameter in layer.parameters()):
        return nullcontext()
    return use_first_rank_generators(*groups)


def reserve_substream(group: Group) -> tuple[int, int]:
    """Return the seed and offset of a random stream that no other rank of `group` gets, whatever the ranks' seeds.

    The result depends only on the rank and on the default generator of `group.device`, so activation checkpointing
    reproduces it. That generator advances by the same amount on every rank. Nothing is communicated.
    """
    if group.device.type != "cuda":
        return int(torch.randint(2**62, (), device="cpu")) + group.rank, 0
    # The seed may not change during CUDA graph capture. There the offset is relative to the graph, so each replay
    # draws new values.
    generator = _get_default_generator(group.device)
    seed, offset = generator.get_state().view(torch.int64).tolist()
    end_offset = (offset + group.size * SUBSTREAM_LENGTH) % OFFSET_MODULUS
    _set_generator_position(generator, seed, end_offset)
    local_offset = (offset + group.rank * SUBSTREAM_LENGTH) % OFFSET_MODULUS
    return seed, local_offset


@contextmanager
def use_substream(device: torch.device, seed: int, offset: int) -> Iterator[None]:
    """Draw on `device` from a result of `reserve_substream`, and restore the default generator on exit."""
    generator = _get_default_generator(device)
    saved_state = generator.get_state()
    _set_generator_position(generator, seed, offset)
    try:
        yield
    finally:
        generator.set_state(saved_state)


def _get_default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def _set_generator_position(generator: torch.Generator, seed: int, offset: int) -> None:
    if generator.device.type == "cuda":  # unlike `set_offset`, `set_state` is allowed during graph capture
        generator.set_state(torch.tensor([seed, offset], dtype=torch.int64, device="cpu").view(torch.uint8))
    else:
        generator.manual_seed(seed)
