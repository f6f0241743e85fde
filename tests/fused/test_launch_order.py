"""The order, flags and rate limit that `order_launches` gives a transfer and a GEMM, and the log of the decision."""

import logging

import pytest
import torch

from distgemm.comm.transfer import describe_all_gather, sizes_to_slices
from distgemm.comm.transports.peer_launches import build_bulk_round
from distgemm.fused import all_gather_linear
from distgemm.fused.launch_order import LaunchOrder, RateLimit, order_launches
from distgemm.kernels.comm.bulk import overlapped_recv_kernel, send_recv_kernel
from distgemm.runtime.launch import KernelLaunch

from .meta_inputs import H100, make_meta, make_workspace

GEMM = object()  # a placeholder for the GEMM's kernel
RATE_LIMIT = RateLimit(bytes_per_interval=1000, link_gbs=100, link_fraction=0.5)


def make_transfer():
    desc = describe_all_gather(0, sizes_to_slices([64, 64], 64), 0, (128, 64))
    return build_bulk_round(H100, make_workspace(0, 2), make_meta(64, 64), make_meta(128, 64), desc, 0)[1]


def build_gemm(overlap_previous):
    return [KernelLaunch(GEMM, 1, (overlap_previous,))]


@pytest.mark.parametrize(
    ("order", "kernels", "gemm_is_first"),
    [
        (LaunchOrder.TRANSFER_FIRST, [send_recv_kernel, GEMM], False),
        (LaunchOrder.GEMM_FIRST, [GEMM, send_recv_kernel], True),
        (LaunchOrder.SEND_GEMM_RECV, [send_recv_kernel, GEMM, overlapped_recv_kernel], False),
    ],
)
def test_only_the_second_kernel_skips_its_wait_and_the_senders_are_rate_limited(order, kernels, gemm_is_first):
    launches = order_launches(order, make_transfer(), build_gemm, RATE_LIMIT)
    assert [launch.kernel for launch in launches] == kernels
    assert [launch.args[-1] for launch in launches[:2]] == [False, True]
    assert launches[0].launch_pdl is gemm_is_first
    assert all(launch.launch_pdl for launch in launches[1:])
    transfer = launches[1] if gemm_is_first else launches[0]
    assert transfer.args[1].interval_ns == 20


@pytest.mark.parametrize("order", LaunchOrder)
def test_without_overlap_the_transfer_is_unchanged(order):
    transfer = make_transfer()
    launches = order_launches(order, transfer, build_gemm, RATE_LIMIT, overlap=False)
    assert launches[0 if order is LaunchOrder.TRANSFER_FIRST else 1] is transfer
    assert [launch.args[-1] for launch in launches] == [False, False]


@pytest.mark.ranks(2, modes=("cpu",), interpret=True)
def test_the_overlap_decision_is_logged_once_per_shape(group):
    x = torch.zeros(3, 88, dtype=torch.bfloat16, device=group.device)
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("distgemm.fused.overlap")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        for path in ("bulk", "bulk", "packets"):
            with group.using(path):
                all_gather_linear(x, x, group, (3, 3))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    overlapped, sequential = (record.getMessage() for record in records)
    assert "overlaps with the GEMM" in overlapped
    assert "does not overlap with the GEMM: the message is latency-bound" in sequential
