"""The command `distgemm topology`."""

import json
from typing import Any

from distgemm.cli.options import Json
from distgemm.cli.tables import print_table
from distgemm.hardware import DeviceTopology, GpuInfo, detect_gpus

HEADINGS = ("GPU", "model", "NVLink", "active links", "connection", "peak per direction")


def topology(as_json: Json = False) -> None:
    """List this machine's GPUs with their NVLink generation, active links and peak bandwidth."""
    gpus = detect_gpus()
    if as_json:
        print(json.dumps({"gpus": [_make_json_entry(gpu) for gpu in gpus]}, indent=2))
        return
    if not gpus:
        print("No NVIDIA GPU or driver found, so no NVLink. distgemm runs on CPUs here.")
        return
    print_table(HEADINGS, [_format_row(gpu) for gpu in gpus], num_label_columns=5)
    print("Peaks are line rates, not measurements. GPUs are numbered as in nvidia-smi.")


def _get_connection_type(device: DeviceTopology) -> str:
    if device.nvlink is None:
        return "PCIe"
    return "switch" if device.switched else "bridge"


def _format_row(gpu: GpuInfo) -> list[str]:
    device = gpu.topology
    return [
        str(gpu.index),
        device.name,
        str(device.nvlink or "none"),
        str(device.num_links),
        _get_connection_type(device),
        f"{device.peak_gbs:g} GB/s" if device.peak_gbs else "-",
    ]


def _make_json_entry(gpu: GpuInfo) -> dict[str, Any]:
    device = gpu.topology
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "chip": device.name,
        "nvlink": device.nvlink,
        "active_links": device.num_links,
        "connection": _get_connection_type(device),
        "neighbours": device.num_direct_peers,
        "peak_gbs": device.peak_gbs,
    }
