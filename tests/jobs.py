"""This module runs multi-process jobs from a command line, as a user does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distgemm.comm.bootstrap.process_group import is_launched

REPO_ROOT = Path(__file__).parents[1]
JOB_TIMEOUT_S = 300

skip_under_launcher = pytest.mark.skipif(is_launched(), reason="starts its own jobs, so it cannot run under a launcher")


def run_job(*command):
    """Run `command` on CPUs and on loopback, and return its CompletedProcess. This Python's scripts lead the PATH."""
    env = os.environ | {
        "MPIRUN": "mpirun -hosts 127.0.0.1 -iface lo",
        "FI_TCP_IFACE": "lo",
        "UCX_TLS": "self,sm",
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    arguments = [str(argument) for argument in command]
    return subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=JOB_TIMEOUT_S)
