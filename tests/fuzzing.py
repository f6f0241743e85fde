"""Mutations that corrupt a file, and the memory and time limits within which a reader must reject it."""

import json
import re
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import strategies as st

MEMORY_LIMIT_BYTES = 2**30
CPU_TIME_LIMIT_SECONDS = 10
EDGE_VALUES = [10**9, 10**30, -1, 0, 2.5, 1e-320, float("nan"), float("inf"), True, None, "x", "\ud800", [], [[1]], {}]
DELETE = ...  # a mutation that removes the value


@contextmanager
def limit_memory():
    """Limit the block's additional address space, and assert its CPU time, which does not depend on system load."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    start_time = time.process_time()
    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (mapped_pages * resource.getpagesize() + MEMORY_LIMIT_BYTES, hard_limit))
    try:
        with pytest.raises(MemoryError):  # the limit is in effect
            bytes(2 * MEMORY_LIMIT_BYTES)
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft_limit, hard_limit))
    assert time.process_time() - start_time < CPU_TIME_LIMIT_SECONDS


def make_huge(file):
    """Replace `file` with a sparse file of 64 GiB."""
    with file.open("wb") as stream:
        stream.truncate(2**36)


def list_json_locations(value):
    """Return the container and key of every value nested in `value`, depth first."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return []
    locations = []
    for key in keys:
        locations.append((value, key))
        locations += list_json_locations(value[key])
    return locations


def mutate_json_value(text):
    """Return a strategy for the JSON `text` with one value, at any depth, replaced or removed."""

    def apply_mutation(index, replacement):
        document = json.loads(text)
        container, key = list_json_locations(document)[index]
        if replacement is DELETE:
            del container[key]
        else:
            container[key] = replacement
        return json.dumps(document).encode()

    location_count = len(list_json_locations(json.loads(text)))
    return st.builds(apply_mutation, st.sampled_from(range(location_count)), st.sampled_from([*EDGE_VALUES, DELETE]))


def mutate_bytes(text):
    """Return a strategy for `text` truncated, or with one byte replaced by up to three."""
    data = text.encode()
    offsets = st.sampled_from(range(len(text)))
    truncated = offsets.map(lambda offset: data[:offset])
    replaced = st.builds(lambda offset, new: data[:offset] + new + data[offset + 1 :], offsets, st.binary(max_size=3))
    return truncated | replaced


def assert_read_or_rejected(read, path_pattern):
    """Assert that `read` succeeds, or raises a short ValueError or FileNotFoundError that matches `path_pattern`."""
    with limit_memory():
        try:
            read()
        except (ValueError, FileNotFoundError) as error:
            message = str(error)
        else:
            return
    assert re.search(path_pattern, message)
    assert len(message) < 1500
    assert "allocate" not in message
