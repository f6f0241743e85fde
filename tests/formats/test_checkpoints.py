"""`read_quantized` reads other libraries' layouts exactly.

compressed-tensors writes its own checkpoints here. The others are built from each layout's definition.
"""

from typing import NamedTuple

import pytest
import torch

import distgemm as dg
from distgemm.cases.compare import assert_equal, assert_error_within_reference
from distgemm.cases.inputs import random_normal
from distgemm.formats import Window, cat, read_quantized

ROWS = 264
COLUMNS = 512
E2M1_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_COLUMN_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Checkpoint(NamedTuple):
    tensors: dict[str, torch.Tensor]  # by the part of the key after the module's name
    config: dict
    expected: torch.Tensor  # the dequantized weight


def random_integers(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def pack_words(nibbles, column_order=range(8)):
    """Pack every eight nibbles of the last dimension into an int32."""
    return sum(nibbles[..., column::8] << (4 * index) for index, column in enumerate(column_order)).int()


def read_weight(tensors, config, window=None):
    """Read the tensors as those of a module named "m"."""
    module_tensors = {"m" + suffix: tensor for suffix, tensor in tensors.items()}
    return read_quantized(module_tensors, "m", config, torch.float32, window)


def make_int4_checkpoint(layout, group_size=64, desc_act=False):
    codes = random_integers(16, COLUMNS, ROWS)
    zeros = random_integers(16, COLUMNS // group_size, ROWS)
    scales = random_normal(*zeros.shape, seed=0, dtype=torch.float16)
    group_indices = torch.arange(COLUMNS) // group_size
    if desc_act:
        group_indices = group_indices[random_normal(COLUMNS, seed=1).argsort()]
    config = {
        "quant_method": layout.removesuffix("_v2"),
        "bits": 4,
        "group_size": group_size if group_size < COLUMNS else -1,
    }
    if layout == "awq":
        tensors = {
            ".qweight": pack_words(codes, AWQ_COLUMN_ORDER),
            ".qzeros": pack_words(zeros, AWQ_COLUMN_ORDER),
            ".scales": scales,
        }
    else:
        stored_zeros = zeros - 1 if layout == "gptq" else zeros
        tensors = {
            ".qweight": pack_words(codes.T).T,
            ".qzeros": pack_words(stored_zeros),
            ".scales": scales,
            ".g_idx": group_indices.int(),
        }
        config["checkpoint_format"] = layout
    expected = (codes - zeros[group_indices]) * scales[group_indices].float()
    return Checkpoint(tensors, config, expected.T)


def make_fp4_checkpoint(layout, global_scale=0.25):
    group_size = 32 if layout == "gpt-oss" else 16
    codes = random_integers(16, 2, ROWS, COLUMNS)
    packed = (codes[..., ::2] | (codes[..., 1::2] << 4)).byte()
    exponents = random_integers(9, 2, ROWS, COLUMNS // group_size) - 4
    values = E2M1_VALUES[codes] * 2.0 ** exponents.repeat_interleave(group_size, -1)
    if layout == "gpt-oss":
        tensors = {"_blocks": packed.unflatten(-1, (-1, 16)), "_scales": (exponents + 127).byte()}
        return Checkpoint(tensors, {}, values)
    tensors = {
        ".weight": packed[0],
        ".weight_scale": (2.0 ** exponents[0]).to(torch.float8_e4m3fn),
        ".weight_scale_2": torch.tensor(global_scale),
    }
    return Checkpoint(tensors, {"quant_algo": "NVFP4"}, values[0] * global_scale)


def make_block_fp8_checkpoint():
    values = random_normal(130, 200, seed=0).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2], [3, 4]])
    expected = values.float() * torch.kron(scales, torch.ones(128, 128))[:130, :200]
    return Checkpoint({".weight": values, ".weight_scale_inv": scales}, {"quant_method": "fp8"}, expected)


