"""The layers that compute with torch's operations also reject DTensor inputs."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Replicate

import distgemm as dg


@pytest.mark.ranks(2, modes=("gpus", "shared", "cpu"))
def test_norms_embeddings_and_the_loss_reject_a_dtensor(group):
    x = torch.ones(4, 8, device=group.device)
    ids = torch.arange(4, device=group.device)
    for function, argument in (
        (dg.nn.RMSNorm(8, group=group), x),
        (dg.nn.LayerNorm(8, group=group), x),
        (dg.nn.VocabParallelEmbedding(4, 8, group=group), ids),
        (lambda logits: dg.nn.vocab_parallel_cross_entropy(logits, ids, group), x),
    ):
        with pytest.raises(ValueError, match="is a DTensor"):
            function(DTensor.from_local(argument, group.mesh, [Replicate()]))
        assert function(argument).isfinite().all()
