"""Targets, tensors and workspaces with which tests call launch builders without a GPU."""

import torch

from distgemm.comm.transports.workspace import SymmetricWorkspace
from distgemm.runtime.target import Target

H100 = Target(90, 132)
NVLINK_GBS = 380


def make_meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_workspace(rank, world_size, link_gbs=NVLINK_GBS):
    return SymmetricWorkspace(make_meta(2**29, dtype=torch.uint8), tuple(range(world_size)), rank, link_gbs=link_gbs)