CHECKPOINT_FACTORIES = {
    "gptq": lambda: make_int4_checkpoint("gptq"),
    "gptq_v2": lambda: make_int4_checkpoint("gptq_v2", 128),
    "gptq by row": lambda: make_int4_checkpoint("gptq", COLUMNS),
    "desc_act": lambda: make_int4_checkpoint("gptq", 32, desc_act=True),
    "groups of 256": lambda: make_int4_checkpoint("gptq_v2", 256),
    "awq": lambda: make_int4_checkpoint("awq"),
    "gpt-oss": lambda: make_fp4_checkpoint("gpt-oss"),
    "modelopt": lambda: make_fp4_checkpoint("modelopt"),
    "block fp8": make_block_fp8_checkpoint,
}


@pytest.mark.parametrize("name", CHECKPOINT_FACTORIES)
def test_a_tensor_that_the_layout_does_not_apply_is_rejected_by_name(name):
    tensors, config, expected = CHECKPOINT_FACTORIES[name]()
    ignorable = {".input_scale": torch.tensor(0.5), ".bias": torch.ones(ROWS), "2.pre_quant_scale": torch.ones(COLUMNS)}
    assert_equal(read_weight(tensors | ignorable, config).dequantize(), expected)
    for suffix in (".pre_quant_scale", ".v_input.weight", ".input_scale", ".weight_zero_point", ".weight_global_scale"):
        with pytest.raises(ValueError, match=f"does not apply m{suffix},"):
            read_weight(tensors | {suffix: torch.ones(COLUMNS)}, config)


@pytest.mark.parametrize("name", CHECKPOINT_FACTORIES)
def test_the_full_weight_and_its_windows_are_exact(name):
    tensors, config, expected = CHECKPOINT_FACTORIES[name]()
    assert_equal(read_weight(tensors, config).dequantize(), expected)
    columns = slice(None) if name == "desc_act" else slice(128, 384)
    for rows in (slice(125, 141), slice(128, None), slice(0)):
        assert_equal(read_weight(tensors, config, Window(rows, columns)).dequantize(), expected[..., rows, columns])


@pytest.mark.parametrize("name", CHECKPOINT_FACTORIES)
def test_a_missing_or_truncated_tensor_is_rejected_by_name(name):
    tensors, config, _ = CHECKPOINT_FACTORIES[name]()
    for suffix, tensor in tensors.items():
        if suffix != ".g_idx":  # only desc_act requires it
            remaining_tensors = dict(tensors)
            del remaining_tensors[suffix]
            with pytest.raises(ValueError, match=r"weight of m: m[._]\w+ is missing"):
                read_weight(remaining_tensors, config)
        if tensor.dim() and name != "block fp8":
            with pytest.raises(ValueError, match=r"weight of m: m[._]\w+ must be"):
                read_weight(tensors | {suffix: tensor[1:]}, config)


@pytest.mark.parametrize(
    ("preset", "format", "activations"),
    [
        ("W4A16", "int4", None),
        ("W4A16_ASYM", "int4", None),
        ("W4A8", "int4", "int8"),
        ("W8A16", "int8", None),
        ("W8A8", "int8", "int8"),
        ("FP8", "fp8", "fp8"),
        ("FP8_DYNAMIC", "fp8", "fp8"),
        ("FP8_BLOCK", "fp8", "fp8"),
        ("NVFP4", "nvfp4", "nvfp4"),
        ("MXFP4A16", "mxfp4", None),
        ("MXFP8", "mxfp8", "mxfp8"),
    ],
)
def test_a_compressed_tensors_preset_matches_its_decompressed_weight(preset, format, activations):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme

    torch.manual_seed(0)
    layer = torch.nn.Linear(COLUMNS, 256, bias=False)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    initialize_module_for_quantization(layer, scheme)
    for name, parameter in layer.named_parameters():
        if name == "weight":
            continue
        if "global_scale" in name:
            parameter.data.fill_(2.0)
        elif "scale" in name:
            parameter.data.copy_(2.0 ** (random_integers(3, *parameter.shape) - 7))
        elif scheme.weights.symmetric:
            parameter.data.zero_()
        else:
            parameter.data.copy_(random_integers(16, *parameter.shape) - 8)
    compress_module(layer)
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme.model_dump(mode="json")}}
    tensors = {"." + name: tensor for name, tensor in layer.state_dict().items()}
    weight = read_weight(tensors, config)
    shard = read_weight(tensors, config, Window(slice(130, 200), slice(128, 256)))

    decompress_module(layer)
    expected = layer.weight.detach()
    assert (weight.format, weight.scheme.activations) == (format, activations)
    assert len(expected.unique()) > 8
    assert_equal(weight.dequantize(), expected)
    assert_equal(shard.dequantize(), expected[130:200, 128:256])


