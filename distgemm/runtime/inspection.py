"""Inspect what a launch compiles to, which needs no GPU."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from distgemm.runtime.launch import KernelLaunch


class KernelInfo(NamedTuple):
    """A compiled kernel's PTX and resource usage."""

    name: str
    ptx: str
    registers: int  # per thread
    spills: int  # loads from local memory in the SASS
    shared_bytes: int

    @property
    def mma_instructions(self) -> list[str]:
        """The distinct Tensor Core instructions."""
        return sorted(set(re.findall(r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|mma\.sp)[\w.:]*", self.ptx)))

    @property
    def copy_instructions(self) -> list[str]:
        """The distinct TMA and `cp.async` instructions."""
        return sorted(set(re.findall(r"\bcp\.async\.(?:bulk\.tensor|c[ag])[\w.:]*", self.ptx)))


def inspect_launch(launch: KernelLaunch, arch: int) -> KernelInfo:
    """Compile `launch` for `arch`, and read its resource usage from the cubin."""
    compiled = launch.compile(arch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        cuobjdump = [triton.knobs.nvidia.cuobjdump.path, cubin.name]
        usage = subprocess.check_output([*cuobjdump, "--dump-resource-usage"], text=True)
        registers, stack_bytes = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
        spills = 0
        if stack_bytes:  # disassembling is slow, and a kernel without a stack has no spills
            sass = subprocess.check_output([*cuobjdump, "--dump-sass"])
            spills = len(re.findall(rb"\bLDL\b", sass))
    return KernelInfo(
        name=compiled.name,
        ptx=compiled.asm["ptx"],
        registers=registers,
        spills=spills,
        shared_bytes=compiled.metadata.shared + launch.extra_shared_bytes,
    )
