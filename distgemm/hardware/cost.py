"""Predict the time of a collective or a GEMM as latencies plus bytes over bandwidths.

Every function is pure, so ranks that pass equal arguments get equal results. `calibration.py` fits the parameters to
published NCCL times. The models of distgemm's algorithms follow from their structure, and are not validated on NVLink.
"""

import math
from dataclasses import dataclass

from distgemm.hardware.device_topology import DeviceTopology
from distgemm.hardware.gpu_specs import GPU_SPECS, GpuSpec

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")
MAX_LL_BYTES = 256 * 1024  # the LL protocol's largest payload to each peer


@dataclass(frozen=True)
class LinkParams:
    """The latencies and the efficiency of one interconnect generation."""

    launch_us: float  # an eager NCCL call with no payload
    hop_us: float  # from a store on one GPU until a poll on another observes it
    efficiency: float  # payload bandwidth as a fraction of the line rate
    kernel_us: float  # a minimal kernel in a CUDA graph: one load and one store


@dataclass(frozen=True)
class NcclProtocolParams:
    """NCCL's LL, LL128 and Simple protocols, which trade latency for bandwidth. One set fits every interconnect."""

    ll_efficiency: float  # LL has a flag in every 8 bytes
    ll128_latency_us: float
    ll128_efficiency: float  # LL128 has a flag in every 128 bytes
    simple_latency_us: float  # fences and filling the pipeline; Simple then uses the whole link
    local_copy_fraction: float  # the time to copy the local shard, as a fraction of the time to send it
    nvls_efficiency: float  # the bandwidth of in-switch reduction, as a fraction of the link's
    p2p_setup_hops: float  # point-to-point traffic: the handshake with all peers
    p2p_hops_per_peer: float  # point-to-point traffic: the additional latency of each peer


LINK_PARAMS = {
    3: LinkParams(launch_us=9.49, hop_us=0.898, efficiency=0.720, kernel_us=2.3),
    4: LinkParams(launch_us=4.99, hop_us=0.800, efficiency=0.844, kernel_us=1.8),
    5: LinkParams(launch_us=7.87, hop_us=1.287, efficiency=0.729, kernel_us=3.3),
}
NCCL_PROTOCOL_PARAMS = NcclProtocolParams(
    ll_efficiency=0.37,
    ll128_latency_us=9.3,
    ll128_efficiency=0.763,
    simple_latency_us=39.3,
    local_copy_fraction=0.339,
    nvls_efficiency=0.723,
    p2p_setup_hops=2.09,
    p2p_hops_per_peer=0.315,
)
PCIE_PARAMS = LinkParams(launch_us=9.0, hop_us=2.0, efficiency=0.7, kernel_us=2.3)
PCIE_GBS = 32.0  # PCIe 4 x16

PER_PEER_US = 0.08  # addressing and polling one more peer
COPY_OUT_EXPOSED = 0.25  # the tail of a pipelined copy-out, which overlaps no transfer, as a fraction of the copy
SUSTAINED_FLOPS = 0.75  # the fractions of the data sheet's rates that a warm GPU sustains
SUSTAINED_MEMORY = 0.9
ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "fp4": 0.5}


