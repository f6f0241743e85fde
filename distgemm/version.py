"""The version. The package metadata and `distgemm --version` read this file without importing the package."""

__version__ = "0.2.0"
