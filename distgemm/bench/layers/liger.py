"""This module builds the Liger baseline of the decoder benchmark, if `liger_kernel` is installed."""

import copy
import sys
from importlib import import_module, util
from typing import Any, NamedTuple

from distgemm.bench.timing import Call


class LigerModel(NamedTuple):
    """This record holds a model with Liger's kernels, and the globals that Liger replaces in its modeling module."""

    model: Any
    namespace: dict[str, Any]
    replacements: dict[str, Any]

    def wrap_call(self, call: Call) -> Call:
        """Return a call during which the replacements apply. Otherwise they would change the other baselines too."""

        def run_with_replacements() -> Any:
            originals = {name: self.namespace[name] for name in self.replacements}
            self.namespace.update(self.replacements)
            try:
                return call()
            finally:
                self.namespace.update(originals)

        return run_with_replacements


def create_liger_model(original: Any) -> LigerModel | None:
    """Return a copy of a transformers model that shares its parameters, or None without Liger or a GPU."""
    if original.device.type != "cuda" or not util.find_spec("liger_kernel"):
        return None
    apply_kernels = import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance
    model = copy.deepcopy(original, {id(parameter): parameter for parameter in original.parameters()})
    namespace = vars(sys.modules[type(original).__module__])
    originals = dict(namespace)
    apply_kernels(model)
    replacements = {name: namespace[name] for name, value in originals.items() if namespace[name] is not value}
    namespace.update(originals)
    return LigerModel(model, namespace, replacements)
