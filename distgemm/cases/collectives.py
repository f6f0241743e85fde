"""This module holds the inputs and references of the collectives, `send` and `recv`, and `all_reduce_rms_norm`."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.cases.compare import Reference
from distgemm.cases.inputs import device_normal, device_ternary
from distgemm.cases.sampling import SAMPLE_WIDTH, VARIANT_COUNT, CaseSampler, SampledCase
from distgemm.comm.group import Group
from distgemm.ops import collectives as ops
from distgemm.spawn.cuda_graph import meet_threads

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
UNSHARDED_COLLECTIVES = ("all_reduce", "broadcast")  # these do not divide the array among the ranks
BROADCAST_SOURCE = 0
CHUNK_ELEMENTS = 2**22  # inputs are generated and results checked in chunks, so that neither needs a full-size copy
RMS_NORM_EPS = 1e-6

# Collectives of a given size. As in nccl-tests, `element_count` is that of the full (unsharded) array.


def make_collective_input(
    group: Group, name: str, element_count: int, rank: int, dtype: torch.dtype = torch.int8
) -> Tensor:
    """Return the one-dimensional input of `rank` to the collective `name`."""
    length = element_count // group.size if name == "all_gather" else element_count
    x = torch.empty(length, dtype=dtype, device=group.device)
    for start, stop in _split_range(length):
        x[start:stop] = _generate_input(rank, start, stop, group.device)
    return x


def make_collective_reference(group: Group, name: str, element_count: int) -> Reference:
    """Return this rank's exact result for the inputs of `make_collective_input`."""
    chunks = list(_generate_expected_chunks(group, name, element_count))
    return Reference(expected=torch.cat(chunks))


def count_wrong_elements(group: Group, name: str, element_count: int, result: Tensor) -> Tensor:
    """Return how many elements of this rank's `result` differ from the expected ones, as a scalar tensor."""
    wrong_count = torch.zeros((), dtype=torch.int64, device=group.device)
    start = 0
    for expected in _generate_expected_chunks(group, name, element_count):
        stop = start + len(expected)
        wrong_count += (result[start:stop] != expected.to(result.dtype)).sum()
        start = stop
    return wrong_count


def _generate_expected_chunks(group: Group, name: str, element_count: int) -> Iterator[Tensor]:
    """Yield consecutive chunks of this rank's expected result."""
    length = element_count if name in UNSHARDED_COLLECTIVES else element_count // group.size
    offset = group.rank * length if name in ("reduce_scatter", "all_to_all") else 0
    ranges = [(offset + start, offset + stop) for start, stop in _split_range(length)]
    sources = [BROADCAST_SOURCE] if name == "broadcast" else range(group.size)
    if name in ("all_reduce", "reduce_scatter"):
        for start, stop in ranges:
            yield reduce(torch.add, (_generate_input(source, start, stop, group.device) for source in sources))
    else:
        for source in sources:
            for start, stop in ranges:
                yield _generate_input(source, start, stop, group.device)


def _split_range(length: int) -> list[tuple[int, int]]:
    return [(start, min(start + CHUNK_ELEMENTS, length)) for start in range(0, length, CHUNK_ELEMENTS)]


def _generate_input(rank: int, start: int, stop: int, device: torch.device) -> Tensor:
    """Return elements `start` to `stop` of a rank's input: zeros and ones, whose sums are exact in every dtype.

    Each is the sign bit of a multiplicative hash of the rank and the index, so any range can be generated alone.
    """
    first_key = (rank + 1) << 40
    hashes = torch.arange(first_key + start, first_key + stop, device=device)
    hashes *= 0x2545F4914F6CDD1D
    hashes ^= hashes >> 32
    hashes *= 0x5851F42D4C957F2D
    return (hashes < 0).to(torch.int16)


def make_send_problem(group: Group, element_count: int) -> tuple[Tensor, Reference]:
    """Return this rank's input, and its data after each even rank has sent its input to the next rank."""
    source_rank = group.rank // 2 * 2
    x = device_ternary(group.device, element_count, seed=group.rank)
    expected = device_ternary(group.device, element_count, seed=source_rank)
    return x, Reference(expected=expected)


class RmsNormProblem(NamedTuple):
    """This record holds one rank's arguments of `all_reduce_rms_norm`, and the reference for its normalized output."""

    x: Tensor
    residual: Tensor
    weight: Tensor
    reference: Reference


def make_rms_norm_problem(group: Group, token_count: int, hidden_size: int) -> RmsNormProblem:
    """Build a problem whose sum over the ranks is exact, so that only the norm rounds."""
    terms = device_ternary(group.device, group.size + 1, token_count, hidden_size, seed=0)  # the last is the residual
    weight = device_normal(group.device, hidden_size, seed=1)
    reference = Reference(
        expected=rms_norm_reference(terms.float().sum(0), weight),
        torch_result=rms_norm_reference(terms.sum(0), weight),
    )
    return RmsNormProblem(x=terms[group.rank], residual=terms[-1], weight=weight, reference=reference)


