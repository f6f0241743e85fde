"""This module registers the collectives as custom operators. They have no gradients; `collectives.py` adds those."""

from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.collectives import Sizes
from distgemm.comm.group import Group
from distgemm.ops.registry import register_custom_op


def _allocate_rows(x: Tensor, row_count: int) -> Tensor:
    """Return an empty tensor like x, with `row_count` as its first dimension."""
    return x.new_empty((row_count, *x.shape[1:]))


@register_custom_op(lambda x, *_: x.new_empty(x.shape))
def all_reduce(x: Tensor, group: Group, op: str, operation_name: str) -> Tensor:
    return collectives.all_reduce(x, group, op, operation_name)


def all_reduce_sum(x: Tensor, group: Group) -> Tensor:
    return all_reduce(x, group, "sum", "all_reduce")


def _fake_all_gather(x: Tensor, group: Group, sizes: Sizes) -> Tensor:
    return _allocate_rows(x, sum(sizes) if sizes else x.shape[0] * group.size)


@register_custom_op(_fake_all_gather)
def all_gather(x: Tensor, group: Group, sizes: Sizes) -> Tensor:
    return collectives.all_gather(x, group, sizes)


def _fake_reduce_scatter(x: Tensor, group: Group, sizes: Sizes) -> Tensor:
    return _allocate_rows(x, sizes[group.rank] if sizes else x.shape[0] // group.size)


@register_custom_op(_fake_reduce_scatter)
def reduce_scatter(x: Tensor, group: Group, sizes: Sizes) -> Tensor:
    return collectives.reduce_scatter(x, group, sizes)


def _fake_all_to_all(x: Tensor, group: Group, send_sizes: Sizes, recv_sizes: Sizes) -> Tensor:
    return _allocate_rows(x, sum(recv_sizes) if recv_sizes else x.shape[0])


@register_custom_op(_fake_all_to_all)
def all_to_all(x: Tensor, group: Group, send_sizes: Sizes, recv_sizes: Sizes) -> Tensor:
    return collectives.all_to_all(x, group, send_sizes, recv_sizes)


@register_custom_op(lambda x, *_: x.new_empty(x.shape))
def broadcast(x: Tensor, group: Group, src: int) -> Tensor:
    return collectives.broadcast(x, group, src)


@register_custom_op(lambda x, group, src, dst: x.new_empty(0 if group.rank == src else x.shape))
def send_recv(x: Tensor, group: Group, src: int, dst: int) -> Tensor:
    """Return the x of rank `src` on rank `dst`, and an empty tensor on rank `src`."""
    return collectives.send_recv(x, group, src, dst)