def test_concatenated_gate_and_up_weights_keep_their_global_scales():
    gate = make_fp4_checkpoint("modelopt", global_scale=1.0)
    up = make_fp4_checkpoint("modelopt", global_scale=2.0)
    gate_up = cat([read_weight(gate.tensors, gate.config), read_weight(up.tensors, up.config)])
    assert_equal(gate_up.dequantize(), torch.cat([gate.expected, up.expected]))


@pytest.mark.parametrize(("layout", "stored_zero"), [("gptq", 7), ("gptq_v2", 8)])
def test_only_gptq_version_1_offsets_its_zero_points(layout, stored_zero):
    tensors, config, _ = make_int4_checkpoint(layout)
    tensors[".qweight"] = pack_words(torch.full((ROWS, COLUMNS), 8)).T
    tensors[".qzeros"] = pack_words(torch.full((COLUMNS // 64, ROWS), stored_zero))
    assert not read_weight(tensors, config).dequantize().any()


@pytest.mark.ranks(1, 2, interpret=True)
def test_permuted_columns_are_applied_in_every_operation(group):
    tensors, config, dense_weight = CHECKPOINT_FACTORIES["desc_act"]()
    weight = read_weight(tensors, config).to(group.device)
    x = random_normal(4, COLUMNS, seed=0, device=group.device)
    exact = x.double().cpu() @ dense_weight.double().T
    x.requires_grad_()

    gathered = dg.all_gather_linear(x.chunk(group.size)[group.rank], weight, group)
    assert_error_within_reference(gathered, exact.bfloat16(), exact, factor=3)
    averaged = dg.linear_all_reduce(x, weight, group) / group.size
    assert_error_within_reference(averaged, exact.bfloat16(), exact, factor=3)
    (grad_x,) = torch.autograd.grad(dg.linear(x, weight).sum(), x)
    expected_grad = dense_weight.sum(0)
    assert_error_within_reference(grad_x[0], expected_grad.bfloat16(), expected_grad, factor=4)
    with pytest.raises(ValueError, match="only its rows can be split"):
        weight.narrow(1, 0, 128)


def test_an_unquantized_module_returns_none():
    assert read_weight({".weight": torch.ones(2, 2)}, {"quant_method": "fp8"}) is None


def test_gptq_rejects_other_bit_widths_and_unbalanced_groups():
    tensors, config, _ = make_int4_checkpoint("gptq")
    with pytest.raises(ValueError, match="3-bit gptq"):
        read_weight(tensors, config | {"bits": 3})
    with pytest.raises(ValueError, match="g_idx must assign group_size=64 columns to each group"):
        read_weight(tensors | {".g_idx": torch.zeros_like(tensors[".g_idx"])}, config)


def test_block_fp8_rejects_mismatched_scales_and_nan():
    tensors, config, _ = make_block_fp8_checkpoint()
    with pytest.raises(ValueError, match=r"m.weight_scale_inv must be .* \[1, 2\], not .* \[2, 2\]"):
        read_weight(tensors | {".weight": tensors[".weight"][:128]}, config)
    with pytest.raises(ValueError, match="not finite"):
        read_weight(tensors | {".weight": torch.full((130, 200), torch.nan).to(torch.float8_e4m3fn)}, config)