def rms_norm_reference(x: Tensor, weight: Tensor) -> Tensor:
    """Normalize the rows of `x` with torch, in `x.dtype`."""
    return F.rms_norm(x, [x.shape[-1]], weight.to(x), RMS_NORM_EPS)


# Calls of random sizes, with exact results.


def sample_all_reduce(sampler: CaseSampler, path: str) -> SampledCase:
    group = sampler.group
    inputs = sampler.draw_rank_inputs(sampler.draw_row_count(path), sampler.draw_column_count())
    return SampledCase(run=partial(ops.all_reduce, group=group), inputs=[inputs[group.rank]], expected=inputs.sum(0))


def sample_all_gather(sampler: CaseSampler, path: str) -> SampledCase:
    split_sizes = sampler.draw_split_sizes(path)
    gathered = sampler.draw_ternary(VARIANT_COUNT, sum(split_sizes), sampler.draw_column_count())
    return SampledCase(
        run=partial(ops.all_gather, group=sampler.group, sizes=split_sizes),
        inputs=[sampler.get_local_shard(gathered, split_sizes)],
        expected=gathered,
    )


def sample_reduce_scatter(sampler: CaseSampler, path: str) -> SampledCase:
    split_sizes = sampler.draw_split_sizes(path)
    inputs = sampler.draw_rank_inputs(sum(split_sizes), sampler.draw_column_count())
    return SampledCase(
        run=partial(ops.reduce_scatter, group=sampler.group, sizes=split_sizes),
        inputs=[inputs[sampler.group.rank]],
        expected=sampler.get_local_shard(inputs.sum(0), split_sizes),
    )


def sample_all_to_all(sampler: CaseSampler, path: str) -> SampledCase:
    """Draw equal splits for the path "packets", and otherwise split sizes for each sender."""
    group = sampler.group
    column_count = sampler.draw_column_count()
    row_count = sampler.draw_row_count(path)
    send_sizes: list[int] | None = None
    recv_sizes: list[int] | None = None
    if path == "packets":
        sizes_by_sender = [[row_count] * group.size] * group.size
    else:
        sizes_by_sender = [sampler.draw_split_sizes(path) for _ in range(group.size)]
        send_sizes = sizes_by_sender[group.rank]
        recv_sizes = [sizes[group.rank] for sizes in sizes_by_sender]
    inputs = [sampler.draw_ternary(VARIANT_COUNT, sum(sizes), column_count) for sizes in sizes_by_sender]
    received = [sampler.get_local_shard(x, sizes) for x, sizes in zip(inputs, sizes_by_sender, strict=True)]
    return SampledCase(
        run=partial(ops.all_to_all, group=group, send_sizes=send_sizes, recv_sizes=recv_sizes),
        inputs=[inputs[group.rank]],
        expected=torch.cat(received, 1),
    )


def sample_broadcast(sampler: CaseSampler, path: str) -> SampledCase:
    group = sampler.group
    inputs = sampler.draw_rank_inputs(sampler.draw_row_count(path), sampler.draw_column_count())
    src = sampler.random.randrange(group.size)
    run = partial(ops.broadcast, group=group, src=src)
    return SampledCase(run=run, inputs=[inputs[group.rank]], expected=inputs[src])


def sample_send_recv(sampler: CaseSampler, path: str) -> SampledCase:
    """Draw a transfer between two ranks. The other ranks run ahead on the device, and return their own input."""
    group = sampler.group
    inputs = sampler.draw_rank_inputs(sampler.draw_row_count(path), SAMPLE_WIDTH)
    src, dst = sampler.random.sample(range(group.size), 2)

    def run_send_recv(x: Tensor) -> Tensor:
        output = x.clone()
        # A thread rank that ran ahead on the host might load a kernel, which waits for the spinning pair.
        meet_threads(group)
        if group.rank == src:
            ops.send(x, group, dst)
        elif group.rank == dst:
            ops.recv(output, group, src)
        meet_threads(group)
        return output

    expected = inputs[src] if group.rank == dst else inputs[group.rank]
    return SampledCase(run=run_send_recv, inputs=[inputs[group.rank]], expected=expected)


def sample_all_reduce_rms_norm(sampler: CaseSampler, path: str) -> SampledCase:
    """Draw a call that returns only the updated residual, because the normalized output is not exact."""
    group = sampler.group
    inputs = sampler.draw_rank_inputs(sampler.draw_row_count(path), SAMPLE_WIDTH)
    weight = sampler.draw_ternary(SAMPLE_WIDTH)
    residuals = inputs[0]

    def update_residual(x: Tensor, residual: Tensor) -> Tensor:
        _, new_residual = ops.all_reduce_rms_norm(x, residual, weight=weight, group=group)
        return new_residual

    return SampledCase(run=update_residual, inputs=[inputs[group.rank], residuals], expected=inputs.sum(0) + residuals)
