"""Reason codes for a group that has no peer memory."""

from enum import Enum


class NoPeerMemory(Enum):
    """Tells why a group has no peer memory. Branch on `Group.no_peers_code`; `Group.no_peers` is its text for users."""

    SINGLE_RANK = "the group has one rank"
    UNSUPPORTED_GPU = "the kernels need Ampere or a later GPU"
    MULTI_NODE = "the group spans nodes"
    NO_NVLINK = "NVLink does not join all of the group's GPUs"
    FAILED_CHECK = "peer memory failed its check"
