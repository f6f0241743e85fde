"""Each patch of torch takes effect.

tests/nn/test_operators.py checks the order of compiled collectives. tests/comm/test_stream_order.py checks the
hooks of CUDA graphs.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor.virtualized import V
from torch.distributed.tensor import DTensor, Replicate

from distgemm.compat import torch_patches
from distgemm.compat.versions import define_patch

from ..marks import PROCESSES


@pytest.mark.parametrize(("version", "expected_calls"), [("2.10.0", 0), ("2.11.0+cu130", 1), ("2.15.0.dev2026", 0)])
def test_a_patch_is_installed_once_and_only_in_its_version_range(version, expected_calls):
    calls = []
    install = define_patch(SimpleNamespace(__version__=version), ">=2.11,<2.15")(lambda: calls.append(version))
    install()
    install()
    assert len(calls) == expected_calls


def test_compiling_raises_if_inductor_cannot_be_made_to_keep_collectives_in_order():
    operator = next(iter(torch_patches._ordered_operators))
    graph = SimpleNamespace(operations=[SimpleNamespace(op_overload=operator)])
    with V.set_graph_handler(graph), pytest.raises(RuntimeError, match="could reorder distgemm's collectives"):
        torch_patches._chain_ordered_calls(mock.Mock(), None, (), {})


@pytest.mark.ranks(2, modes=PROCESSES)
def test_an_overflow_on_one_rank_reaches_the_replicas(group):
    torch_patches.patch_grad_scaler()
    value = torch.inf if group.rank == 0 else 1.0
    gradient = DTensor.from_local(torch.full([2], value, device=group.device), group.mesh, [Replicate()])
    found_inf = torch.zeros((), device=group.device)
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found_inf, torch.ones_like(found_inf))
    assert found_inf == 1
