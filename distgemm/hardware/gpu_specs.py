"""Data-sheet figures of NVIDIA's data-center GPUs."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class GpuSpec:
    """One GPU model. Each dtype's field is its dense TFLOP/s, or None without a Tensor Core instruction for it."""

    name: str
    arch: int  # 90 for sm_90
    sms: int
    memory_gbs: float
    nvlink: int | None  # the generation
    num_links: int
    fp32: float
    bf16: float
    fp8: float | None = None
    fp4: float | None = None

    def get_peak_tflops(self, dtype: str) -> float:
        """Return the peak TFLOP/s for operands of `dtype`. A dtype that the GPU lacks is dequantized to BF16."""
        rates = {
            "bf16": self.bf16,
            "fp16": self.bf16,
            "16-bit": self.bf16,
            "fp8": self.fp8,
            "fp4": self.fp4,
            "fp32": self.fp32,
            "tf32": self.bf16 / 2,
            "int8": 2 * self.bf16,
        }
        if dtype not in rates:
            raise ValueError(f"unknown dtype {dtype!r}: use one of {', '.join(rates)}")
        return rates[dtype] or self.bf16


# fmt: off
GPU_SPECS = {spec.name: spec for spec in (
    #       name        arch  SMs  memory  NVLink links fp32  bf16  fp8   fp4
    GpuSpec("A100",      80,  108, 2039,   3,     12,   19.5, 312),
    GpuSpec("A800",      80,  108, 2039,   3,     8,    19.5, 312),
    GpuSpec("L40S",      89,  142, 864,    None,  0,    91.6, 362,  733),
    GpuSpec("H100",      90,  132, 3350,   4,     18,   67,   989,  1979),
    GpuSpec("H100 PCIe", 90,  114, 2000,   4,     12,   51,   756,  1513),
    GpuSpec("H100 NVL",  90,  132, 3900,   4,     12,   60,   835,  1671),
    GpuSpec("H800",      90,  132, 3350,   4,     8,    67,   989,  1979),
    GpuSpec("H20",       90,  78,  4000,   4,     18,   44,   148,  296),
    GpuSpec("H200",      90,  132, 4800,   4,     18,   67,   989,  1979),
    GpuSpec("H200 NVL",  90,  132, 4800,   4,     18,   60,   835,  1671),
    GpuSpec("GH200",     90,  132, 4000,   4,     18,   67,   989,  1979),
    GpuSpec("B200",      100, 148, 7700,   5,     18,   75,   2250, 4500, 9000),
    GpuSpec("GB200",     100, 152, 8000,   5,     18,   80,   2500, 5000, 10000),
    GpuSpec("B300",      103, 148, 7700,   5,     18,   75,   2250, 4500, 13500),
    GpuSpec("GB300",     103, 152, 8000,   5,     18,   80,   2500, 5000, 15000),
)}
# fmt: on


def find_gpu_spec(name: str) -> GpuSpec | None:
    """Return the most specific GPU model in a name such as "h100", "h100_pcie" or "NVIDIA A100-SXM4-80GB"."""
    words = _split_words(name)
    matches = [spec for spec in GPU_SPECS.values() if _split_words(spec.name) <= words]
    return max(matches, key=lambda spec: len(_split_words(spec.name)), default=None)


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
