"""This module finds the modules that can draw random values, so that all other modules run at no extra cost."""

import dis
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

DROPOUT_FUNCTIONS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}
SAMPLING_FUNCTIONS = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "normal"}
SAMPLING_FUNCTIONS |= {"bernoulli", "multinomial", "poisson", "gumbel_softmax", "rrelu"}
IN_PLACE_FUNCTIONS = {"uniform_", "normal_", "bernoulli_", "exponential_", "random_", "cauchy_", "log_normal_"}
IN_PLACE_FUNCTIONS |= {"geometric_"}
RANDOM_FUNCTIONS = frozenset(
    {"scaled_dot_product_attention", *DROPOUT_FUNCTIONS, *SAMPLING_FUNCTIONS, *IN_PLACE_FUNCTIONS}
)
DISTRIBUTION_METHODS = frozenset({"sample", "rsample"})  # of torch.distributions, which call the functions above
RATE_PATTERN = re.compile("drop|jitter|noise|^p$")
# In these packages, a module whose rates are all zero draws nothing.
KNOWN_PACKAGES = ("torch.", "transformers.", "distgemm.")

AttributePath = tuple[str, ...]


class RandomSources(NamedTuple):
    """This record says when a module draws random values in training mode."""

    is_unconditional: bool = False
    rate_paths: tuple[AttributePath, ...] = ()  # it also draws while one of these attributes is not zero

    def is_active(self, module: nn.Module) -> bool:
        """Return whether `module` can draw with the current values of its rates."""
        for path in self.rate_paths:
            if _get_attribute(module, path):
                return True
        return self.is_unconditional


def find_random_sources(module: nn.Module) -> RandomSources:
    """Return when the module's own forward method draws. Its children and hooks are not included."""
    names, is_known = _scan_module_class(type(module))  # type: ignore[arg-type]
    if not names:
        return RandomSources()
    paths = [path for name in names for path in ((name,), (name, "p"), ("config", name))]
    rate_paths = tuple(path for path in paths if isinstance(_get_attribute(module, path), int | float))
    return RandomSources(is_unconditional=not (is_known and rate_paths), rate_paths=rate_paths)


def is_random_hook(hook: Callable[..., Any]) -> bool:
    """Return whether a hook, or a function that it names, calls one of torch's random functions."""
    while isinstance(hook, partial):
        hook = hook.func
    owner = type(getattr(hook, "__self__", hook))
    routine = hook if inspect.isroutine(hook) else owner.__call__
    function = getattr(hook, "__func__", routine)  # A bound method has its function there.
    reachable_functions = _find_reachable_functions([function], owner)
    return any(_calls_random_function(reachable.__code__) for reachable in reachable_functions)


def _get_attribute(value: Any, path: AttributePath) -> Any:
    """Return the nested attribute at `path`, or None if it is absent."""
    for name in path:
        value = getattr(value, name, None)
    return value


@cache
def _scan_module_class(module_class: type) -> tuple[tuple[str, ...], bool]:
    """Return the names that may hold rates, which are empty if it never draws, and whether all its code is known."""
    functions = _find_reachable_functions([vars(base).get("forward") for base in module_class.__mro__], module_class)
    if not any(_calls_random_function(function.__code__) for function in functions):
        return (), True
    names = {name for function in functions for name in function.__code__.co_names if RATE_PATTERN.search(name)}
    is_known = all(function.__globals__.get("__name__", "").startswith(KNOWN_PACKAGES) for function in functions)
    return tuple(sorted(names | {"p"})), is_known


def _find_reachable_functions(roots: list[Any], owner: type) -> set[FunctionType]:
    """Follow the names in each function to globals, closures, imported modules and the methods of `owner`."""
    functions: set[FunctionType] = set()
    pending = list(roots)
    while pending:
        function = pending.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in functions:
            continue
        functions.add(function)
        package = function.__globals__.get("__name__", "")
        if package.startswith(("torch.", "distgemm.")):
            continue
        names = {name for code in _list_code_objects(function.__code__) for name in code.co_names}
        namespaces = [function.__globals__, *(vars(base) for base in owner.__mro__ if base is not nn.Module)]
        values = [namespace.get(name) for namespace in namespaces for name in names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                values.append(cell.cell_contents)
        imported_modules = [
            value for value in values if inspect.ismodule(value) and not value.__name__.startswith("torch")
        ]
        values += [vars(imported).get(name) for imported in imported_modules for name in names]
        pending += [value.__func__ if isinstance(value, staticmethod | classmethod) else value for value in values]
    return functions


def _list_code_objects(code: CodeType) -> list[CodeType]:
    """Return `code` and the code of the functions and comprehensions that are nested in it."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(inner for constant in nested for inner in _list_code_objects(constant))]


@cache
def _calls_random_function(code: CodeType) -> bool:
    """Return whether `code` names a random function. `self.dropout` is a child or a rate, and does not count."""
    random_names = RANDOM_FUNCTIONS | DISTRIBUTION_METHODS
    for code_object in _list_code_objects(code):
        if random_names.isdisjoint(code_object.co_names):
            continue
        for previous, instruction in pairwise(dis.get_instructions(code_object)):
            is_name = instruction.opcode in dis.hasname
            if is_name and instruction.argval in random_names and previous.argval != "self":
                return True
    return False
