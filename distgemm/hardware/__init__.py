"""GPU and NVLink specifications, topology detection, and a cost model for collectives and GEMMs."""

from distgemm.hardware.cost import (
    ALGORITHMS,
    COLLECTIVES,
    MAX_LL_BYTES,
    get_bus_factor,
    get_link_gbs,
    predict_collective_us,
    predict_gemm_us,
)
from distgemm.hardware.device_topology import CPU, DeviceTopology, get_reference_topology
from distgemm.hardware.gpu_specs import GPU_SPECS, GpuSpec, find_gpu_spec
from distgemm.hardware.nvlink import NVLINK_SPECS
from distgemm.hardware.topology import GpuInfo, detect_gpus, detect_topology, find_gpus_without_nvlink

__all__ = [
    "ALGORITHMS",
    "COLLECTIVES",
    "CPU",
    "DeviceTopology",
    "GPU_SPECS",
    "GpuInfo",
    "GpuSpec",
    "MAX_LL_BYTES",
    "NVLINK_SPECS",
    "detect_gpus",
    "detect_topology",
    "find_gpu_spec",
    "find_gpus_without_nvlink",
    "get_bus_factor",
    "get_link_gbs",
    "get_reference_topology",
    "predict_collective_us",
    "predict_gemm_us",
]
