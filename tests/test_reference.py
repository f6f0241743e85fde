"""The API reference is generated from the docstrings."""

import runpy
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def test_the_reference_matches_the_docstrings():
    generate_reference = runpy.run_path(str(DOCS_DIRECTORY / "generate_reference.py"))["generate_reference"]
    page = (DOCS_DIRECTORY / "reference.md").read_text("utf-8")
    assert page == generate_reference() + "\n", "run: python docs/generate_reference.py > docs/reference.md"
