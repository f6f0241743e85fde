"""GEMM shapes from the command line and from CSV files of models."""

import pytest

from distgemm.bench.shapes import load_shard_shapes, parse_sizes, parse_tokens

MODELS_CSV = """model,hidden,dense_intermediate,heads,kv_heads,head_dim,expert_intermediate
org/dense,8192,28672,64,8,128,
org/sparse,2048,,32,4,128,768
org/twin,8192,28672,64,8,128,
"""
COLUMN_SUMS = "18432,57344,160,20,384,768\n"
EXPECTED_SHAPES = [
    *[("dense qkv", 1280, 8192), ("dense out", 8192, 1024), ("dense up", 7168, 8192), ("dense down", 8192, 3584)],
    *[("sparse qkv", 768, 2048), ("sparse out", 2048, 512)],
    *[("sparse expert up", 1536, 2048), ("sparse expert down", 2048, 768)],
]


@pytest.mark.parametrize(
    "text",
    [
        MODELS_CSV,
        "\ufeff" + MODELS_CSV.replace("\n", "\r\n"),
        MODELS_CSV.replace(",", ", ") + "\n,,,,,,\n",
        MODELS_CSV.replace("kv_heads", "KV Heads "),
        MODELS_CSV.replace(",", ";"),
        MODELS_CSV.replace(",", "\t").replace("28672", "28672.0"),
        f"{MODELS_CSV}Total,{COLUMN_SUMS}",
        f"{MODELS_CSV}\nGRAND TOTAL:,,,,,,768\n",
    ],
    ids=[
        "clean",
        "from a spreadsheet",
        "spaced",
        "reformatted heading",
        "semicolons",
        "from pandas",
        "with totals",
        "partial total",
    ],
)
def test_every_csv_dialect_gives_the_same_distinct_shapes(tmp_path, text):
    (tmp_path / "models.csv").write_bytes(text.encode())
    assert load_shard_shapes(tmp_path / "models.csv", 8) == EXPECTED_SHAPES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"Models\n" + MODELS_CSV.encode(), "first line must name the columns model, hidden"),
        (MODELS_CSV.replace("2048", "2k").encode(), "hidden of sparse is '2k'"),
        (MODELS_CSV[:-12].encode(), "of twin is ''"),
        (MODELS_CSV.encode("utf-16"), "utf-8"),
        (MODELS_CSV.splitlines()[0].encode(), "lists no model"),
        (MODELS_CSV.replace("2048", "2,048").encode(), "sparse has more values than there are columns"),
        (MODELS_CSV.replace("dense_intermediate", "Hidden").encode(), "two columns named hidden"),
        (f"{MODELS_CSV}Gesamt,{COLUMN_SUMS}".encode(), "line 5 holds the sums of the lines above: delete it"),
        (f"{MODELS_CSV}\n,{COLUMN_SUMS}".encode(), "line 6 holds the sums"),
        (f"{MODELS_CSV},-,-,-,-,-,-".encode(), "hidden of line 5 is '-'"),
    ],
    ids=range(10),
)
def test_a_malformed_csv_file_is_rejected(tmp_path, data, message):
    (tmp_path / "models.csv").write_bytes(data)
    with pytest.raises(ValueError, match=f"models.csv: .*{message}"):
        load_shard_shapes(tmp_path / "models.csv", 8)


def test_a_model_is_not_mistaken_for_a_total(tmp_path):
    (tmp_path / "models.csv").write_text("model,hidden,heads,kv_heads,head_dim\nTotal-7B,64,4,2,16\ntwin,64,4,2,16\n")
    assert load_shard_shapes(tmp_path / "models.csv", 2) == [("Total-7B qkv", 64, 64), ("Total-7B out", 64, 32)]


def test_sizes_accept_spaces_and_any_multiplication_sign():
    assert parse_sizes(" 16 × 7168X8192", "MxNxK") == (16, 7168, 8192)
    assert parse_tokens("1, 16 256") == [1, 16, 256]
    for invalid_text in ("16x8", "0x8x8", "1x2x-3", "9999999x1x1"):
        with pytest.raises(ValueError, match=invalid_text):
            parse_sizes(invalid_text, "MxNxK")
