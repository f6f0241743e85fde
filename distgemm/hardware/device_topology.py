"""One rank's device and its NVLinks, as the input of the cost model."""

from dataclasses import dataclass

from distgemm.hardware.gpu_specs import GPU_SPECS, GpuSpec, find_gpu_spec
from distgemm.hardware.nvlink import NVLINK_SPECS

# The GPUs that are connected by NVLink bridges instead of NVSwitch, and how many peers a bridge gives each.
_BRIDGED_PEER_COUNTS = {"H100 PCIe": 1, "H100 NVL": 1, "H200 NVL": 3}


@dataclass(frozen=True)
class DeviceTopology:
    """A device's model and links. No field identifies a card, so ranks on identical GPUs have equal topologies."""

    name: str
    gpu_spec: GpuSpec | None = None  # None for a GPU that is not in GPU_SPECS
    nvlink: int | None = None  # the generation; None without an active link
    num_links: int = 0  # the number of active links
    peak_gbs: float | None = None  # of all active links together, per direction
    switched: bool = False  # whether the links lead to an NVSwitch
    num_direct_peers: int = 0  # the number of directly connected GPUs; 0 behind a switch

    @staticmethod
    def from_name(name: str) -> "DeviceTopology":
        """Return the topology of a standard node of this GPU: bridges for PCIe cards, and otherwise NVSwitch.

        Raises:
            ValueError: `name` matches no entry of `GPU_SPECS`.
        """
        spec = find_gpu_spec(name)
        if spec is None:
            raise ValueError(f"unknown GPU {name!r}: use one of {', '.join(GPU_SPECS)}")
        if spec.nvlink is None:
            return DeviceTopology(name=spec.name, gpu_spec=spec)
        num_direct_peers = _BRIDGED_PEER_COUNTS.get(spec.name, 0)
        return DeviceTopology(
            name=spec.name,
            gpu_spec=spec,
            nvlink=spec.nvlink,
            num_links=spec.num_links,
            peak_gbs=spec.num_links * NVLINK_SPECS[spec.nvlink].link_gbs,
            switched=num_direct_peers == 0,
            num_direct_peers=num_direct_peers,
        )

    @property
    def supports_nvls(self) -> bool:
        """Whether the hardware supports NVLS, which needs an NVSwitch of NVLink 4 or later."""
        return self.switched and (self.nvlink or 0) >= 4

    def get_nvlink_gbs(self, world_size: int) -> float | None:
        """Return the peak bandwidth per direction in a group of `world_size` ranks, or None if it must use PCIe."""
        if self.peak_gbs is None or not self.num_direct_peers:
            return self.peak_gbs
        num_peers = world_size - 1
        if num_peers > self.num_direct_peers:
            return None
        # Without a switch, the links to GPUs outside the group are unused.
        return self.peak_gbs * max(num_peers, 1) / self.num_direct_peers


CPU = DeviceTopology("CPU", GpuSpec("CPU", arch=0, sms=0, memory_gbs=20, nvlink=None, num_links=0, fp32=0.1, bf16=0.1))


def get_reference_topology(topology: DeviceTopology) -> DeviceTopology:
    """Return the NVSwitch node whose choice of algorithms is used by ranks that share one GPU or run on CPUs."""
    if find_gpu_spec(topology.name):
        standard_node = DeviceTopology.from_name(topology.name)
        if standard_node.switched:
            return standard_node
    return DeviceTopology.from_name("H100")
