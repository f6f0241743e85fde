"""Topology detection against a mock NVML."""

import pickle
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pynvml
import pytest

from distgemm.hardware import CPU, DeviceTopology, detect_gpus, detect_topology, find_gpu_spec, find_gpus_without_nvlink

SWITCH = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
GPU = pynvml.NVML_NVLINK_DEVICE_TYPE_GPU


@dataclass
class MockGpu:
    """A GPU as NVML reports it. A link's state is 0 for inactive, 1 for active and 2 for sleeping."""

    name: str
    capability: tuple[int, int]
    states: tuple[int, ...] = ()
    speed_mbs: int | None = None
    remote_type: int = SWITCH
    num_direct_peers: int = 1
    uuid: str = "GPU-0a1b"
    bridge: int | None = 0  # None for a card whose P2P status NVML cannot report

    def get_p2p_status(self, other, capability):
        assert capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        if None in (self.bridge, other.bridge):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return pynvml.NVML_P2P_STATUS_OK if self.bridge == other.bridge else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    def get_link_state(self, link):
        if not self.states:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        if link >= len(self.states):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        return int(self.states[link] == 1)

    def get_field_values(self, requests):
        [(field, link)] = requests
        field_values = {pynvml.NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON: self.speed_mbs}
        if self.capability >= (9, 0) and link < len(self.states):
            field_values = {
                pynvml.NVML_FI_DEV_NVLINK_GET_SPEED: self.speed_mbs,
                pynvml.NVML_FI_DEV_NVLINK_GET_STATE: self.states[link],
            }
        value = pynvml.c_nvmlFieldValue_t()
        if field_values.get(field) is None:
            value.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED
            value.value.uiVal = 1  # a value that the caller must ignore
        else:
            value.value.uiVal = field_values[field]
        return [value]


@pytest.fixture
def install_mock_gpus(monkeypatch):
    def install_mock_gpus(*cards):
        def get_handle(index):
            if cards[index] is None:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
            return cards[index]

        calls = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": get_handle,
            "DeviceGetUUID": lambda card: card.uuid,
            "DeviceGetName": lambda card: card.name,
            "DeviceGetCudaComputeCapability": lambda card: card.capability,
            "DeviceGetNvLinkState": MockGpu.get_link_state,
            "DeviceGetNvLinkVersion": lambda card, link: {8: 5, 9: 7}.get(card.capability[0], 0),
            "DeviceGetFieldValues": MockGpu.get_field_values,
            "DeviceGetP2PStatus": MockGpu.get_p2p_status,
            "DeviceGetNvLinkRemoteDeviceType": lambda card, link: card.remote_type,
            "DeviceGetNvLinkRemotePciInfo": lambda card, link: SimpleNamespace(busId=link % card.num_direct_peers),
        }
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    detect_topology.cache_clear()
    find_gpus_without_nvlink.cache_clear()
    yield install_mock_gpus
    detect_topology.cache_clear()
    find_gpus_without_nvlink.cache_clear()


# Each card, with its expected generation, link count, peak GB/s, whether it is switched, and its direct peer count.
CARDS = {
    "A100 whose version reads 5": (MockGpu("NVIDIA A100-SXM4-80GB", (8, 0), (1,) * 12, 25000), (3, 12, 300, True, 0)),
    "H100 that raises at link 18": (MockGpu("NVIDIA H100 80GB HBM3", (9, 0), (1,) * 18, 26562), (4, 18, 450, True, 0)),
    "H100 that answers NotSupported": (MockGpu("NVIDIA H100 80GB HBM3", (9, 0)), (None, 0, None, False, 0)),
    "H800": (MockGpu("NVIDIA H800", (9, 0), (0, 1) * 8, 26562), (4, 8, 200, True, 0)),
    "B200 asleep": (MockGpu("NVIDIA B200", (10, 0), (2,) * 18, 53125), (5, 18, 900, True, 0)),
    "V100 with no speed": (MockGpu("Tesla V100-SXM2-32GB", (7, 0), (1,) * 6), (2, 6, 150, True, 0)),
    "bridged pair": (MockGpu("NVIDIA A100 80GB PCIe", (8, 0), (1,) * 12, 25000, GPU), (3, 12, 300, False, 1)),
    "no bridge fitted": (MockGpu("NVIDIA A100 80GB PCIe", (8, 0), (0,) * 12), (None, 0, None, False, 0)),
    "board of four": (MockGpu("NVIDIA H100", (9, 0), (1,) * 18, 26562, GPU, 3), (4, 18, 450, False, 3)),
    "slow links": (MockGpu("NVIDIA RTX A6000", (8, 6), (1,) * 4, 14062, GPU), (3, 4, 56.248, False, 1)),
}


@pytest.mark.parametrize(("card", "expected"), CARDS.values(), ids=CARDS)
def test_links_are_detected_despite_differences_between_drivers(install_mock_gpus, card, expected):
    install_mock_gpus(card)
    [gpu] = detect_gpus()
    actual = gpu.topology
    assert (
        actual.nvlink,
        actual.num_links,
        actual.peak_gbs,
        actual.switched,
        actual.num_direct_peers,
    ) == pytest.approx(expected)


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_no_driver_means_no_gpus(monkeypatch, code):
    def raise_nvml_error():
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlInit", raise_nvml_error)
    assert detect_gpus() == []


def test_a_gpu_is_found_by_uuid_among_others(install_mock_gpus):
    install_mock_gpus(
        MockGpu("NVIDIA A100", (8, 0), uuid="GPU-aa"), None, MockGpu("NVIDIA H200", (9, 0), uuid="GPU-bb")
    )
    assert [gpu.index for gpu in detect_gpus()] == [0, 2]
    assert detect_topology("GPU-bb").name == detect_topology("bb").name == "NVIDIA H200"
    assert detect_topology("MIG-cc") == DeviceTopology("unknown GPU")
    assert detect_topology(None) == CPU


def test_cards_on_different_bridges_have_no_nvlink_path(install_mock_gpus):
    bridges = {"GPU-aa": 0, "GPU-bb": 0, "GPU-cc": 1, "GPU-dd": 1, "GPU-ee": None}
    card = CARDS["bridged pair"][0]
    install_mock_gpus(*(replace(card, uuid=uuid, bridge=bridge) for uuid, bridge in bridges.items()))
    assert find_gpus_without_nvlink("aa") == {"cc", "dd"}
    assert find_gpus_without_nvlink("GPU-dd") == {"aa", "bb"}
    assert find_gpus_without_nvlink("ee") == find_gpus_without_nvlink("MIG-ff") == set()


def test_identical_gpus_have_equal_topologies_after_pickling(install_mock_gpus):
    install_mock_gpus(*(MockGpu("NVIDIA H200", (9, 0), (1,) * 18, uuid=uuid) for uuid in ("GPU-aa", "GPU-bb")))
    assert len({detect_topology("aa"), pickle.loads(pickle.dumps(detect_topology("bb")))}) == 1


@pytest.mark.parametrize(
    ("name", "expected_model"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("h100_pcie", "H100 PCIe"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H20-3e", "H20"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_gpu_models_are_matched_by_entire_words(name, expected_model):
    spec = find_gpu_spec(name)
    assert (spec.name if spec else None) == expected_model
