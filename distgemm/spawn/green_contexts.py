"""Streams that each own some of one GPU's SMs, through CUDA's green contexts."""

import torch
from cuda.bindings import driver as cu

from distgemm.hardware import DeviceTopology, detect_topology, get_reference_topology
from distgemm.runtime.driver import call_driver
from distgemm.runtime.target import get_device_uuid, stream_sms

SM_GRANULARITY = 8  # the driver splits Hopper no finer


def create_slice_streams(count: int, fraction: int | None = None) -> list[torch.cuda.ExternalStream]:
    """Return `count` streams on disjoint SMs of the current GPU. They last as long as the process.

    Each has 1/`fraction` of the SMs, rounded down; by default, 1/`count`.
    """
    torch.zeros(1, device="cuda")  # creates the primary context
    device = call_driver(cu.cuDeviceGet, torch.cuda.current_device())
    all_sms = call_driver(cu.cuDeviceGetDevResource, device, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    sms_per_slice = max(all_sms.sm.smCount // (fraction or count) // SM_GRANULARITY, 1) * SM_GRANULARITY
    for ignore_clusters in (0, 1):  # respecting cluster boundaries wastes SMs, so eight slices may not fit
        resources, num_slices, _ = call_driver(
            cu.cuDevSmResourceSplitByCount, count, all_sms, ignore_clusters, sms_per_slice
        )
        if num_slices >= count:
            break
    else:
        raise RuntimeError(
            f"this GPU's {all_sms.sm.smCount} SMs give {num_slices} slices of {sms_per_slice}, not {count}"
        )
    streams = []
    for resource in resources[:count]:
        description = call_driver(cu.cuDevResourceGenerateDesc, [resource], 1)
        context = call_driver(
            cu.cuGreenCtxCreate, description, device, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
        )
        stream = int(call_driver(cu.cuGreenCtxStreamCreate, context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
        stream_sms[stream] = resource.sm.smCount
        streams.append(torch.cuda.ExternalStream(stream))
    return streams


def get_sliced_topology() -> DeviceTopology:
    """Return the topology by which the slices of the current GPU select their algorithms."""
    return get_reference_topology(detect_topology(get_device_uuid(torch.device("cuda"))))
