"""These tests cover what `save_checkpoint` accepts, what `load_checkpoint` restores, and their memory use."""

import ctypes
from unittest import mock

import pytest
import torch
from torch import nn

import distgemm as dg
from distgemm.file_io import MIB
from distgemm.models.checkpoint import tensor_files
from distgemm.nn.parameters import to_local

from ..marks import PROCESSES, isolated_process
from .test_real_models import measure_peak_memory

on_two_ranks = pytest.mark.ranks(2, modes=PROCESSES)


def create_layer(group, value):
    layer = dg.nn.ParallelMLP(8, 32, group=group)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, value)
    return layer


def assert_filled(layer, value):
    assert all(to_local(parameter).eq(value).all() for parameter in layer.parameters())


@on_two_ranks
def test_tensors_of_any_strides_are_saved_by_value(group, tmp_path):
    matrix = torch.arange(6.0, device=group.device).view(2, 3)
    expected = {
        "transposed": matrix.T,
        "aliases": [matrix, matrix, matrix[1]],
        "expanded": matrix[:1].expand(4, 3),
        "conjugate": torch.complex(matrix, matrix).conj(),
        "scalar": matrix[1, 1].bfloat16(),
        "empty": matrix[:0],
        "mask": matrix > 2,
    }
    layer = create_layer(group, 1)
    dg.save_checkpoint(tmp_path, layer, **expected)
    torch.testing.assert_close(dg.load_checkpoint(tmp_path, layer), expected, rtol=0, atol=0, check_device=False)


@on_two_ranks
def test_an_extra_value_that_differs_by_rank_or_cannot_be_stored_is_rejected_on_all_ranks(group, tmp_path):
    layer = create_layer(group, 1)
    items = [("a", 1), ("b", float("inf"))]
    dg.save_checkpoint(tmp_path, layer, value=dict(reversed(items) if group.rank else items))
    for value in (group.rank, {"seed": torch.tensor([0, group.rank], device=group.device)}, [0] * group.rank):
        with pytest.raises(ValueError, match=r"extra\['value'\] differs between rank 0 and rank 1"):
            dg.save_checkpoint(tmp_path, layer, value=value)
    for value in ({1}, torch.ones(1, device="meta"), torch.ones(1).to_sparse(), torch.ones(1, dtype=torch.complex128)):
        with pytest.raises(ValueError, match="cannot save /'extra'/'value'"):
            dg.save_checkpoint(tmp_path, layer, value=value if group.rank else 0)
    with pytest.raises(ValueError, match="optimizer differs between rank 0 and rank 1"):
        dg.save_checkpoint(tmp_path, layer, torch.optim.SGD(layer.parameters(), lr=1.0 + group.rank))
    assert dg.load_checkpoint(tmp_path, layer) == {"value": dict(items)}


@on_two_ranks
def test_buffers_that_differ_between_replicas_all_come_from_rank_zero(group, tmp_path):
    norm = nn.BatchNorm1d(4, device=group.device)
    for buffer in norm.buffers():
        buffer.fill_(5 + group.rank)
    dg.save_checkpoint(tmp_path, norm)
    dg.load_checkpoint(tmp_path, norm)
    assert all(buffer.eq(5).all() for buffer in norm.buffers())


@on_two_ranks
def test_a_model_on_the_meta_device_is_rejected_until_it_has_storage(group, tmp_path):
    dg.save_checkpoint(tmp_path, create_layer(group, 3))
    layer = dg.nn.ParallelMLP(8, 32, group=group, device="meta")
    for operation in (dg.save_checkpoint, dg.load_checkpoint):
        with pytest.raises(ValueError, match="weight is on the meta device.*to_empty"):
            operation(tmp_path, layer)
    dg.load_checkpoint(tmp_path, layer.to_empty(device=group.device))
    assert_filled(layer, 3)


class StepCounter(nn.Module):
    count = 0

    def get_extra_state(self):
        return torch.tensor(self.count)

    def set_extra_state(self, state):
        self.count = int(state)


@isolated_process
def test_a_modules_extra_state_is_restored(group, tmp_path):
    counter = StepCounter()
    counter.count = 7
    dg.save_checkpoint(tmp_path, counter)
    restored = StepCounter()
    dg.load_checkpoint(tmp_path, restored)
    assert restored.count == 7


@isolated_process
def test_optimizer_state_is_not_loaded_for_reordered_parameters(group, tmp_path):
    models = [nn.ModuleDict([(name, nn.Linear(2, 2)) for name in names]) for names in ("ab", "ba")]
    dg.save_checkpoint(tmp_path, models[0], torch.optim.AdamW(models[0].parameters()))
    with pytest.raises(ValueError, match="parameters are in another order"):
        dg.load_checkpoint(tmp_path, models[1], torch.optim.AdamW(models[1].parameters()))


@on_two_ranks
def test_each_file_is_verified_by_one_rank_and_damage_stops_all(group, tmp_path):
    dg.save_checkpoint(tmp_path, create_layer(group, 1))
    files = sorted(tmp_path.rglob("*.safetensors"))
    with mock.patch.object(
        tensor_files, "compute_file_checksum", wraps=tensor_files.compute_file_checksum
    ) as compute_checksum:
        dg.load_checkpoint(tmp_path, create_layer(group, 2))
    compute_checksum.assert_called_once_with(files[group.rank])

    if group.rank == 0:
        files[1].write_bytes(files[1].read_bytes()[:-4] + bytes(4))
    layer = create_layer(group, 2)
    with pytest.raises(ValueError, match=f"{files[1].name} is damaged"):
        dg.load_checkpoint(tmp_path, layer)
    assert_filled(layer, 2)


@on_two_ranks
def test_a_load_that_fails_while_overwriting_says_so_on_all_ranks(group, tmp_path):
    layer = create_layer(group, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    dg.save_checkpoint(tmp_path, layer, optimizer)

    def fail_on_rank_one(*_):
        if group.rank == 1:
            raise ValueError("rejected by a hook")

    optimizer.register_load_state_dict_pre_hook(fail_on_rank_one)
    with pytest.raises(RuntimeError, match="partly overwritten.*rejected by a hook"):
        dg.load_checkpoint(tmp_path, layer, optimizer)


@pytest.mark.ranks(2, modes=("cpu",))
def test_saving_and_loading_need_a_few_tensors_of_memory(group, tmp_path):
    """Each rank holds 96 MiB in tensors of 2 MiB, and a batch of them is at most 16 MiB."""
    model = nn.ModuleList(dg.nn.ColumnParallelLinear(1024, 1024, bias=False, group=group) for _ in range(16))
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()

    def compute_sums():
        moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
        steps = [optimizer.state[parameter]["step"] for parameter in model.parameters()]
        return [to_local(tensor).sum().item() for tensor in (*model.parameters(), *moments, *steps)]

    expected_sums = compute_sums()
    trim_heap = ctypes.CDLL(None).malloc_trim  # Freed memory that is still resident would hide an allocation.

    trim_heap(0)
    _, save_bytes = measure_peak_memory(lambda: dg.save_checkpoint(tmp_path, model, optimizer))
    optimizer.step()
    trim_heap(0)
    _, load_bytes = measure_peak_memory(lambda: dg.load_checkpoint(tmp_path, model, optimizer))
    assert max(save_bytes, load_bytes) < 40 * MIB
    assert compute_sums() == expected_sums
