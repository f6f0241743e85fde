"""These functions check the driver, the GPUs and the links between them."""

import os
from collections import Counter
from importlib import metadata
from itertools import combinations, permutations

import pynvml
import torch

from distgemm.doctor.report import CheckResult, make_failure
from distgemm.hardware import DeviceTopology, detect_gpus, detect_topology, find_gpus_without_nvlink
from distgemm.runtime.target import get_device_uuid, supports_kernels

NO_GPU_RESULT = CheckResult("skipped", "torch sees no GPU")
SINGLE_GPU_RESULT = CheckResult("skipped", "torch sees fewer than two GPUs")

# Each table maps the (name, value) of an environment variable that disables a faster path to its effect.
SLOW_LAUNCH_SETTINGS = {("CUDA_LAUNCH_BLOCKING", "1"): "makes every launch synchronous, so no two kernels overlap"}
SLOW_NVLS_SETTINGS = {("NCCL_NVLS_ENABLE", "0"): "disables NCCL's in-switch (NVLS) reduction"}
SLOW_P2P_SETTINGS = dict.fromkeys(
    [("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "LOC"), ("NCCL_P2P_LEVEL", "0")],
    "makes NCCL copy through host memory",
)


def check_driver() -> CheckResult:
    """Check that the driver is new enough for torch's CUDA version and for cuda-bindings."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return CheckResult("skipped", "no NVIDIA driver, so distgemm runs on CPUs")
    except pynvml.NVMLError as error:
        advice = "Make nvidia-smi work first. After a driver update, reboot."
        return make_failure(f"NVML failed to initialize: {error}", advice)

    major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
    torch_major = _parse_major_version(torch.version.cuda)
    torch_build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    detail = f"driver {pynvml.nvmlSystemGetDriverVersion()} has CUDA {major}.{minor}; torch is built for {torch_build}"
    if torch.cuda.is_available():
        usable_major = max(major, torch_major)  # a forward-compatibility package can extend an old driver
        bindings_version = metadata.version("cuda-bindings")
        if _parse_major_version(bindings_version) > usable_major:
            advice = f"pip install 'cuda-bindings=={usable_major}.*'"
            return make_failure(f"{detail}; cuda-bindings {bindings_version} is too new", advice)
        return CheckResult("ok", detail)
    if not detect_gpus() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return CheckResult("ok", f"{detail}; no GPU is visible")
    if not torch.version.cuda or torch_major > major:
        return make_failure(detail, f"Install a build of torch for CUDA {major}, or a driver for torch's CUDA version.")
    advice = "Check CUDA_VISIBLE_DEVICES. On a node with NVSwitches, check that nvidia-fabricmanager is running."
    return make_failure(f"{detail}, but torch cannot use any GPU", advice)


def check_gpus() -> CheckResult:
    """Check that the GPUs are of one model, and that they can run the kernels."""
    if not torch.cuda.is_available():
        return NO_GPU_RESULT
    device_indices = range(torch.cuda.device_count())
    model_counts = Counter(_describe_gpu(index) for index in device_indices)
    detail = ", ".join(f"{count} of {model}" for model, count in model_counts.items())
    if not all(supports_kernels(torch.device("cuda", index)) for index in device_indices):
        advice = "The kernels need Ampere or later, and TRITON_INTERPRET unset. distgemm falls back to torch and NCCL."
        return CheckResult("warning", detail, advice)
    if len(model_counts) > 1:
        return CheckResult("warning", detail, "Keep each group on GPUs of one model, with CUDA_VISIBLE_DEVICES.")
    return _check_settings(detail, SLOW_LAUNCH_SETTINGS)


def check_nvlink() -> CheckResult:
    """Check that all NVLink links are active, and that they connect every pair of GPUs."""
    topologies = _detect_topologies()
    if not topologies:
        return NO_GPU_RESULT
    descriptions = [_describe_links(topology) for topology in topologies]
    if len(set(descriptions)) == 1:
        detail = descriptions[0]
    else:
        detail = "; ".join(f"GPU {index}: {description}" for index, description in enumerate(descriptions))
    if len(topologies) == 1:
        return CheckResult("ok", detail)

    expected_link_count = max(map(_get_expected_link_count, topologies))
    if any(0 < topology.num_links < expected_link_count for topology in topologies):
        detail += f"; {expected_link_count} links are expected"
        return CheckResult("warning", detail, "Some links are down, which slows every rank: see nvidia-smi nvlink -s.")
    if not _is_fully_connected(topologies):
        pair = _find_pair_without_nvlink()
        if pair:
            detail += f"; NVLink does not connect GPUs {pair[0]} and {pair[1]}"
        advice = "A group of all these GPUs uses NCCL, without overlap. nvidia-smi topo -m shows which are connected."
        return CheckResult("warning", detail, advice)
    return _check_settings(detail, SLOW_NVLS_SETTINGS if topologies[0].supports_nvls else {})


def check_peer_access() -> CheckResult:
    """Check P2P access in both directions between every pair of GPUs. Its absence is a failure only on NVLink."""
    topologies = _detect_topologies()
    if len(topologies) < 2:
        return SINGLE_GPU_RESULT
    pairs = list(permutations(range(len(topologies)), 2))
    blocked_pairs = [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)]
    if not blocked_pairs:
        return _check_settings(f"each of {len(topologies)} GPUs can access the others' memory", SLOW_P2P_SETTINGS)
    source, destination = blocked_pairs[0]
    detail = (
        f"{len(blocked_pairs)} of {len(pairs)} directions have no peer access, "
        f"such as GPU {source} to GPU {destination}"
    )
    advice = "See nvidia-smi topo -p2p w. Check that nvidia-fabricmanager is running, if there are NVSwitches."
    return CheckResult("failed" if _is_fully_connected(topologies) else "warning", detail, advice)


def _parse_major_version(version: str | None) -> int:
    return int((version or "0").partition(".")[0])


def _check_settings(detail: str, slow_settings: dict[tuple[str, str], str]) -> CheckResult:
    """Return a warning if the environment has one of `slow_settings`, and otherwise a passed check."""
    for (name, value), effect in slow_settings.items():
        if os.environ.get(name) == value:
            return CheckResult("warning", f"{detail}, but {name}={value} {effect}", f"Unset {name}.")
    return CheckResult("ok", detail)


def _describe_gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB)"


def _get_uuids() -> list[str]:
    """Return the UUIDs of the GPUs that torch sees, in its order."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(get_device_uuid(torch.device("cuda", index))) for index in range(gpu_count)]


def _detect_topologies() -> list[DeviceTopology]:
    return [detect_topology(uuid) for uuid in _get_uuids()]


def _get_expected_link_count(topology: DeviceTopology) -> int:
    """Return how many links should be active. An NVSwitch uses all of a GPU's links; bridges may use only some."""
    if topology.switched and topology.gpu_spec:
        return max(topology.num_links, topology.gpu_spec.num_links)
    return topology.num_links


def _find_pair_without_nvlink() -> tuple[int, int] | None:
    uuids = _get_uuids()
    for first, second in combinations(range(len(uuids)), 2):
        if uuids[second] in find_gpus_without_nvlink(uuids[first]):
            return first, second
    return None


def _is_fully_connected(topologies: list[DeviceTopology]) -> bool:
    has_bandwidth = all(topology.get_nvlink_gbs(len(topologies)) for topology in topologies)
    return has_bandwidth and not _find_pair_without_nvlink()


def _describe_links(topology: DeviceTopology) -> str:
    if not topology.num_links:
        return "no active link"
    remote_end = "a switch" if topology.switched else f"{topology.num_direct_peers} other GPUs"
    links = f"{topology.num_links} links to {remote_end}"
    return f"NVLink {topology.nvlink}, {links}, {topology.peak_gbs:g} GB/s per direction"