@dataclass(frozen=True)
class CollectiveCostModel:
    """The interconnect of a group of ranks, with one method for each algorithm.

    Each method takes a collective's name and the size of its full array, and returns microseconds.
    """

    topology: DeviceTopology
    world_size: int
    link: LinkParams
    peak_gbs: float
    protocols: NcclProtocolParams = NCCL_PROTOCOL_PARAMS

    @staticmethod
    def create(topology: DeviceTopology, world_size: int) -> "CollectiveCostModel":
        """Return the model of NVLink if it connects `world_size` ranks, and otherwise that of PCIe."""
        peak_gbs = topology.get_nvlink_gbs(world_size)
        if peak_gbs is None:
            return CollectiveCostModel(topology, world_size, link=PCIE_PARAMS, peak_gbs=PCIE_GBS)
        return CollectiveCostModel(topology, world_size, link=_get_link_params(topology.nvlink), peak_gbs=peak_gbs)

    @property
    def num_peers(self) -> int:
        return self.world_size - 1

    def predict_transfer_us(self, nbytes: float) -> float:
        """Return the time for one rank to send `nbytes`, without latencies."""
        return nbytes / (self.peak_gbs * self.link.efficiency * 1e3)

    def predict_nccl_us(self, collective: str, nbytes: float) -> float:
        """Model NCCL: a ring (or point-to-point sends) with the fastest protocol, or NVLS."""
        protocols = self.protocols
        if self.world_size == 1:
            return self.link.launch_us + predict_memory_us(2 * nbytes, self.topology)
        if collective in ("all_to_all", "send"):
            num_hops = protocols.p2p_setup_hops + protocols.p2p_hops_per_peer * self.num_peers
        elif collective == "all_reduce":
            num_hops = 2 * self.num_peers
        else:
            num_hops = self.num_peers
        traffic_factor = get_bus_factor(collective, self.world_size) + protocols.local_copy_fraction / self.world_size
        transfer_us = self.predict_transfer_us(nbytes * traffic_factor)
        ll_us = transfer_us / protocols.ll_efficiency
        ll128_us = protocols.ll128_latency_us + transfer_us / protocols.ll128_efficiency
        simple_us = protocols.simple_latency_us + min(transfer_us, self._predict_nvls_transfer_us(collective, nbytes))
        return self.link.launch_us + num_hops * self.link.hop_us + min(ll_us, ll128_us, simple_us)

    def predict_ll_us(self, collective: str, nbytes: float) -> float:
        """Model the LL protocol: one kernel and one hop, with inline flags that double the traffic."""
        bytes_per_peer = self._get_bytes_per_peer(collective, nbytes)
        if bytes_per_peer > MAX_LL_BYTES:
            return math.inf
        transfer_us = self.predict_transfer_us(2 * bytes_per_peer * self.num_peers)
        return self._predict_latency_us(num_kernels=1, num_hops=1) + transfer_us

    def predict_bulk_us(self, collective: str, nbytes: float) -> float:
        """Model a handshake, a push and a flag to every peer, and a second kernel that copies or reduces the data."""
        bytes_per_peer = self._get_bytes_per_peer(collective, nbytes)
        push_us = self.predict_transfer_us(bytes_per_peer * self.num_peers)
        read_bytes = bytes_per_peer if collective in ("broadcast", "send") else bytes_per_peer * self.world_size
        written_bytes = bytes_per_peer if collective in ("all_reduce", "reduce_scatter") else read_bytes
        copy_us = predict_memory_us(read_bytes + written_bytes, self.topology)
        pipelined_us = max(push_us + COPY_OUT_EXPOSED * copy_us, copy_us)
        return self._predict_latency_us(num_kernels=2, num_hops=2) + pipelined_us

    def predict_two_shot_us(self, collective: str, nbytes: float) -> float:
        """Model an all-reduce as a reduce-scatter followed by an all-gather."""
        if collective != "all_reduce":
            return math.inf
        phases = ("reduce_scatter", "all_gather")
        return sum(min(self.predict_ll_us(phase, nbytes), self.predict_bulk_us(phase, nbytes)) for phase in phases)

    def predict_nvls_us(self, collective: str, nbytes: float) -> float:
        """Model a copy-in, a handshake, a multimem load's round trip, a multicast store and flag, and a copy-out."""
        copies_us = predict_memory_us(4 * nbytes, self.topology)
        latency_us = self._predict_latency_us(num_kernels=2, num_hops=4)
        return latency_us + copies_us + self._predict_nvls_transfer_us(collective, nbytes)

    def _predict_nvls_transfer_us(self, collective: str, nbytes: float) -> float:
        """The switch reads the full array from each rank, and each rank then sends its reduced shard once."""
        if collective != "all_reduce" or not self.topology.supports_nvls:
            return math.inf
        return self.predict_transfer_us(nbytes * (1 + 1 / self.world_size)) / self.protocols.nvls_efficiency

    def _get_bytes_per_peer(self, collective: str, nbytes: float) -> float:
        return nbytes if collective in ("all_reduce", "broadcast", "send") else nbytes / self.world_size

    def _predict_latency_us(self, num_kernels: int, num_hops: int) -> float:
        return num_kernels * self.link.kernel_us + num_hops * self.link.hop_us + self.num_peers * PER_PEER_US


