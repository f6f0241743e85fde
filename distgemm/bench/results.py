"""Benchmark results and their JSON file, which holds one `Results` for each run environment.

The records' field names are the file's keys, and their annotations are the schema that `load_results` enforces.
"""

import json
import reprlib
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from distgemm.bench.schema import convert_fields, convert_value, make_choice_constraint, raise_invalid_value
from distgemm.file_io import PathLike, parse_json_object, read_bytes, wrap_parse_errors
from distgemm.hardware import COLLECTIVES, get_bus_factor

VERSION = 1

SOURCE_NVLINK = "measured on NVLink"
SOURCE_ONE_GPU = "measured on one GPU"
SOURCE_CPU = "measured on CPUs"
SOURCE_NO_NVLINK = "measured without NVLink"
SOURCE_PREDICTED = "predicted"
SOURCES = (SOURCE_NVLINK, SOURCE_ONE_GPU, SOURCE_CPU, SOURCE_NO_NVLINK, SOURCE_PREDICTED)

LIBRARIES = ("distgemm", "baseline", "pipeline", "apart")
FORWARD_OPERATIONS = ("mlp", "all_gather_linear", "linear_reduce_scatter", "linear_all_reduce", "moe", "moe_layer")
DECODER_OPERATIONS = {"prefill": "decoder_layer", "train": "decoder_layer_training"}  # by the pass
OPERATIONS = (*FORWARD_OPERATIONS, *(f"{name}_backward" for name in FORWARD_OPERATIONS), *DECODER_OPERATIONS.values())
LAYER_OPERATIONS = ("mlp", "moe_layer", "decoder_layer")

# The bounds on every nonzero number in a file. They keep each derived figure finite.
MIN_MAGNITUDE = 1e-30
MAX_MAGNITUDE = 1e30

# A lone surrogate could not be written to a report.
Text = Annotated[str, Meta(pattern=r"\A[^\ud800-\udfff]*\Z", description="a string of valid Unicode")]
Count = Annotated[int, Meta(ge=0, description="an integer of at least 0")]
PositiveCount = Annotated[int, Meta(gt=0, description="an integer of at least 1")]
Number = Annotated[float, Meta(ge=0, description="a number of at least 0")]
PositiveNumber = Annotated[float, Meta(gt=0, description="a number greater than 0")]
JsonObject = Annotated[dict, Meta(description="an object")]
JsonObjects = Annotated[list[dict], Meta(description="a list of objects")]

Record = TypeVar("Record")


@dataclass(frozen=True)
class RunEnvironment:
    """The environment in which results were measured, or for which they were predicted."""

    chip: Text  # the GPU model
    nvlink: Count | None  # the generation
    peak_gbs: PositiveNumber | None  # NVLink's bandwidth per direction
    ranks: PositiveCount
    mode: Text  # the rank mode
    source: Annotated[str, make_choice_constraint(SOURCES)]


@dataclass(frozen=True)
class CollectiveTime:
    """One library's time for one collective and message size."""

    collective: Annotated[str, make_choice_constraint(COLLECTIVES)]
    library: Text
    dtype: Text
    bytes: Count  # of the full array, as in nccl-tests
    time_us: PositiveNumber
    wrong: Count | None  # the number of incorrect elements; None if unchecked
    path: Text  # the algorithm

    @property
    def algbw_gbs(self) -> float:
        """The algorithm bandwidth of nccl-tests."""
        return self.bytes / self.time_us / 1e3

    def busbw_gbs(self, ranks: int) -> float:
        """Return the bus bandwidth of nccl-tests, for a group of `ranks` ranks."""
        return self.algbw_gbs * get_bus_factor(self.collective, ranks)


