"""Order a transfer around a GEMM on one stream, and set the flags and the rate limit that make them overlap.

Overlap uses programmatic dependent launch (PDL), which two flags control:

- `launch_pdl` lets a kernel's CTAs start before the previous kernel has ended.
- `overlap_previous` makes those CTAs skip `griddepcontrol.wait`, so they also do their work before it has ended.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from distgemm.comm.transports.peer_launches import make_send_recv_launch, split_send_recv
from distgemm.runtime.launch import KernelLaunch

# Senders stay just under the link's rate. That keeps its queue short, and a long queue stalls the GEMM's own loads.
DEFAULT_LINK_FRACTION = 0.9

# It takes the keyword `overlap_previous`, like `partial(gemm.build_with, scheduler, epilogue)`.
GemmLaunchBuilder = Callable[..., list[KernelLaunch]]


class LaunchOrder(Enum):
    """The position of a transfer's kernels relative to the GEMM."""

    TRANSFER_FIRST = auto()  # transfer, GEMM: the GEMM may read rows as they arrive
    GEMM_FIRST = auto()  # GEMM, transfer: the senders read output tiles as the GEMM signals them
    SEND_GEMM_RECV = auto()  # senders, GEMM, receivers: neither reads the other's data


class RateLimit(NamedTuple):
    """The senders move `bytes_per_interval` in each interval, at `link_fraction` of `link_gbs`. 0 bytes is no limit."""

    bytes_per_interval: float
    link_gbs: float
    link_fraction: float = DEFAULT_LINK_FRACTION

    @property
    def interval_ns(self) -> int:
        return int(self.bytes_per_interval / (self.link_fraction * self.link_gbs))  # 1 GB/s is 1 byte/ns


def order_launches(
    order: LaunchOrder,
    transfer: KernelLaunch,
    build_gemm: GemmLaunchBuilder | None,
    rate_limit: RateLimit,
    overlap: bool = True,
) -> list[KernelLaunch]:
    """Return the launches of a transfer and a GEMM in stream order.

    Args:
        order: Which of the two starts first.
        transfer: A launch of `send_recv_kernel`. The caller launches its handshake or barrier earlier.
        build_gemm: Returns the GEMM's launches. None if the GEMM's output is empty.
        rate_limit: Applies to the senders while they overlap with the GEMM.
        overlap: If False, the two run one after the other with no rate limit. SEND_GEMM_RECV then runs the GEMM first.
    """
    gemm_starts_early = overlap and order is not LaunchOrder.GEMM_FIRST
    gemm = build_gemm(overlap_previous=gemm_starts_early) if build_gemm else []
    if not overlap:
        return [transfer, *gemm] if order is LaunchOrder.TRANSFER_FIRST else [*gemm, transfer]

    comm, sender, receiver, num_sender_ctas, _ = transfer.args
    transfer = make_send_recv_launch(
        comm,
        replace(sender, interval_ns=rate_limit.interval_ns),
        num_sender_ctas,
        receiver,
        transfer.grid - num_sender_ctas,
        overlap_previous=order is LaunchOrder.GEMM_FIRST,
        # The GEMM leaves space for one communication CTA per SM. CTAs that precede it are distributed one per SM only
        # if they start on an idle GPU, so they launch without PDL.
        launch_pdl=order is LaunchOrder.GEMM_FIRST,
    )
    if order is LaunchOrder.GEMM_FIRST:
        return [*gemm, transfer]
    if order is LaunchOrder.TRANSFER_FIRST:
        return [transfer, *gemm]
    senders, receivers = split_send_recv(transfer)
    return [senders, *gemm, replace(receivers, launch_pdl=True)]  # the receivers start while the GEMM runs