# The keys are the values of a group's `path`.
_ALGORITHM_MODELS = {
    "nccl": CollectiveCostModel.predict_nccl_us,
    "packets": CollectiveCostModel.predict_ll_us,
    "bulk": CollectiveCostModel.predict_bulk_us,
    "two_shot": CollectiveCostModel.predict_two_shot_us,
    "switch": CollectiveCostModel.predict_nvls_us,
}
ALGORITHMS = tuple(_ALGORITHM_MODELS)


def get_bus_factor(collective: str, world_size: int) -> float:
    """Return the ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it."""
    _check_collective(collective)
    if collective in ("broadcast", "send"):
        return 1.0
    num_phases = 2 if collective == "all_reduce" else 1
    return num_phases * (world_size - 1) / world_size


def predict_collective_us(
    collective: str, nbytes: float, world_size: int, topology: DeviceTopology, algorithm: str
) -> float:
    """Return the predicted time of a collective whose full array has `nbytes`, as nccl-tests counts them.

    The time is infinite where the algorithm does not apply: "packets" above `MAX_LL_BYTES` per peer, "two_shot" or
    "switch" for any collective but all_reduce, and "switch" without NVLS.

    Raises:
        ValueError: `collective` or `algorithm` is unknown, `nbytes` is negative, or `world_size` is less than 1.
    """
    _check_collective(collective)
    if algorithm not in ALGORITHMS:
        raise ValueError(f"unknown algorithm {algorithm!r}: use one of {', '.join(ALGORITHMS)}")
    if nbytes < 0 or world_size < 1:
        raise ValueError(
            f"cannot predict {collective} with nbytes={nbytes}, world_size={world_size}: "
            "need nbytes >= 0 and world_size >= 1"
        )
    model = CollectiveCostModel.create(topology, 2 if collective == "send" else world_size)
    return _ALGORITHM_MODELS[algorithm](model, collective, nbytes)


def get_link_gbs(topology: DeviceTopology, world_size: int) -> float:
    """Return the payload bandwidth at which one rank can send, in GB/s."""
    return 1e-3 / CollectiveCostModel.create(topology, world_size).predict_transfer_us(1)


def predict_gemm_us(m: int, n: int, k: int, dtype_name: str, topology: DeviceTopology) -> float:
    """Return the roofline time of an [m, k] by [k, n] GEMM: the longer of its compute and its memory traffic."""
    spec = _get_gpu_spec(topology)
    compute_us = 2 * m * n * k / (spec.get_peak_tflops(dtype_name) * SUSTAINED_FLOPS * 1e6)
    operand_itemsize = ELEMENT_BYTES[dtype_name]
    output_itemsize = max(operand_itemsize, 2)
    traffic_bytes = (m * k + n * k) * operand_itemsize + m * n * output_itemsize
    return _get_link_params(spec.nvlink).kernel_us + max(compute_us, predict_memory_us(traffic_bytes, topology))


def predict_memory_us(nbytes: float, topology: DeviceTopology) -> float:
    """Return the time for a GPU to read or write `nbytes` of its local memory."""
    return nbytes / (_get_gpu_spec(topology).memory_gbs * SUSTAINED_MEMORY * 1e3)


def _check_collective(collective: str) -> None:
    if collective not in COLLECTIVES:
        raise ValueError(f"unknown collective {collective!r}: use one of {', '.join(COLLECTIVES)}")


def _get_gpu_spec(topology: DeviceTopology) -> GpuSpec:
    """Return the GPU's specification. An unknown model gets that of the most common GPU of its NVLink generation."""
    if topology.gpu_spec is not None:
        return topology.gpu_spec
    fallback_name = {4: "H100", 5: "B200"}.get(topology.nvlink or 0, "A100")
    return GPU_SPECS[fallback_name]


def _get_link_params(nvlink_generation: int | None) -> LinkParams:
    """Return the parameters of the nearest fitted NVLink generation, or those of PCIe for None."""
    if nvlink_generation is None:
        return PCIE_PARAMS
    nearest_generation = min(max(nvlink_generation, min(LINK_PARAMS)), max(LINK_PARAMS))
    return LINK_PARAMS[nearest_generation]
