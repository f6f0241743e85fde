"""This module provides the Spin verifier, which is compiled once per test session."""

import pytest

from .spin import Verifier, find_missing_tools


@pytest.fixture(scope="session")
def verifier(tmp_path_factory):
    missing_tools = find_missing_tools()
    if missing_tools:
        pytest.skip(f"the protocol models need {' and '.join(missing_tools)} on the PATH")
    return Verifier(tmp_path_factory.mktemp("spin"))
