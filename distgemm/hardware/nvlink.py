"""The NVLink generations. Bandwidths are GB/s (10^9 bytes) per direction, which is half the advertised figure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NvlinkSpec:
    """The links of one NVLink generation."""

    num_links: int  # on the generation's largest GPU
    link_gbs: float

    @property
    def peak_gbs(self) -> float:
        return self.num_links * self.link_gbs


NVLINK_SPECS = {
    1: NvlinkSpec(num_links=4, link_gbs=20.0),
    2: NvlinkSpec(num_links=6, link_gbs=25.0),
    3: NvlinkSpec(num_links=12, link_gbs=25.0),
    4: NvlinkSpec(num_links=18, link_gbs=25.0),
    5: NvlinkSpec(num_links=18, link_gbs=50.0),
}


def get_nvlink_generation(arch: int) -> int:
    """Return the NVLink generation of a GPU that has links, from its architecture (90 for sm_90).

    NVML's own "version" is an enum that drivers number differently. A newer GPU gets the newest known generation.
    """
    return min(max(arch // 10 - 5, min(NVLINK_SPECS)), max(NVLINK_SPECS))
