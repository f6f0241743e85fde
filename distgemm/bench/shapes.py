"""Parse GEMM shapes from the command line, and derive each rank's weight shapes from a CSV file of models."""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from distgemm.file_io import MIB, read_bytes, wrap_parse_errors
from distgemm.int_math import cdiv

MAX_SIZE = 2**20
SIZE_COLUMNS = ("hidden", "heads", "kv_heads", "head_dim")
REQUIRED_COLUMNS = ("model", *SIZE_COLUMNS)
OPTIONAL_COLUMNS = ("dense_intermediate", "expert_intermediate")
TOTAL_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum:?", re.IGNORECASE)  # a spreadsheet's label for a row of sums

CsvRow = dict[Any, Any]  # values beyond the last column are a list under the key None


class WeightShape(NamedTuple):
    """A named [n, k] weight."""

    name: str
    n: int
    k: int


def parse_sizes(text: str, form: str) -> tuple[int, ...]:
    """Parse a shape such as "16x7168x8192", with as many sizes as `form`, such as "MxNxK"."""
    size_texts = re.split(r"\s*[x×*]\s*", text.strip().lower())
    if len(size_texts) != form.count("x") + 1:
        raise ValueError(f"the shape {text!r:.40} is not of the form {form}")
    return tuple(_parse_size(size_text, f"a size in {text!r:.40}") for size_text in size_texts)


def parse_tokens(text: str) -> list[int]:
    """Parse one or more token counts, separated by commas or spaces."""
    count_texts = text.replace(",", " ").split() or [""]
    return [_parse_size(count_text, "a token count") for count_text in count_texts]


def _parse_size(text: str, subject: str) -> int:
    digits = text.strip().removesuffix(".0")  # pandas writes a column with missing values as floats
    if not re.fullmatch(r"[0-9]{1,7}", digits) or not 0 < int(digits) <= MAX_SIZE:
        raise ValueError(f"{subject} is {text!r:.40}: expected an integer from 1 to {MAX_SIZE}")
    return int(digits)


def load_shard_shapes(path: Path, tp_size: int) -> list[WeightShape]:
    """Return the distinct weight shapes that the models in a CSV file give one of `tp_size` tensor-parallel ranks.

    Raises:
        ValueError: the file is malformed or exceeds 1 MiB.
    """
    with wrap_parse_errors(path):
        rows_by_line = _read_model_rows(path)
        if not rows_by_line:
            raise ValueError("it lists no model")
        shapes = []
        for line_number, row in rows_by_line.items():
            shapes += _get_shard_shapes(row, line_number, tp_size)
        if _ends_with_sums(list(rows_by_line.values())):
            raise ValueError(f"line {max(rows_by_line)} holds the sums of the lines above: delete it, or name it Total")
    distinct_shapes: dict[tuple[int, int], WeightShape] = {}
    for shape in shapes:
        distinct_shapes.setdefault((shape.n, shape.k), shape)
    return list(distinct_shapes.values())


def _read_model_rows(path: Path) -> dict[int, CsvRow]:
    """Return the rows by line number, without blank rows and labeled totals."""
    text = read_bytes(path, MIB).decode("utf-8-sig")
    header_line = text.partition("\n")[0]
    delimiter = max(",;\t", key=header_line.count)
    reader = csv.DictReader(io.StringIO(text, newline=""), restval="", delimiter=delimiter, skipinitialspace=True)
    columns = ["_".join(heading.lower().split()) for heading in reader.fieldnames or ()]
    reader.fieldnames = columns
    missing_columns = [column for column in REQUIRED_COLUMNS if column not in columns]
    if missing_columns:
        raise ValueError(f"its first line must name the columns {', '.join(missing_columns)}")
    for column in (*REQUIRED_COLUMNS, *OPTIONAL_COLUMNS):
        if columns.count(column) > 1:
            raise ValueError(f"it has two columns named {column}")
    rows_by_line = {}
    for row in reader:
        if _is_model_row(row):
            rows_by_line[reader.line_num] = row
    return rows_by_line


def _is_model_row(row: CsvRow) -> bool:
    is_blank = not any(row[column].strip() for column in REQUIRED_COLUMNS)
    return not is_blank and not TOTAL_LABEL.fullmatch(row["model"].strip())


def _ends_with_sums(rows: list[CsvRow]) -> bool:
    """Return whether the last row sums the others. Without a known label it could be a model, so it is an error."""
    sizes = [[_parse_size(row[column], column) for column in SIZE_COLUMNS] for row in rows]
    *previous_rows, last_row = sizes
    return len(previous_rows) > 1 and last_row == [sum(column) for column in zip(*previous_rows, strict=True)]


def _get_shard_shapes(row: CsvRow, line_number: int, tp_size: int) -> list[WeightShape]:
    """Return the shapes of one rank's attention projections, MLP and experts."""
    model = row["model"].strip().rpartition("/")[2] or f"line {line_number}"
    extra_values = row.get(None, ())
    if "".join(extra_values).strip():
        raise ValueError(f"{model} has more values than there are columns: write numbers without separators")

    def read_size(column: str) -> int:
        return _parse_size(row[column], f"{column} of {model}")

    hidden_size = read_size("hidden")
    head_dim = read_size("head_dim")
    num_local_heads = cdiv(read_size("heads"), tp_size)
    num_local_kv_heads = cdiv(read_size("kv_heads"), tp_size)
    shapes = [
        WeightShape(f"{model} qkv", n=(num_local_heads + 2 * num_local_kv_heads) * head_dim, k=hidden_size),
        WeightShape(f"{model} out", n=hidden_size, k=num_local_heads * head_dim),
    ]
    # Expert parallelism gives each rank entire experts, so their weights are not sharded.
    for column, name, num_shards in (
        ("dense_intermediate", model, tp_size),
        ("expert_intermediate", f"{model} expert", 1),
    ):
        if row.get(column, "").strip():
            intermediate_size = cdiv(read_size(column), num_shards)
            shapes.append(WeightShape(f"{name} up", n=2 * intermediate_size, k=hidden_size))
            shapes.append(WeightShape(f"{name} down", n=hidden_size, k=intermediate_size))
    return shapes
