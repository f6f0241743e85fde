"""These functions check the installed packages and the launcher."""

import platform
import re
import shutil
import subprocess
from contextlib import suppress
from importlib import metadata

import mpi4py
import torch
from packaging.requirements import Requirement

from distgemm.comm.bootstrap.launchers import LaunchEnv, load_mpi, read_launch_env
from distgemm.doctor.report import CheckResult, make_failure
from distgemm.hardware.nccl_install import find_nccl_conflict, list_nccl_wheels

REPORTED_PACKAGES = ("distgemm", "torch", "triton", "cuda-bindings", "nvidia-ml-py", "numpy", "mpi4py", "transformers")
GPU_PACKAGE_PREFIXES = ("triton", "cuda-bindings", "nvidia-")


def check_versions() -> CheckResult:
    """Check the installed versions against distgemm's requirements, and the GPU packages against torch's."""
    descriptions = [f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"]
    for name in REPORTED_PACKAGES:
        version = _get_installed_version(name)
        if version:
            descriptions.append(f"{name} {version}")
    detail = ", ".join(descriptions)

    unmet = _find_unmet_requirements("distgemm")
    if unmet:
        return make_failure(f"distgemm needs {_describe_unmet(unmet)}. Found {detail}", _format_pip_command(unmet))
    unmet = [
        requirement
        for requirement in _find_unmet_requirements("torch")
        if requirement.name.startswith(GPU_PACKAGE_PREFIXES)
    ]
    if unmet:
        detail = f"torch was built for {_describe_unmet(unmet)}. Found {detail}"
        return CheckResult("warning", detail, _format_pip_command(unmet))
    return CheckResult("ok", detail)


def check_nccl() -> CheckResult:
    """Check that at most one NCCL wheel is installed, and that it is for torch's CUDA version."""
    conflict = find_nccl_conflict()
    if conflict:
        detail, advice = conflict
        return make_failure(detail, advice)
    if not torch.version.cuda:
        return CheckResult("skipped", "this torch has no CUDA")
    if not torch.distributed.is_nccl_available():
        return make_failure("this torch was built without NCCL", "Install one of PyTorch's official builds for Linux.")

    wheels = list_nccl_wheels()
    cuda_major = torch.version.cuda.partition(".")[0]
    if wheels and not wheels[0].startswith(f"nvidia-nccl-cu{cuda_major}="):
        wheel_name = wheels[0].partition("==")[0]
        advice = f"pip uninstall {wheel_name}, then reinstall torch, which installs the matching wheel."
        return make_failure(f"torch is built for CUDA {torch.version.cuda}, but its NCCL is {wheels[0]}", advice)
    nccl_version = ".".join(map(str, torch.cuda.nccl.version()))
    installed_wheel = wheels[0] if wheels else "no wheel"
    return CheckResult("ok", f"torch is built for NCCL {nccl_version}; {installed_wheel} is installed")


def check_launcher() -> CheckResult:
    """Check that the launcher's environment variables are complete and consistent."""
    try:
        launch_env = read_launch_env()
    except RuntimeError as error:
        return make_failure(str(error), "Unset the launcher's variables, or let the launcher set all of them.")
    if not launch_env.launcher:
        return CheckResult("ok", "none, so doctor starts its own ranks")
    nodes = "one node" if launch_env.one_node else "several nodes"
    return CheckResult("ok", f"{launch_env.launcher}, with {launch_env.size} ranks on {nodes}")


def check_mpi() -> CheckResult:
    """Check that mpi4py loads the library of this job's mpirun, or else of the one on the PATH, without MPI_Init."""
    launch_env = LaunchEnv()
    with suppress(RuntimeError):  # `check_launcher` reports it
        launch_env = read_launch_env()
    vendor = launch_env.launcher if launch_env.uses_mpi else _detect_mpirun_vendor()
    if vendor is None:
        return CheckResult("skipped", "neither MPICH's nor Open MPI's mpirun is on the PATH")

    mpi4py.rc.initialize = False
    try:
        library, version = load_mpi(vendor).get_vendor()
    except (ImportError, RuntimeError):
        detail = f"mpirun is {vendor}'s, but mpi4py cannot load any MPI library"
    else:
        detail = f"mpirun is {vendor}'s, and mpi4py loads {library} {'.'.join(map(str, version))}"
        if (library == "Open MPI") == (vendor == "Open MPI"):  # most other vendors ship MPICH under another name
            return CheckResult("ok", detail)
    advice = f"To launch with mpirun, set MPI4PY_LIBMPI to the path of {vendor}'s libmpi, or use that of distgemm[mpi]."
    return CheckResult("failed" if launch_env.uses_mpi else "warning", detail, advice)


def _detect_mpirun_vendor() -> str | None:
    mpirun_path = shutil.which("mpirun")
    if not mpirun_path:
        return None
    banner = subprocess.run([mpirun_path, "--version"], capture_output=True, text=True, timeout=30).stdout
    if re.search("Open MPI|OpenRTE", banner):
        return "Open MPI"
    return "MPICH" if re.search(r"HYDRA|Intel\(R\) MPI", banner) else None


def _get_installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _find_unmet_requirements(package: str) -> list[Requirement]:
    """Return the requirements of `package` that are installed in another version.

    A missing one is not reported: it would have failed an import, unless it is installed under another name.
    """
    if not _get_installed_version(package):
        return []
    unmet = []
    for requirement in map(Requirement, metadata.requires(package) or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        version = _get_installed_version(requirement.name)
        if version and not requirement.specifier.contains(version, prereleases=True):
            unmet.append(requirement)
    return unmet


def _describe_unmet(unmet: list[Requirement]) -> str:
    return " and ".join(
        f"{requirement.name}{requirement.specifier}, not {_get_installed_version(requirement.name)}"
        for requirement in unmet
    )


def _format_pip_command(unmet: list[Requirement]) -> str:
    return "pip install " + " ".join(f"'{requirement.name}{requirement.specifier}'" for requirement in unmet)
