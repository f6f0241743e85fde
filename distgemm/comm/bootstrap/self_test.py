"""This module tests a new group's peer memory with the real kernels. Each check raises RuntimeError if it fails."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distgemm.comm.signature import encode_signature
from distgemm.comm.transfer import CollectiveDesc, Slice
from distgemm.comm.transports import peer_launches
from distgemm.comm.transports.peer_memory import PeerMemoryTransport
from distgemm.comm.transports.workspace import SymmetricWorkspace

_ELEMENT_COUNT = 3 * 8192  # three chunks of a 16-bit dtype


def send_probes(workspace: SymmetricWorkspace) -> None:
    """Write one word to every rank. This waits for no peer, since a wait for a lost write would end in a trap."""
    PeerMemoryTransport(workspace, timeout=1).run(peer_launches.build_peer_probe)
    if workspace.memory.is_cuda:
        torch.cuda.current_stream(workspace.memory.device).synchronize()


def check_probes(workspace: SymmetricWorkspace) -> None:
    """Check that every rank's word has arrived. All ranks must have returned from `send_probes`."""
    words = workspace.recv_buffer[: 8 * workspace.world_size].view(torch.int64).tolist()
    missing_ranks = [rank for rank, word in enumerate(words) if word != rank + 1]
    if missing_ranks:
        raise RuntimeError(f"writes from ranks {missing_ranks} did not arrive")


def check_all_reduce(transport: PeerMemoryTransport, algorithms: Sequence[str], dtypes: Sequence[torch.dtype]) -> None:
    """Check an all-reduce with each algorithm and dtype. The inputs are small integers, so the sums are exact."""
    indices = torch.arange(_ELEMENT_COUNT, device=transport.device)
    ranks = torch.arange(transport.workspace.world_size, device=transport.device)
    inputs = (ranks[:, None] + indices) % 3
    expected = inputs.sum(0)
    # A wrong sum raises only at the end, since the peers wait for this rank in each all-reduce.
    failed_algorithms = []
    for algorithm in algorithms:
        for dtype in dtypes:
            actual = _run_all_reduce(transport, algorithm, inputs[transport.rank].to(dtype))
            if not actual.equal(expected.to(dtype)):
                failed_algorithms.append(algorithm)
    if failed_algorithms:
        raise RuntimeError(f"all_reduce with path={failed_algorithms[0]!r} gave a wrong sum")


def _run_all_reduce(transport: PeerMemoryTransport, algorithm: str, x: Tensor) -> Tensor:
    shape = tuple(x.shape)
    signature = encode_signature("all_reduce", x.dtype, x.numel(), shape, "sum", algorithm)
    if algorithm == "switch":
        return transport.run(peer_launches.build_nvls_all_reduce, x, signature)[0]
    full_slices = (Slice(start=0, size=x.numel()),) * transport.workspace.world_size
    desc = CollectiveDesc(signature=signature, sends=full_slices, receives=full_slices, shape=shape, op="sum")
    if algorithm == "packets":
        return transport.run(peer_launches.build_ll_collective, x, desc, x.numel())[0]
    return transport.run(peer_launches.build_bulk_collective, x, desc)[0]
