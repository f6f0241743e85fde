"""Detect this node's GPUs and their NVLinks through NVML."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from distgemm.hardware.device_topology import CPU, DeviceTopology
from distgemm.hardware.gpu_specs import find_gpu_spec
from distgemm.hardware.nvlink import NVLINK_SPECS, get_nvlink_generation

NvmlHandle = Any


@dataclass(frozen=True)
class GpuInfo:
    """One physical GPU."""

    index: int  # NVML's index, which ignores CUDA_VISIBLE_DEVICES
    uuid: str
    topology: DeviceTopology


def detect_gpus(uuid: str | None = None) -> list[GpuInfo]:
    """Return every GPU that NVML can open, or only the one with `uuid`. Without a driver the list is empty."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        candidates = [_query_nvml(_read_gpu_info, index) for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()
    gpus = [gpu for gpu in candidates if gpu is not None]
    if uuid is None:
        return gpus
    return [gpu for gpu in gpus if _normalize_uuid(gpu.uuid) == _normalize_uuid(uuid)]


@functools.cache
def detect_topology(uuid: str | None) -> DeviceTopology:
    """Return the topology of the GPU with `uuid` (with or without the prefix "GPU-"), or that of the CPU for None.

    A device that NVML does not list, such as a MIG instance, is an unknown GPU without NVLink.
    """
    if uuid is None:
        return CPU
    gpus = detect_gpus(uuid)
    return gpus[0].topology if gpus else DeviceTopology("unknown GPU")


@functools.cache
def find_gpus_without_nvlink(uuid: str) -> frozenset[str]:
    """Return the UUIDs, in torch's form, of this node's other GPUs that have no NVLink path to the GPU `uuid`.

    Active links do not imply a path: two cards on different bridges both have them. A GPU is omitted if NVML does not
    list it, as in another container, or cannot report its P2P status.
    """
    indices = {_normalize_uuid(gpu.uuid): gpu.index for gpu in detect_gpus()}
    local_index = indices.pop(_normalize_uuid(uuid), None)
    if local_index is None:
        return frozenset()
    pynvml.nvmlInit()
    try:
        statuses = {peer: _query_nvml(_read_p2p_status, local_index, index) for peer, index in indices.items()}
    finally:
        pynvml.nvmlShutdown()
    connected_or_unknown = (pynvml.NVML_P2P_STATUS_OK, pynvml.NVML_P2P_STATUS_UNKNOWN, None)
    return frozenset(peer for peer, status in statuses.items() if status not in connected_or_unknown)


def _read_p2p_status(first_index: int, second_index: int) -> int:
    first = pynvml.nvmlDeviceGetHandleByIndex(first_index)
    second = pynvml.nvmlDeviceGetHandleByIndex(second_index)
    return pynvml.nvmlDeviceGetP2PStatus(first, second, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)


def _normalize_uuid(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def _read_gpu_info(index: int) -> GpuInfo:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return GpuInfo(index=index, uuid=pynvml.nvmlDeviceGetUUID(handle), topology=_read_topology(handle))


def _read_topology(handle: NvmlHandle) -> DeviceTopology:
    """Read a GPU's model, its active links, and the devices at their remote ends."""
    name = pynvml.nvmlDeviceGetName(handle)
    topology = DeviceTopology(name=name, gpu_spec=find_gpu_spec(name))
    links = [link for link in range(pynvml.NVML_NVLINK_MAX_LINKS) if _is_link_active(handle, link)]
    if not links:
        return topology

    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    generation = get_nvlink_generation(10 * major + minor)
    peak_gbs = len(links) * _read_link_gbs(handle, links[0], generation)
    topology = replace(topology, nvlink=generation, num_links=len(links), peak_gbs=peak_gbs)

    remote_types = {link: _query_nvml(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) for link in links}
    has_link_to_switch = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH in remote_types.values()
    if has_link_to_switch or _read_field(handle, pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT):
        return replace(topology, switched=True)
    links_to_gpus = [link for link in links if remote_types[link] == pynvml.NVML_NVLINK_DEVICE_TYPE_GPU]
    pci_infos = [_query_nvml(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link) for link in links_to_gpus]
    remote_bus_ids = {pci_info.busId for pci_info in pci_infos if pci_info}
    return replace(topology, num_direct_peers=len(remote_bus_ids))


def _is_link_active(handle: NvmlHandle, link: int) -> bool:
    if _query_nvml(pynvml.nvmlDeviceGetNvLinkState, handle, link):
        return True
    # An idle link may be in the sleep state, which it leaves on the next transfer.
    state = _read_field(handle, pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link)
    return state in (pynvml.NVML_NVLINK_STATE_ACTIVE, pynvml.NVML_NVLINK_STATE_SLEEP)


def _read_link_gbs(handle: NvmlHandle, link: int, generation: int) -> float:
    """Return the generation's nominal bandwidth, unless NVML reports another: workstation cards have slower links.

    NVML reports the signaling rate, which is a few percent above the nominal one (26.6 GB/s for 25).
    """
    nominal_gbs = NVLINK_SPECS[generation].link_gbs
    reported_mbs = _read_field(handle, pynvml.NVML_FI_DEV_NVLINK_GET_SPEED, link)
    if not reported_mbs:
        reported_mbs = _read_field(handle, pynvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON)
    if not reported_mbs or abs(reported_mbs / 1e3 - nominal_gbs) < 0.1 * nominal_gbs:
        return nominal_gbs
    return reported_mbs / 1e3


def _read_field(handle: NvmlHandle, field_id: int, link: int = 0) -> int | None:
    """Return an unsigned NVML field, or None. Each field has a status, and its value is undefined on failure."""
    values = _query_nvml(pynvml.nvmlDeviceGetFieldValues, handle, [(field_id, link)])
    if not values or values[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return values[0].value.uiVal


def _query_nvml(query: Callable[..., Any], *args: Any) -> Any:
    """Return None on an NVML error: a link index out of range, no NVLink, an old driver, or an inaccessible GPU."""
    try:
        return query(*args)
    except pynvml.NVMLError:
        return None
