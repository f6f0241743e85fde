"""This package shards, loads and saves Hugging Face models.

`sharding_plan` decides how each module is sharded, `verification` checks that decision, and `parallelization` applies
it by giving the modules the classes in `mixins`. `hf_compat` holds all that depends on the internals of transformers.
"""

from distgemm.models.checkpoint.load_pretrained import from_pretrained
from distgemm.models.checkpoint.save_pretrained import save_pretrained
from distgemm.models.checkpoint.training_state import load_checkpoint, save_checkpoint
from distgemm.models.experts import register_experts
from distgemm.models.parallelization import parallelize

__all__ = [
    "from_pretrained",
    "load_checkpoint",
    "parallelize",
    "register_experts",
    "save_checkpoint",
    "save_pretrained",
]
