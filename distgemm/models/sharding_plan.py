"""This module plans the sharding of a whole model. It modifies nothing, so an error leaves the model as it was."""

import logging
from typing import Any, NoReturn

from torch import nn

from distgemm.comm.group import Group
from distgemm.models import mixins
from distgemm.models.block_planner import MLP_STYLES, STANDALONE_STYLES, BlockPlanner, get_unsupported_reason
from distgemm.models.hf_compat.module_classes import forward_calls_super
from distgemm.models.tp_styles import Style, Styles, find_block_styles, is_experts, is_linear
from distgemm.models.verification.verdicts import find_failures
from distgemm.nn.shard_spec import ShardSpec

logger = logging.getLogger(__name__)

DEFAULT_ALIGNMENT = 16  # features


class ShardingPlan(BlockPlanner):
    """A sharding plan covers every module of a model. All ranks of `tp` and `ep` must construct it together.

    Attributes:
        replicated_blocks: the reason, by path, for each block that is unsupported or that failed verification.

    Raises:
        ValueError: the model cannot be sharded over these groups.
    """

    def __init__(self, model: Any, tp: Group | None, ep: Group | None, alignment: int = DEFAULT_ALIGNMENT) -> None:
        super().__init__(model, model.config.get_text_config(), tp, ep, alignment, model.get_output_embeddings())
        self._blocks_to_verify: dict[nn.Module, Styles] = {}
        self._unsupported_reasons: dict[nn.Module, str] = {}

        # Shard every block that is supported.
        experts_modules = [module for module in self.paths if is_experts(module)]
        for experts in experts_modules:
            self.shard_experts(experts)
        if ep and not experts_modules:
            raise ValueError(
                f"ep was given, but {type(model).__name__} has no experts with transformers' experts interface; "
                "pass only tp"
            )
        if tp:
            has_sharded_block = self._shard_blocks(model, tp)
            if not has_sharded_block and not experts_modules:
                self._raise_nothing_sharded(model)
            self._shard_vocabulary(model, tp)
        self._check_module_plans()

        # Replicate the blocks whose results would change.
        failures = find_failures(model, self, self._blocks_to_verify, self._unsupported_reasons)
        for block in failures.keys() - self._unsupported_reasons.keys():
            self._revert_block(block)
        self._check_module_plans()
        self.replicated_blocks = {path: failures[module] for module, path in self.paths.items() if module in failures}
        for path, reason in self.replicated_blocks.items():
            logger.debug("%s stays replicated: %s", path, reason)

    def _shard_blocks(self, model: Any, tp: Group) -> bool:
        """Shard every supported attention block, MLP and standalone layer, and return whether there was one."""
        has_sharded_block = False
        covered_modules: set[nn.Module] = set()
        for block, path in self.paths.items():
            if block in covered_modules or is_experts(block):
                continue
            styles = find_block_styles(path, block, model.tp_plan or {})
            if not any(style in (*MLP_STYLES, *STANDALONE_STYLES) for style in styles.values()):
                continue
            if reason := get_unsupported_reason(block, styles):
                self._unsupported_reasons[block] = reason
                continue
            logger.debug("sharding %s over %d ranks with the styles %s", path, tp.size, styles)
            self.shard_block(block, styles, tp)
            has_sharded_block = True
            # Standalone layers have unsharded inputs and outputs, and so need no verification.
            if Style.ROW in styles.values():
                self._blocks_to_verify[block] = styles
                covered_modules.update(block.modules())
        return has_sharded_block

    def _shard_vocabulary(self, model: Any, tp: Group) -> None:
        """Shard the input embedding and the LM head by token id."""
        embedding = model.get_input_embeddings()
        plan = self.module_plans[embedding]
        if plan.mixin is mixins.EmbeddingMixin:
            plan.shard_specs["weight"] = plan.shard_specs["weight"].shard_dim_in_units(0, embedding.num_embeddings, tp)
            plan.attributes["group"] = tp
        # `tp_plan` may have sharded the head already.
        if is_linear(self.lm_head) and "parallel_spec" not in self.module_plans[self.lm_head].attributes:
            self._shard_standalone_linear(self.lm_head, tp, is_row=False)

    def _revert_block(self, block: nn.Module) -> None:
        """Replicate a block, and let it run its original forward method."""
        if self.module_plans[block].mixin is mixins.RMSNormMixin:
            self.module_plans[block].mixin = mixins.LocalTensorMixin
            return
        for module in block.modules():
            previous_mixin = self.module_plans[module].mixin
            self.module_plans[module] = self._plan_replicated(module)
            if previous_mixin is mixins.LocalTensorMixin:  # It may be a norm that was reverted already.
                self.module_plans[module].mixin = mixins.LocalTensorMixin

    def _check_module_plans(self) -> None:
        """Raise ValueError for a module that cannot run on DTensor parameters, or for a tie that would break."""
        specs_by_tensor_id: dict[int, ShardSpec] = {}
        for module, plan in self.module_plans.items():
            if plan.mixin is mixins.LocalTensorMixin and forward_calls_super(module):
                self._raise_cannot_shard(module, "its forward calls super(), which would see DTensor parameters")
            if isinstance(module, nn.Conv1d):
                self._raise_cannot_shard(module, "recurrent layers read their convolution's weight from outside it")
            for name, spec in plan.shard_specs.items():
                tied_spec = specs_by_tensor_id.setdefault(id(getattr(module, name)), spec)
                if tied_spec.shape != spec.shape or tied_spec.shard_dims != spec.shard_dims:
                    self._raise_cannot_shard(
                        module, f"its {name} is tied to {tied_spec.source_name}, which is sharded differently"
                    )

    def _raise_nothing_sharded(self, model: Any) -> NoReturn:
        if self._unsupported_reasons:
            block, block_reason = next(iter(self._unsupported_reasons.items()))
            reason = f"in {self.paths[block]} ({type(block).__name__}), {block_reason}"
        else:
            reason = (
                "it has no tp_plan for its layers, and they match no known structure; "
                "set model.tp_plan, and call dg.parallelize"
            )
        raise ValueError(f"nothing in {type(model).__name__} would be sharded: {reason}")
