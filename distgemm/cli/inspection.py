"""The command `distgemm inspect`."""

import json
from typing import Annotated, Any

import torch
import typer

from distgemm.bench.shapes import parse_sizes
from distgemm.cases.operands import make_operands, use_format_precision
from distgemm.cli.options import FormatName, Json
from distgemm.gemm.builder import GemmBuilder, get_current_options
from distgemm.gemm.quantize_activations import BLOCK_SCALED_MMA_FORMATS
from distgemm.hardware import GPU_SPECS
from distgemm.runtime.inspection import inspect_launch
from distgemm.runtime.target import SHARED_BYTES_BY_ARCH, Target

DEFAULT_NUM_SMS = 128  # for an architecture that has no GPU in GPU_SPECS


def inspect(
    arch: Annotated[str, typer.Option(help="The architecture to compile for, such as sm_100.")] = "sm_90",
    format: FormatName = "bf16",
    shape: Annotated[str, typer.Option(help="The GEMM's shape, as MxNxK.")] = "8192x7168x8192",
    as_json: Json = False,
) -> None:
    """Show a GEMM's config and the instructions that it compiles to. Needs no GPU."""
    arch_number = _parse_arch(arch)
    m, n, k = parse_sizes(shape, "MxNxK")
    num_sms = next((spec.sms for spec in GPU_SPECS.values() if spec.arch == arch_number), DEFAULT_NUM_SMS)
    target = Target(arch_number, num_sms)
    reports = {name: _inspect_gemm(target, name, m, n, k) for name in _get_format_variants(format, arch_number)}
    if as_json:
        print(json.dumps({"arch": f"sm_{arch_number}", "sms": num_sms, "formats": reports}, indent=2))
        return
    for name, report in reports.items():
        print(f"sm_{arch_number} with {num_sms} SMs, {name}, {m}x{n}x{k} (compiled, not run)")
        print(f"config: {report['plan']}")
        for kernel_number, kernel in enumerate(report["kernels"], 1):
            print(f"kernel {kernel_number}")
            for key, value in kernel.items():
                if isinstance(value, list):
                    value = ", ".join(value) or "none"
                print(f"  {key.replace('_', ' ')}: {value}")


def _parse_arch(text: str) -> int:
    """Parse a name such as "sm_90", "SM90a" or "90"."""
    supported = {f"sm_{arch}": arch for arch in SHARED_BYTES_BY_ARCH}
    name = "sm_" + text.strip().lower().removeprefix("sm").strip("_a")
    if name not in supported:
        raise ValueError(f"--arch is {text!r}: use one of {', '.join(supported)}. Earlier GPUs fall back to torch")
    return supported[name]


def _get_format_variants(format: str, arch: int) -> list[str]:
    """Add the variant with quantized activations where it selects a block-scaled MMA, which needs both operands."""
    if arch >= 100 and {format} in BLOCK_SCALED_MMA_FORMATS:
        return [format, f"{format}:{format}"]
    return [format]


def _inspect_gemm(target: Target, format: str, m: int, n: int, k: int) -> dict[str, Any]:
    """Compile a GEMM on meta tensors, and return its config and kernels under the keys of `--json`."""
    x = torch.empty(m, k, device="meta")
    weight = torch.empty(n, k, device="meta")
    x_operand, weight_operand = make_operands(format, x, weight, target.arch)
    with use_format_precision(format):
        builder = GemmBuilder(target, x_operand, weight_operand, None, get_current_options(x_operand.dtype))
    output = builder.allocate_outputs()[0]
    kernel_infos = [inspect_launch(launch, target.arch) for launch in builder.build_launches(output)]
    kernels = [
        {
            "mma": info.mma_instructions,
            "copies": info.copy_instructions,
            "registers": info.registers,
            "spills": info.spills,
            "shared_bytes": info.shared_bytes,
        }
        for info in kernel_infos
    ]
    return {"plan": str(builder.config), "kernels": kernels}
