"""Print the API reference, from the public docstrings: `python docs/generate_reference.py > docs/reference.md`."""

import inspect
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import distgemm
import distgemm.formats
import distgemm.testing
from distgemm.models import model_mixin

FORMAT_NAMES = ["read_quantized", "Window", "take_rows", "cat", "stack", "to_state_dict", "from_state_dict"]
TESTING_NAMES = ["run_ranks", "choose_mode", "close_pools", "ModeError", "RankError"]
SECTIONS = [
    (distgemm, distgemm.__all__),
    (distgemm.nn, distgemm.nn.__all__),
    (model_mixin, ["ParallelModelMixin"]),
    (distgemm.formats, FORMAT_NAMES),
    (distgemm.testing, TESTING_NAMES),
]
# The other methods of these classes are internal.
PUBLIC_METHODS = {
    distgemm.Group: ["synchronize", "close", "using", "explain", "set_timeout", "abandon"],
    distgemm.QuantizedTensor: ["dequantize", "narrow", "to", "with_activations"],
    model_mixin.ParallelModelMixin: ["generate", "generate_batch", "quantize", "save_pretrained"],
}
LAYER_METHODS = ["forward", "load_full", "quantize", "split", "load", "aux_loss", "z_loss", "balance"]


def format_signature(name: str, value: Any) -> str:
    """Return a call's parameters with their defaults, without annotations or `self`."""
    if inspect.isclass(value) and issubclass(value, Exception | model_mixin.ParallelModelMixin):
        return name
    parameters = inspect.signature(value).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(plain)}"


def format_docstring(value: Any) -> str:
    """Convert a Google-style docstring to Markdown: each section becomes a list."""
    text = inspect.cleandoc(value.__doc__ or "")
    text = re.sub(r"\n {8,}", " ", text)  # continuation lines
    text = re.sub(r"^(Args|Attributes|Returns|Raises):$", r"**\1**\n", text, flags=re.MULTILINE)
    return re.sub(r"^ {4}([*\w]+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE).replace("\n    ", "\n")


def generate_entries(module: ModuleType, names: list[str]) -> Iterator[str]:
    """Yield the Markdown blocks of a module's functions, classes and methods."""
    for name in sorted(names, key=str.lower):
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        yield f"### {name}"
        yield f"`{format_signature(name, value)}`"
        yield format_docstring(value)
        for method_name in PUBLIC_METHODS.get(value, LAYER_METHODS if module is distgemm.nn else []):
            method = getattr(value, method_name, None)
            if method and method.__doc__:
                yield f"#### `{format_signature(f'{name}.{method_name}', method)}`"
                yield format_docstring(method)


def generate_reference() -> str:
    """Return the whole page."""
    blocks = ["# API reference", "`docs/generate_reference.py` generates this page from the docstrings."]
    for module, names in SECTIONS:
        blocks.append(f"## {module.__name__}")
        blocks.extend(generate_entries(module, names))
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(generate_reference())
