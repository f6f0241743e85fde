"""Limit a patch to a range of its package's versions."""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType

from packaging.specifiers import SpecifierSet
from packaging.version import Version

Installer = Callable[[], None]


def has_version(package: ModuleType, version_range: str) -> bool:
    """Return whether `package` is in a range such as ">=2.11,<2.15". A nightly build counts as its release."""
    return Version(package.__version__).base_version in SpecifierSet(version_range)


def define_patch(package: ModuleType, version_range: str) -> Callable[[Installer], Installer]:
    """Decorate a function that installs a patch, so that it runs at most once, and only in `version_range`."""

    def decorate(install: Installer) -> Installer:
        @wraps(install)
        def install_in_range() -> None:
            if has_version(package, version_range):
                install()

        return cache(install_in_range)

    return decorate
