"""This module defines the methods that a sharded model overrides or gains."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from distgemm.comm.group import Group
from distgemm.models.checkpoint.quantized import quantize_layers
from distgemm.models.checkpoint.save_pretrained import save_pretrained
from distgemm.models.hf_compat.generation_overrides import GenerationOverrides, create_batching_manager
from distgemm.models.initialization import initialize_model
from distgemm.models.randomness.scopes import register_random_sources
from distgemm.models.vocabulary_resizing import unshard_vocabulary
from distgemm.nn.generators import has_generator_per_rank, use_first_rank_generators


class ParallelModelMixin(GenerationOverrides):
    """A model from `dg.parallelize` or `dg.from_pretrained` is an instance of this class as well as of its own.

    Attributes:
        tp: the tensor-parallel group, or None.
        ep: the expert-parallel group, or None.
        replicated_blocks: the reason, by module path, for each block that could not be sharded.
    """

    tp: Any
    ep: Group | None
    replicated_blocks: dict[str, str]
    scanned_structure_hash: int | None = None  # set by `register_random_sources`, to skip an unchanged model

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate tokens, with the arguments and the result of transformers' `generate`. All ranks must call it.

        All ranks of `tp` return the tokens that the first rank samples, and stop when any of them stops. If the ranks
        of `ep` pass different prompts, `synced_gpus` defaults to True.

        Raises:
            ValueError: the ranks of `tp` passed different inputs. On a GPU, this is a device-side assertion instead.
            CommError: those inputs have different sizes, or a rank failed.
        """
        if self.ep and self.ep is not self.tp:  # A rank whose sequences have ended must still run its experts.
            kwargs.setdefault("synced_gpus", True)
        with use_first_rank_generators(self.tp):
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def generate_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Generate with continuous batching, as transformers' `generate_batch` does. All ranks must call it.

        Returns:
            On all ranks of `tp`, the results for the first rank's prompts.
        """
        with use_first_rank_generators(self.tp):
            return super().generate_batch(*args, **kwargs)  # type: ignore[misc]

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        """Return transformers' continuous batching manager, in which the first rank of `tp` schedules all ranks."""
        create_manager = partial(super().init_continuous_batching, *args, **kwargs)  # type: ignore[misc]
        if has_generator_per_rank(self.tp):
            return create_batching_manager(self, create_manager)
        return create_manager()

    def initialize_weights(self) -> None:
        """Initialize the weights as transformers does on one device. All ranks must call it, or `init_weights`.

        The values come from the first rank's generator. Modules that are initialized already keep their weights.
        """
        initialize_model(self)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, and register the random modules and hooks that were added after sharding.

        Args:
            mode: True for training mode, and False for evaluation mode.

        Returns:
            The model.
        """
        if mode:
            register_random_sources(self)
        return super().train(mode)

    def quantize(self, format: str, *, exclude: Sequence[str] = (), **options: Any) -> Self:
        """Quantize the local shards of the linear layers and the experts in place.

        The embedding, the LM head and routers keep their dtype. Quantized weights do not train, and a model that has
        any cannot be saved.

        Args:
            format: a format of `dg.quantize`, such as "fp8" or "int4".
            exclude: the modules to leave unquantized, with their descendants. Each entry is the end of a module's
                path, or a glob pattern for it, such as "down_proj" or "layers.0".
            **options: the other arguments of `dg.quantize`, such as `group_size`.

        Returns:
            The model.

        Raises:
            ValueError: a weight is quantized already, an entry of `exclude` matches no module, or `dg.quantize`
                rejects the format or the options.
        """
        quantize_layers(self, format, exclude, **options)
        return self

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *,
        state_dict: None = None,
        is_main_process: bool = True,
        **options: Any,
    ) -> None:
        """Write a plain Hugging Face checkpoint, as `dg.save_pretrained` does. Every launched rank must call it.

        Args:
            save_directory: the directory that rank 0 writes to.
            state_dict: it must be None, which transformers' `Trainer` passes.
            is_main_process: it is ignored, since all ranks take part. `Trainer` passes it.
            **options: `overwrite`, as for `dg.save_pretrained`.

        Raises:
            FileExistsError: the directory holds weights that distgemm did not write, and `overwrite` is False.
            OSError: a file could not be written, or another job held the directory's lock for too long.
            ValueError: the model is quantized, or has parameters without values.
        """
        if state_dict is not None:
            raise ValueError("save_pretrained: a sharded model saves its own weights, so state_dict must be None")
        save_pretrained(self, save_directory, **options)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Any:
        """Resize the vocabulary as transformers does, and shard it again. All ranks must call it.

        The embedding and the LM head get new parameters, so create the optimizer afterwards.

        Args:
            new_num_tokens: the new vocabulary size.
            pad_to_multiple_of: a number that the size is rounded up to a multiple of.
            mean_resizing: whether new rows are drawn around the mean of the old ones.

        Returns:
            The input embedding.

        Raises:
            ValueError: FSDP2 has sharded the embedding or the head, or the head is quantized.
        """
        with unshard_vocabulary(self):
            super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)  # type: ignore[misc]
        return self.get_input_embeddings()  # type: ignore[operator]
