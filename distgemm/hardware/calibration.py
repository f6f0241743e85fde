"""Fit the cost model's parameters to nccl-tests times: `python -m distgemm.hardware.calibration TIMES.csv`.

The file's columns are system, ranks, collective, bytes, time_us and library.
"""

import csv
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from distgemm.hardware.cost import (
    LINK_PARAMS,
    NCCL_PROTOCOL_PARAMS,
    CollectiveCostModel,
    LinkParams,
    NcclProtocolParams,
)
from distgemm.hardware.device_topology import DeviceTopology

# The fitted fields and their initial values. A parameter that no sample constrains keeps its initial value.
INITIAL_LINK_PARAMS = {"launch_us": 8.0, "hop_us": 1.0, "efficiency": 0.8}
INITIAL_PROTOCOL_PARAMS = {
    "ll_efficiency": 0.4,
    "ll128_latency_us": 10.0,
    "ll128_efficiency": 0.8,
    "simple_latency_us": 30.0,
    "local_copy_fraction": 0.3,
    "nvls_efficiency": 0.8,
    "p2p_setup_hops": 2.0,
    "p2p_hops_per_peer": 0.25,
}
EPSILON = 1e-3  # the finite-difference step of the Jacobian
DAMPING = 0.1
NOISE_SCALE = 0.05  # a sample whose log error exceeds this is weighted down


@dataclass(frozen=True)
class TimingSample:
    """One measured time of a collective."""

    topology: DeviceTopology
    world_size: int
    collective: str
    nbytes: int
    time_us: float

    @property
    def is_held_out(self) -> bool:
        """Whether the sample is in the validation set, which holds every other power of two."""
        return self.nbytes.bit_length() % 2 == 1

    @property
    def nvlink_generation(self) -> int:
        return self.topology.nvlink or 0


@dataclass(frozen=True)
class CostModelParams:
    """A complete set of parameters for the model of NCCL."""

    links: dict[int, LinkParams]  # by NVLink generation
    protocols: NcclProtocolParams

    def predict_time_us(self, sample: TimingSample) -> float:
        """Return the time that these parameters predict for the sample's collective."""
        default_model = CollectiveCostModel.create(sample.topology, sample.world_size)
        model = replace(default_model, link=self.links[sample.nvlink_generation], protocols=self.protocols)
        return model.predict_nccl_us(sample.collective, sample.nbytes)

    def compute_median_errors(self, samples: list[TimingSample]) -> dict[int, float]:
        """Return the median relative error for each NVLink generation."""
        errors: dict[int, list[float]] = defaultdict(list)
        for sample in samples:
            relative_error = abs(self.predict_time_us(sample) / sample.time_us - 1)
            errors[sample.nvlink_generation].append(relative_error)
        return {generation: statistics.median(values) for generation, values in errors.items()}


DEFAULT_PARAMS = CostModelParams(links=LINK_PARAMS, protocols=NCCL_PROTOCOL_PARAMS)


def read_samples(path: Path, library: str = "NCCL") -> list[TimingSample]:
    """Read the rows of a CSV file whose `library` column starts with `library`."""
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = [row for row in csv.DictReader(stream) if row["library"].startswith(library)]
    return [
        TimingSample(
            topology=DeviceTopology.from_name(row["system"]),
            world_size=int(row["ranks"]),
            collective=row["collective"],
            nbytes=int(row["bytes"]),
            time_us=float(row["time_us"]),
        )
        for row in rows
    ]


def fit_params(samples: list[TimingSample], num_steps: int = 20) -> CostModelParams:
    """Fit by damped Gauss-Newton on the logarithms of parameters and times, with outliers weighted down."""

    def compute_residuals(log_params: np.ndarray) -> np.ndarray:
        params = _unpack_params(log_params)
        return np.log([params.predict_time_us(sample) / sample.time_us for sample in samples])

    initial_link_values = list(INITIAL_LINK_PARAMS.values()) * len(LINK_PARAMS)
    log_params = np.log([*initial_link_values, *INITIAL_PROTOCOL_PARAMS.values()])
    identity = np.eye(len(log_params))
    for _ in range(num_steps):
        residuals = compute_residuals(log_params)
        perturbed_residuals = np.array([compute_residuals(log_params + EPSILON * axis) for axis in identity])
        jacobian = (perturbed_residuals - residuals) / EPSILON  # [parameters, samples]
        weighted_jacobian = jacobian / np.hypot(1, residuals / NOISE_SCALE)
        normal_matrix = weighted_jacobian @ jacobian.T + DAMPING * identity
        log_params -= np.linalg.solve(normal_matrix, weighted_jacobian @ residuals)
    return _unpack_params(log_params)


def _unpack_params(log_params: np.ndarray) -> CostModelParams:
    """Unpack the fit's vector: the link parameters of each generation, then the protocol parameters."""
    values = iter(np.exp(log_params).tolist())
    links = {}
    for generation, link in LINK_PARAMS.items():
        fitted_fields = {name: next(values) for name in INITIAL_LINK_PARAMS}
        links[generation] = replace(link, **fitted_fields)
    protocol_fields = {name: next(values) for name in INITIAL_PROTOCOL_PARAMS}
    return CostModelParams(links=links, protocols=NcclProtocolParams(**protocol_fields))


def _print_errors(title: str, params: CostModelParams, samples: list[TimingSample]) -> None:
    errors = params.compute_median_errors(samples)
    print(f"{title}:", ", ".join(f"NVLink {generation} {error:.1%}" for generation, error in errors.items()))


def main(path: Path) -> None:
    """Print the fitted parameters, and their errors on held-out sizes and held-out world sizes."""
    samples = read_samples(path)
    fitted = fit_params([sample for sample in samples if not sample.is_held_out])
    for params in (*fitted.links.values(), fitted.protocols):
        print(", ".join(f"{name}={value:.3f}" for name, value in vars(params).items()))

    held_out = [sample for sample in samples if sample.is_held_out]
    _print_errors("this fit, held-out sizes", fitted, held_out)
    _print_errors("default parameters, held-out sizes", DEFAULT_PARAMS, held_out)
    for world_size in sorted({sample.world_size for sample in samples}):
        training = [sample for sample in samples if sample.world_size != world_size]
        validation = [sample for sample in samples if sample.world_size == world_size]
        _print_errors(f"{world_size} ranks, fitted without them", fit_params(training), validation)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
