"""Let a worker import what its parent has imported.

pytest loads test modules from files that need not be on sys.path, and rewrites their asserts on the way.
"""

import ast
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import Any, NamedTuple


class ModuleSource(NamedTuple):
    """Where a module was loaded from. A namespace package has no file."""

    file: str | None
    package_path: list[str] | None
    rewrite_asserts: bool


def get_module_sources() -> dict[str, ModuleSource]:
    """Return the sources of this process's modules that are not part of its Python installation."""
    install_prefixes = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib")
    modules = {name: vars(module) for name, module in sys.modules.copy().items() if type(module) is ModuleType}
    sources = {}
    for name, namespace in modules.items():
        file = namespace.get("__file__") or ""
        if file.endswith(".py") and not file.startswith(install_prefixes):
            sources[name] = ModuleSource(file, namespace.get("__path__"), "@pytest_ar" in namespace)
            # pytest creates packages for the directories above a test.
            while (name := name.rpartition(".")[0]) and not modules.get(name, {}).get("__file__"):
                sources.setdefault(name, ModuleSource(None, list(modules.get(name, {}).get("__path__", [])), False))
    return sources


class ParentModuleFinder(MetaPathFinder):
    """Finds the modules in another process's `get_module_sources()`."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        if source.file is None:
            spec = ModuleSpec(name, loader=None)
            spec.submodule_search_locations = source.package_path
            return spec
        loader = (_AssertRewriter if source.rewrite_asserts else SourceFileLoader)(name, source.file)
        return spec_from_file_location(name, source.file, loader=loader, submodule_search_locations=source.package_path)


class _AssertRewriter(SourceFileLoader):
    """Loads a module with its asserts rewritten, as pytest does."""

    def get_code(self, fullname: str) -> CodeType:
        from _pytest.assertion.rewrite import rewrite_asserts  # pytest has no public name for it

        text = self.get_data(self.path)
        tree = ast.parse(text, self.path)
        rewrite_asserts(tree, text, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