@dataclass(frozen=True)
class WorkloadTime:
    """One library's time for one operation of a workload."""

    name: Text
    tokens: Count
    operation: Annotated[str, make_choice_constraint(OPERATIONS)]
    library: Annotated[str, make_choice_constraint(LIBRARIES)]
    time_us: PositiveNumber
    gemm_us: Number  # the GEMMs alone
    wire_us: Number  # the communication alone
    flops: Number  # per rank
    wire_bytes: Number  # sent per rank

    @property
    def hidden(self) -> float:
        """The fraction of the shorter of GEMM and communication that overlapped. Negative if overlap lost time."""
        return compute_hidden_fraction(self.time_us, self.gemm_us, self.wire_us)

    @property
    def exposed_us(self) -> float:
        """The time in excess of the GEMMs alone."""
        return max(self.time_us - self.gemm_us, 0.0)

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6

    @property
    def busbw_gbs(self) -> float:
        """The bytes that a rank sends, divided by the time of the entire operation."""
        return self.wire_bytes / self.time_us / 1e3


@dataclass(frozen=True)
class GemmTime:
    """One library's time for one GEMM on one GPU."""

    name: Text
    format: Text
    m: PositiveCount
    n: PositiveCount
    k: PositiveCount
    library: Text
    time_us: PositiveNumber
    bytes: PositiveCount  # the minimum memory traffic
    peak_tflops: PositiveNumber | None  # from the data sheet, if the GPU model is known
    peak_gbs: PositiveNumber | None
    plan: Text  # the GemmConfig, for display

    @property
    def tflops(self) -> float:
        return 2 * self.m * self.n * self.k / self.time_us / 1e6

    @property
    def flops_per_byte(self) -> float:
        """The arithmetic intensity."""
        return 2 * self.m * self.n * self.k / self.bytes

    @property
    def roofline_tflops(self) -> float | None:
        """The roofline bound at this arithmetic intensity, or None for an unknown GPU."""
        if not self.peak_tflops or not self.peak_gbs:
            return None
        return min(self.peak_tflops, self.flops_per_byte * self.peak_gbs / 1e3)

    @property
    def bound(self) -> str:
        """The resource that sets the roofline bound: "compute" or "memory"."""
        return "compute" if self.roofline_tflops == self.peak_tflops else "memory"

    @property
    def roofline_fraction(self) -> float | None:
        return _divide_if_known(self.tflops, self.roofline_tflops)


@dataclass(frozen=True)
class MoeTime:
    """One library's time for one MoE layer on one GPU."""

    name: Text
    format: Text
    tokens: Count
    routing: Text
    passes: Text
    library: Text
    time_us: PositiveNumber
    flops: Number
    weight_bytes: Count  # of the experts that receive tokens

    @property
    def tflops(self) -> float:
        return self.flops / self.time_us / 1e6

    @property
    def weight_gbs(self) -> float:
        return self.weight_bytes / self.time_us / 1e3


@dataclass(frozen=True)
class SuiteResult:
    """The result of one operation in `bench all`. A figure that was not measured is None."""

    feature: Text
    model: Text
    format: Text
    operation: Text
    interface: Text
    style: Text
    passes: Text
    tokens: Count  # of all ranks; mode "scale" runs an eighth of them
    time_us: PositiveNumber
    peer: Text  # the fastest baseline, or "" if there is none
    peer_us: Number | None
    floor_us: Number | None = None  # the roofline bound
    gemm_us: Number | None = None  # the GEMMs alone
    wire_us: Number | None = None  # the communication alone
    baseline_us: Number | None = None  # torch's GEMMs and the collectives, sequentially
    time_growth: Number | None = None  # relative to a tenth of the tokens
    memory_growth: Number | None = None

    @property
    def speed(self) -> float | None:
        """The speedup over the fastest baseline."""
        return _divide_if_known(self.peer_us, self.time_us)

    @property
    def roofline_fraction(self) -> float | None:
        return _divide_if_known(self.floor_us, self.time_us)

    @property
    def hidden(self) -> float | None:
        """The fraction of the shorter of GEMM and communication that overlapped."""
        if self.gemm_us is None or self.wire_us is None:
            return None
        return compute_hidden_fraction(self.time_us, self.gemm_us, self.wire_us)

    @property
    def time_over_comm(self) -> float | None:
        """The time divided by the communication time, if the operation is communication-bound."""
        if self.gemm_us and self.wire_us and self.wire_us > self.gemm_us:
            return self.time_us / self.wire_us
        return None

    @property
    def time_over_baseline(self) -> float | None:
        return _divide_if_known(self.time_us, self.baseline_us)


