"""This module lists the doctor's operation checks: every algorithm and every format.

Check names and suite titles are stored in the report, and `--only` matches the names, so they must not change.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from distgemm import formats
from distgemm.cases import operands
from distgemm.cases.collectives import COLLECTIVES
from distgemm.cases.linear import FusedLinear
from distgemm.comm.group import Group
from distgemm.doctor import cases
from distgemm.doctor.cases import CaseSizes, OpCase

CaseBuilder = Callable[[Group, CaseSizes], OpCase]

# These pairs of weight format and activation format each have their own MMA instruction or operand loader.
FORMAT_PAIRS = (
    "fp8:bf16",
    "int8:bf16",
    "int4:int8",
    "int4:fp8",
    "mxfp8:mxfp8",
    "mxfp4:mxfp8",
    "mxfp4:mxfp4",
    "nvfp4:nvfp4",
)


class OperationCheck(NamedTuple):
    """A check runs one operation at one size, with the group forced to `path`."""

    name: str
    build: CaseBuilder
    is_large: bool = False
    path: str = "peer"  # with "peer", a group without peer memory still runs the check
    has_gemm: bool = True
    precision: str = "fp32"  # "tf32" lets FP32 GEMMs use Tensor Cores

    def build_case(self, group: Group) -> OpCase:
        return self.build(group, cases.get_case_sizes(group, self.is_large))


class CheckSuite(NamedTuple):
    """A suite is a list of checks that run on the same ranks."""

    world_size: int
    mode: str | None  # None for the launcher's processes
    checks: list[OperationCheck]

    @property
    def title(self) -> str:
        if self.world_size == 1:
            return "one device"
        return f"{self.world_size} ranks, {self.mode or 'launched'}"


def list_single_device_checks() -> list[OperationCheck]:
    """Return the checks of `linear` in every format, of its gradients and of `moe`, each at both sizes."""
    builders: dict[str, CaseBuilder] = {}
    for format in (*operands.FORMAT_PRESETS, *FORMAT_PAIRS):
        builders[f"linear {format}"] = partial(cases.build_linear, format=format)
    builders["linear backward"] = cases.build_linear_backward
    builders["moe bf16"] = cases.build_moe

    checks = []
    for operation_name, build in builders.items():
        precision = "tf32" if operation_name == "linear tf32" else "fp32"
        for is_large in (False, True):
            name = f"{operation_name}, {_format_size(is_large)}"
            checks.append(OperationCheck(name=name, build=build, is_large=is_large, precision=precision))
    return checks


def list_path_checks() -> list[OperationCheck]:
    """Return a BF16 check for each algorithm of each communicating operation."""
    checks = []
    for name in COLLECTIVES:
        build: CaseBuilder = partial(cases.build_collective, name=name)
        extra_paths = ["two_shot", "switch"] if name == "all_reduce" else []
        for path in ("packets", "bulk", *extra_paths, "nccl"):
            checks.append(_make_path_check(name, build, path, is_large=path != "packets", has_gemm=False))
    for path in ("bulk", "nccl"):
        checks.append(_make_path_check("send", cases.build_send, path, is_large=True, has_gemm=False))
    checks.append(
        OperationCheck(name="all_reduce_rms_norm, small", build=cases.build_all_reduce_rms_norm, has_gemm=False)
    )

    for operation in FusedLinear:
        build = partial(cases.build_fused_linear, operation=operation)
        extra_paths = ["two_shot"] if operation is FusedLinear.ALL_REDUCE else []
        for path in ("packets", "bulk", *extra_paths, "nccl"):
            checks.append(_make_path_check(operation.value, build, path, is_large=path in ("bulk", "nccl")))

    checks.append(_make_path_check("moe", cases.build_moe, "bulk", is_large=False))
    checks.append(_make_path_check("moe", cases.build_moe, "bulk", is_large=True))
    checks.append(_make_path_check("moe", cases.build_moe, "nccl", is_large=True))
    checks.append(_make_path_check("moe backward", cases.build_moe_backward, "bulk", is_large=True))
    return checks


def list_multi_rank_format_checks() -> list[OperationCheck]:
    """Return the checks of `all_gather_linear`, `linear_reduce_scatter` and `moe` in every quantized format."""
    builders: dict[str, Callable[..., OpCase]] = {}
    for operation in (FusedLinear.ALL_GATHER, FusedLinear.REDUCE_SCATTER):
        builders[operation.value] = partial(cases.build_fused_linear, operation=operation)
    builders["moe"] = cases.build_moe
    return [
        OperationCheck(name=f"{name} {format}, large", build=partial(build, format=format), is_large=True)
        for name, build in builders.items()
        for format in formats.FORMATS
    ]


def _make_path_check(
    operation_name: str, build: CaseBuilder, path: str, *, is_large: bool, has_gemm: bool = True
) -> OperationCheck:
    name = f"{operation_name} by {path}, {_format_size(is_large)}"
    return OperationCheck(name=name, build=build, is_large=is_large, path=path, has_gemm=has_gemm)


def _format_size(is_large: bool) -> str:
    return "large" if is_large else "small"
