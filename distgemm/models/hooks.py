"""This module tells whether a module's parent may compute its result without calling it."""

from torch import nn

from distgemm.compat.torch_modules import has_hooks, list_hooks

# transformers leaves its recording hooks in place, but they do nothing unless a call asks for their outputs.
RECORDING_HOOK_MODULE = "transformers.utils.output_capturing"


def is_unmodified(module: nn.Module, allowed_hook_modules: tuple[str, ...] = ()) -> bool:
    """Return whether a call runs only its class's forward method, and draws no random values that ranks must share.

    Args:
        allowed_hook_modules: the Python modules whose hooks do not count.
    """
    attributes = module.__dict__
    if "forward" in attributes:
        return False
    if module.training and "random_scope" in attributes and attributes["random_scope"].sources.is_active(module):
        return False
    if not has_hooks(module):
        return True
    return all(
        (getattr(hook, "__module__", None) or "").startswith(allowed_hook_modules) for hook in list_hooks(module)
    )
