"""This module limits what a report reveals about the user's environment."""

import getpass
import os
import re
import socket
from contextlib import suppress

# A report names no other environment variable.
REPORTED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_SHM_DISABLE",
    "NCCL_IB_DISABLE",
    "NCCL_NVLS_ENABLE",
    "NCCL_CUMEM_ENABLE",
    "TORCH_SYMMMEM",
    "TORCH_SYMM_MEM_DISABLE_MULTICAST",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES",
)
MIN_SECRET_LENGTH = 8

_VERSION_PATTERN = r"\d+(\.\d+){1,2}"
_DIRECTORY_PATTERN = r"(?<![\w.>])(?:/[^\s/\"',:;()]+)+/"
_UUID_PATTERN = r"(?i)\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
_IPV4_PATTERN = r"(?<![\w.=-])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)"
_IPV6_PATTERN = r"(?i)(?<![\w:])(?=[0-9a-f:]*(?:::|(?::[0-9a-f]+){7}))[0-9a-f]*(?::[0-9a-f]*){2,7}(?![\w:])"
_PLACEHOLDERS = {
    _DIRECTORY_PATTERN: "<directory>/",
    _UUID_PATTERN: "<uuid>",
    _IPV4_PATTERN: "<address>",
    _IPV6_PATTERN: "<address>",
}


def get_reported_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in REPORTED_VARIABLES if name in os.environ}


class Redactor:
    """A redactor removes private data from text that distgemm does not control, such as an error message.

    It removes the user and host names, directories, UUIDs, IP addresses and the values of environment variables.
    """

    def __init__(self) -> None:
        hostname = socket.gethostname()
        names = {hostname, hostname.partition(".")[0], os.environ.get("MASTER_ADDR", "")}
        with suppress(KeyError, OSError):  # a container's user may have no name
            names.add(getpass.getuser())

        reported_values = get_reported_variables().values()
        patterns = []
        for value in os.environ.values():
            is_public = value in reported_values or re.fullmatch(_VERSION_PATTERN, value)
            if len(value) >= MIN_SECRET_LENGTH and not is_public:
                patterns.append(re.escape(value))
        # A name matches as a whole word, together with any domain that follows it.
        patterns += [rf"(?<![^\W_]){re.escape(name)}(?:\.[\w-]+)*(?![^\W_])" for name in names if name]
        patterns.sort(key=len, reverse=True)  # the first alternative that matches wins
        self._private_pattern = re.compile("|".join(patterns) or "(?!)")

    def redact(self, text: str) -> str:
        # A private path is replaced by another path, so that the directory pattern also removes its subdirectories.
        text = self._private_pattern.sub(lambda match: "/-" if match[0].startswith("/") else "<private>", text)
        for pattern, placeholder in _PLACEHOLDERS.items():
            text = re.sub(pattern, placeholder, text)
        return text
