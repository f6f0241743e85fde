"""This module presents a training state in the parameter layout of the model that loads it.

The layouts differ in two ways. A weight has extra dimensions for heads or units if the ranks shard it unevenly, and
always had them in release 0.1.0. That release also stacked `gate_proj` and `up_proj` into one `gate_up_proj`.
"""

import re
from typing import Any

from torch import Tensor, nn

from distgemm.models.checkpoint.regions import group_dims
from distgemm.models.checkpoint.state_file import decode_value, encode_value
from distgemm.models.checkpoint.tensor_files import TensorAlias
from distgemm.nn.shard_spec import iter_shard_specs

STACKED_PROJECTIONS = ("gate_proj", "up_proj")
STACKED_NAME_PATTERN = re.compile(r"(.*\.)(gate_proj|up_proj)(\.weight|\.bias)")


class LayoutMigration:
    """A migration rewrites the tree of a state.json, and records where the files hold each tensor of the result.

    A tensor that fits no known layout is left as it is, for the loader to report.

    Args:
        tree: the state, with each value as `encode_value` gives it.
        model: the model to load into.
        tensors: its state dict, with each tied tensor once.

    Attributes:
        aliases: for `ChunkReader`.
    """

    def __init__(self, tree: dict[str, Any], model: nn.Module, tensors: dict[str, Tensor]) -> None:
        self._tree = tree
        self._tensors = tensors
        self._saved_shapes = {name: tuple(shape) for name, shape in tree["model"]["dict"]}
        specs = {getattr(module, name): spec for module, name, spec in iter_shard_specs(model)}
        self._model_aliases: dict[str, TensorAlias] = {}
        for name, tensor in tensors.items():
            is_changed = self._saved_shapes.get(name) != tuple(tensor.shape)
            if is_changed and tensor in specs and (alias := self._find_alias(name, specs[tensor].original_shape)):
                self._model_aliases[name] = alias
        self.aliases = dict(self._model_aliases)

    def migrate_tree(self, optimizer_groups: list[list[int | None]] | None) -> dict[str, Any]:
        """Return the tree in the model's layout.

        Args:
            optimizer_groups: each parameter group's indices in `model.parameters()`, or None for no optimizer.

        Raises:
            ValueError: the optimizer's state cannot be migrated.
        """
        if not self._model_aliases:
            return self._tree
        shapes = {name: list(self._tensors[name].shape) for name in self._model_aliases}
        replaced_names = {alias.stored_key for alias in self._model_aliases.values()}
        shapes |= {name: list(shape) for name, shape in self._saved_shapes.items() if name not in replaced_names}
        has_same_names = shapes.keys() == self._tensors.keys()
        if has_same_names:
            shapes = {name: shapes[name] for name in self._tensors}
        tree = self._tree | {"model": encode_value(shapes, "", {})}
        if has_same_names and optimizer_groups is not None and "optimizer" in tree:
            tree |= self._migrate_optimizer(optimizer_groups)
        return tree

    def _find_alias(self, name: str, original_shape: tuple[int, ...]) -> TensorAlias | None:
        if name in self._saved_shapes:
            saved_shape = self._saved_shapes[name]
            return TensorAlias(name, saved_shape, original_shape) if group_dims(saved_shape, original_shape) else None
        match = STACKED_NAME_PATTERN.fullmatch(name)
        if not match:
            return None
        stacked_name = f"{match[1]}gate_up_proj{match[3]}"
        saved_shape = self._saved_shapes.get(stacked_name, ())
        if saved_shape[:1] != (2,) or not group_dims(saved_shape[1:], original_shape):
            return None
        section = STACKED_PROJECTIONS.index(match[2])
        return TensorAlias(stacked_name, saved_shape, original_shape, section=section, num_sections=2)

    def _get_saved_name(self, name: str) -> str:
        return self._model_aliases[name].stored_key if name in self._model_aliases else name

    def _migrate_optimizer(self, groups: list[list[int | None]]) -> dict[str, Any]:
        """Return the entries `trained` and `optimizer`, in which each parameter has the state saved for its values."""
        names = [name for name, tensor in self._tensors.items() if isinstance(tensor, nn.Parameter)]
        saved_parameter_names = set(map(self._get_saved_name, names))
        saved_names = [name for name in self._saved_shapes if name in saved_parameter_names]
        class_name, *saved_groups = self._tree["trained"]
        saved_members = _list_members(saved_groups, saved_names)
        members = _list_members(groups, names)
        saved_positions = {name: (index, group) for index, (name, group) in enumerate(saved_members)}
        has_same_members = {self._get_saved_name(name) for name, _ in members} == saved_positions.keys()
        # A parameter whose shape has changed may be in another group, since users choose groups by `ndim`.
        if (
            not has_same_members
            or len(groups) != len(saved_groups)
            or any(name not in self._model_aliases and saved_positions[name][1] != group for name, group in members)
        ):
            raise ValueError("it was not saved with an optimizer of the same parameters in the same groups")

        optimizer = dict(self._tree["optimizer"]["dict"])
        saved_states = dict(optimizer["state"]["dict"])
        states = []
        for index, (name, _) in enumerate(members):
            saved_index, _ = saved_positions[self._get_saved_name(name)]
            if saved_index in saved_states:
                states.append([index, self._migrate_parameter_state(saved_states[saved_index], name, index)])
        optimizer["state"] = {"dict": states}
        optimizer["param_groups"] = [
            _replace_members(saved_group, members, group) for group, saved_group in enumerate(optimizer["param_groups"])
        ]
        return {"trained": [class_name, *groups], "optimizer": {"dict": [list(pair) for pair in optimizer.items()]}}

    def _migrate_parameter_state(self, state: dict[str, Any], name: str, index: int) -> dict[str, Any]:
        """Return one parameter's encoded optimizer state, under the keys that its new `index` gives its tensors."""
        prefix = f"/'optimizer'/'state'/{index}"
        return {"dict": [[key, self._migrate_value(value, name, f"{prefix}/{key!r}")] for key, value in state["dict"]]}

    def _migrate_value(self, value: Any, name: str, key: str) -> Any:
        """Return an encoded value of the optimizer state of the parameter `name`. A tensor gets the alias `key`."""
        parameter_alias = self._model_aliases.get(name)
        match value:
            case {"tensor": [stored_key, shape, dtype, is_sharded]}:
                if parameter_alias is None or not shape:  # a scalar, such as Adam's step, has no layout
                    self.aliases[key] = TensorAlias(stored_key, tuple(shape), tuple(shape))
                    return {"tensor": [key, shape, dtype, is_sharded]}
                if tuple(shape) == parameter_alias.stored_shape:
                    self.aliases[key] = parameter_alias._replace(stored_key=stored_key)
                    return {"tensor": [key, list(self._tensors[name].shape), dtype, is_sharded]}

        def reject_tensor(stored_key: str, shape: list[int], _: bool) -> None:
            raise ValueError(
                f"the model's parameters have other shapes than were saved, and the optimizer state {stored_key} of "
                f"{name}, with shape {shape}, cannot be converted; load only the model, with optimizer=None"
            )

        decode_value(value, reject_tensor)
        return value


def _list_members(groups: list[list[int | None]], names: list[str]) -> list[tuple[str, int]]:
    """Return the name and the group of each of an optimizer's parameters. Those outside the model are numbered."""
    members = []
    outside_count = 0
    for group, indices in enumerate(groups):
        for index in indices:
            outside_count += index is None
            members.append((f"#{outside_count}" if index is None else names[index], group))
    return members


def _replace_members(saved_group: dict[str, Any], members: list[tuple[str, int]], group: int) -> dict[str, Any]:
    """Return an encoded parameter group with the saved settings, and the current parameters of `group`."""
    settings = dict(saved_group["dict"])
    settings["params"] = [index for index, (_, member_group) in enumerate(members) if member_group == group]
    settings.pop("param_names", None)  # torch then keeps the optimizer's own
    return {"dict": [list(pair) for pair in settings.items()]}
