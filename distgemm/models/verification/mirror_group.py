"""A mirror group lets one rank run a sharded block without its peers."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from distgemm.comm.algorithm import AlgorithmChoice
from distgemm.comm.group import Group
from distgemm.comm.transfer import CollectiveDesc
from distgemm.hardware import DeviceTopology


class _MirrorTransport:
    """This mock of `ProcessGroupTransport` supports only sums in which every rank sends its full tensor."""

    process_group = None

    def __init__(self, size: int) -> None:
        self.size = size

    def run(self, x: Tensor, transfer: CollectiveDesc) -> Tensor:
        if transfer.op != "sum" or tuple(transfer.shape) != tuple(x.shape):
            raise NotImplementedError("a mirror group supports only all_reduce with op='sum'")
        return x * self.size


class _MirrorGroup(Group):
    """This group runs every all-reduce on a `_MirrorTransport`."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        # `Group`'s own initialization is skipped, since it would register this group with the watchdog.
        transport: Any = _MirrorTransport(size)
        self.rank = rank
        self.size = size
        self.device = device
        self.process_group_transport = transport
        self.peer_transport = None
        self.status_table = None
        self.no_peers = "the peers are simulated"
        self.no_peers_code = None
        self.no_multicast = None
        self.topology = DeviceTopology.from_name("h100")
        self.mode = "mirror"
        self.path = "auto"
        self.supports_nvls = False
        self.handle = next(Group._handles)
        self._mesh = None

    def explain(self, collective: str, nbytes: int, unsupported: tuple[str, ...] = ()) -> AlgorithmChoice:
        return AlgorithmChoice("packets", "it makes every all-reduce a single transfer", 0.0)


@cache
def get_mirror_group(rank: int, size: int, device: torch.device) -> Group:
    """Return a group whose peers all send what this rank sends, so that an all-reduce multiplies by `size`."""
    return _MirrorGroup(rank, size, device)