@dataclass(frozen=True)
class Results:
    """All records of one run environment."""

    setting: RunEnvironment
    collectives: list[CollectiveTime] = field(default_factory=list)
    workloads: list[WorkloadTime] = field(default_factory=list)
    gemms: list[GemmTime] = field(default_factory=list)
    moes: list[MoeTime] = field(default_factory=list)
    gaps: list[SuiteResult] = field(default_factory=list)


def compute_hidden_fraction(time_us: float, gemm_us: float, comm_us: float) -> float:
    """Return the time that overlap saved, as a fraction of the most that it can save."""
    shorter_us = min(gemm_us, comm_us)
    return (gemm_us + comm_us - time_us) / shorter_us if shorter_us else 0.0


def format_binary_size(nbytes: float) -> str:
    """Format a message size, such as "16 KiB"."""
    units = ("B", "KiB", "MiB", "GiB")
    exponent = sum(nbytes >= 1024**power for power in range(1, len(units)))
    return f"{nbytes / 1024**exponent:.4g} {units[exponent]}"


def serialize_results(*results: Results) -> str:
    """Serialize `results` as the content of a results file."""
    document = {"version": VERSION, "results": [asdict(entry) for entry in results]}
    return json.dumps(document, indent=2, allow_nan=False)


def load_results(path: PathLike) -> list[Results]:
    """Read the `--json` output of `distgemm run`, `bench` or `predict`.

    Unknown keys are ignored, so that adding one needs no new version.

    Returns:
        One `Results` for each run environment in the file.

    Raises:
        ValueError: the file is malformed, exceeds 16 MiB or has another version. The message names the file, and the
            key and value at fault.
        OSError: the file cannot be read.
    """
    with wrap_parse_errors(path, "Save the output of `distgemm run`, `bench` or `predict CONFIG` with --json"):
        document = parse_json_object(read_bytes(path))
        if "version" not in document or "results" not in document:
            raise ValueError("it holds no distgemm results")
        if document["version"] != VERSION:
            raise ValueError(f"it has version {reprlib.repr(document['version'])}, and this distgemm reads {VERSION}")
        entries = convert_value("results", document["results"], JsonObjects)
        return [_convert_results(entry, f"results[{index}]") for index, entry in enumerate(entries)]


def _convert_results(entry: dict[str, Any], key: str) -> Results:
    def convert_records(record_type: type[Record], name: str) -> list[Record]:
        rows = convert_value(f"{key}.{name}", entry.get(name, []), JsonObjects)
        return [_convert_record(record_type, row, f"{key}.{name}[{index}]") for index, row in enumerate(rows)]

    setting = convert_value(f"{key}.setting", entry.get("setting"), JsonObject)
    return Results(
        setting=_convert_record(RunEnvironment, setting, f"{key}.setting"),
        collectives=convert_records(CollectiveTime, "collectives"),
        workloads=convert_records(WorkloadTime, "workloads"),
        gemms=convert_records(GemmTime, "gemms"),
        moes=convert_records(MoeTime, "moes"),
        gaps=convert_records(SuiteResult, "gaps"),
    )


def _convert_record(record_type: type[Record], row: dict[str, Any], key: str) -> Record:
    values = convert_fields(record_type, row, key_prefix=f"{key}.")
    # msgspec can express neither a range with a gap nor an integer bound beyond 64 bits.
    for name, value in values.items():
        if isinstance(value, int | float) and value != 0 and not MIN_MAGNITUDE < value < MAX_MAGNITUDE:
            raise_invalid_value(f"{key}.{name}", value, f"a magnitude from {MIN_MAGNITUDE} to {MAX_MAGNITUDE}")
    return record_type(**values)


def _divide_if_known(dividend: float | None, divisor: float | None) -> float | None:
    if dividend is None or not divisor:
        return None
    return dividend / divisor
