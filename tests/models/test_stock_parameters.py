"""A sharded model has transformers' parameter names and shapes, so tools that rely on those work as on one device."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import distgemm as dg
from distgemm.gemm import linear as gemm
from distgemm.gemm.adjacent_weights import find_packed_weight

from ..marks import PROCESSES, with_dtensors
from .families import (
    assert_logits_and_gradients_match,
    assert_shards_match,
    create_tiny_model,
    draw_input_ids,
)

two_ranks = pytest.mark.ranks(2, modes=PROCESSES)


def create_pair(group, family="qwen2", ep=None, **overrides):
    reference = create_tiny_model(family, group.device, **overrides)
    return dg.parallelize(copy.deepcopy(reference), group, ep), reference


def list_shapes(model):
    return [(name, parameter.shape) for name, parameter in model.named_parameters()]


def is_packed(block):
    return find_packed_weight(block.get_packed_operands()[0]) is not None


@two_ranks
@pytest.mark.parametrize("family", ["qwen2", "mixtral", "deepseek_v3"])
def test_names_shapes_and_order_are_those_of_transformers(group, family):
    model, reference = create_pair(group, family, None if family == "qwen2" else group, moe_intermediate_size=64)
    assert list_shapes(model) == list_shapes(reference)


@two_ranks
def test_muon_and_weight_decay_by_ndim_match_one_device(group):
    model, reference = create_pair(group)
    input_ids = draw_input_ids(group.device)
    for each in (model, reference):
        matrices = [parameter for parameter in each.model.layers.parameters() if parameter.ndim == 2]
        vectors = [parameter for parameter in each.parameters() if parameter.ndim == 1]
        each(input_ids, labels=input_ids).loss.backward()
        torch.optim.Muon(matrices, lr=0.02, weight_decay=1).step()
        torch.optim.SGD(vectors, lr=0.1).step()
    assert_shards_match(model, reference, tolerance=5e-3)  # Muon orthogonalizes in BF16


@two_ranks
@pytest.mark.parametrize("path", ["mlp.up_proj", "mlp.act_fn", "self_attn.k_proj"])
def test_a_hook_on_a_packed_projection_runs(group, path):
    model, reference = create_pair(group)
    for each in (model, reference):
        each.model.layers[0].get_submodule(path).register_forward_hook(lambda module, args, output: 2 * output)
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))


@two_ranks
@pytest.mark.parametrize("format", [None, "int8"])
@torch.no_grad()
def test_packed_projections_stay_one_gemm_after_copies_and_casts(group, format):
    model, _ = create_pair(group, num_hidden_layers=1)
    if format:
        model.quantize(format)
    for variant in (model, copy.deepcopy(model), copy.deepcopy(model).half()):
        layer = variant.model.layers[0]
        assert is_packed(layer.self_attn)
        assert is_packed(layer.mlp)
    if group.device.type == "cpu":  # a GPU launches the first two with their norms
        with mock.patch.object(gemm, "linear_reference", wraps=gemm.linear_reference) as gemm_spy:
            model.model(draw_input_ids(group.device))
        assert gemm_spy.call_count == 4


@two_ranks
def test_packed_parameters_and_their_gradients_can_be_copied_and_pickled(group):
    model, reference = create_pair(group)
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device))
    weight = model.model.layers[0].mlp.up_proj.weight
    for tensor in (weight.detach(), weight.grad):
        assert copy.deepcopy(tensor).to_local().equal(tensor.to_local())
        assert pickle.loads(pickle.dumps(tensor)).to_local().equal(tensor.to_local())


@with_dtensors
def test_a_stock_state_dict_loads(group):
    model, reference = create_pair(group, "llama")
    state_dict = {name: -tensor for name, tensor in reference.state_dict().items()}
    for each in (model, reference):
        each.load_state_dict(state_dict)
    assert_shards_match(model, reference, tolerance=0)
    assert is_packed(model.model.layers[0].mlp)


@with_dtensors
@pytest.mark.parametrize("family", ["llama", "qwen2"])  # with tied weights, and without
def test_resizing_the_vocabulary_matches_one_device(group, family):
    model, reference = create_pair(group, family)
    for each, seed in ((reference, 0), (model, group.rank)):
        torch.manual_seed(seed)
        assert each.resize_token_embeddings(59, pad_to_multiple_of=8).num_embeddings == 64
    assert list_shapes(model)[0] == list_shapes(reference)[0]
    assert len(list_shapes(model)) == len(list_shapes(reference))
    assert_logits_and_gradients_match(model, reference, draw_input_ids(group.device) + 11)


@two_ranks
@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_training_state_loads_across_parameter_shapes(group, family, tmp_path):
    """On two ranks these models' fused weights have extra dimensions. On one they have transformers' shapes."""
    mesh = torch.distributed.device_mesh.init_device_mesh(group.device.type, (2, 1), mesh_dim_names=("dp", "tp"))
    input_ids = draw_input_ids(group.device)
    with dg.Group(mesh["tp"]) as single_rank:
        for source_group, target_group in ((group, single_rank), (single_rank, group)):
            source, reference = create_pair(source_group, family)
            target, _ = create_pair(target_group, family)
            assert list_shapes(source) != list_shapes(target)
            optimizers = {each: torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (source, target, reference)}

            def train_step(model, optimizers=optimizers):
                model(input_ids, labels=input_ids).loss.backward()
                optimizers[model].step()
                optimizers[model].zero_grad()

            train_step(source)
            dg.save_checkpoint(tmp_path, source, optimizers[source])
            dg.load_checkpoint(tmp_path, target, optimizers[target])
            for model in (target, reference, reference):
                train_step(model)
            assert_shards_match(target, reference)


@two_ranks
def test_layers_are_created_on_the_meta_device_in_its_context(group):
    with torch.device("meta"):
        layer = dg.nn.ParallelMLP(8, 16, group=group)
    assert all(parameter.is_meta for parameter in layer.parameters())
