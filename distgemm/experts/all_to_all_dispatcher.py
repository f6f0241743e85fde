"""Token counts that the host reads, and a dispatcher that uses all-to-alls where peer memory cannot be used.

With the counts, a rank allocates only for the rows that it receives. As over peer memory, a token is sent once to each
rank that has any of its experts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from distgemm.comm import collectives
from distgemm.comm.group import Group
from distgemm.comm.signature import encode_signature, make_mismatch_error
from distgemm.formats import TensorOrQuantized
from distgemm.gemm.permute import unpermute_tokens
from distgemm.gemm.quantize_activations import get_transfer_quantizer
from distgemm.int_math import cdiv
from distgemm.kernels.moe.sort import INVALID, SKIPPED
from distgemm.runtime.launch import run_builder
from distgemm.runtime.target import get_arch, supports_kernels


class DispatchCounts:
    """The counts that the ranks exchange for one batch. Constructing it is a collective that synchronizes the host.

    Attributes:
        is_entry_on_rank: bool [world_size, num_tokens, top_k].
        is_token_on_rank: bool [world_size, num_tokens]: whether the rank has any of the token's experts.
        send_counts: The number of tokens that this rank sends to each rank.
        recv_counts: The number of tokens that it receives from each rank.
        num_local_entries: An upper bound on the entries that it receives.
        max_tokens: The largest token count of any rank.
        any_rank_saves_x: Whether any rank needs the gradient of gate_up.
    """

    def __init__(
        self, x: Tensor, topk_ids: Tensor, gate_up: TensorOrQuantized, group: Group, num_experts: int, saves_x: bool
    ) -> None:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                f"moe: a CUDA graph cannot capture this call on world_size={group.size} with path={group.path!r}, "
                "because the host must read token counts; capture needs peer memory and no gradients"
            )
        self.group = group
        self.num_experts = num_experts
        self.experts_per_rank = cdiv(num_experts, group.size)
        self.quantizer = get_transfer_quantizer(x, gate_up, get_arch(x.device)) if supports_kernels(x.device) else None
        dst_ranks = torch.where(topk_ids < num_experts, topk_ids // self.experts_per_rank, -1)
        self.is_entry_on_rank = dst_ranks == torch.arange(group.size, device=x.device)[:, None, None]
        self.is_token_on_rank = self.is_entry_on_rank.any(2)

        # Send each rank one row: its token and entry counts, then three values that are the same in every row.
        signature = encode_signature("moe", x.dtype, 0, num_experts, topk_ids.shape[1], x.shape[1], self.quantizer)
        columns = [self.is_token_on_rank.sum(1), self.is_entry_on_rank.sum((1, 2))]
        for value in (signature, len(x), int(saves_x)):
            columns.append(self.is_token_on_rank.new_full([group.size], value, dtype=torch.int64))
        sent = torch.stack(columns, 1)
        received = collectives.all_to_all(sent, group)
        table = torch.cat([sent[:, :1], received], 1)  # so that one copy to the host reads everything
        group.synchronize()
        self.send_counts, self.recv_counts, entry_counts, signatures, token_counts, saves_x_flags = table.T.tolist()

        self.num_local_entries = _round_up_to_bucket(sum(entry_counts))
        self.max_tokens = max(token_counts)
        self.any_rank_saves_x = any(saves_x_flags)
        for peer, peer_signature in enumerate(signatures):
            if peer_signature != signature:
                raise make_mismatch_error(group.rank, signature, peer, peer_signature)


class AllToAllTokenDispatcher:
    """Dispatches and combines one batch with all-to-alls. Constructing it exchanges the routing metadata.

    Attributes:
        recv_ids: The local expert ids of the received tokens, int32 [num_received, top_k]; -1 for other ranks' experts.
        recv_weights: Their routing weights, [num_received, top_k].
    """

    def __init__(self, counts: DispatchCounts, topk_ids: Tensor, topk_weights: Tensor) -> None:
        self._group = counts.group
        self._quantizer = counts.quantizer
        self._send_counts = counts.send_counts
        self._recv_counts = counts.recv_counts
        is_sent = counts.is_token_on_rank
        dst_ranks, self._token_ids = torch.nonzero_static(is_sent, size=sum(self._send_counts)).T

        # For the combine: each token's row from each rank, and a last column that marks invalid expert ids.
        send_indices = is_sent.flatten().cumsum(0).view_as(is_sent) - 1
        rows_by_rank = torch.where(is_sent, send_indices, SKIPPED.value)
        has_invalid_expert = ((topk_ids >= counts.num_experts) & (topk_weights != 0)).any(1)
        markers = torch.where(has_invalid_expert, INVALID.value, SKIPPED.value)
        self._combine_row_map = torch.stack([*rows_by_rank, markers], 1).int()

        # The ids travel in the weights' dtype, so that one all-to-all moves both.
        shifted_ids = topk_ids[self._token_ids] - dst_ranks[:, None] * counts.experts_per_rank
        local_ids = torch.where(counts.is_entry_on_rank[dst_ranks, self._token_ids], shifted_ids, -1)
        metadata = torch.stack([local_ids.to(topk_weights.dtype), topk_weights[self._token_ids]], 1)
        recv_metadata = self._exchange(metadata, padding_value=-1)
        self.recv_ids = recv_metadata[:, 0].int().contiguous()
        self.recv_weights = recv_metadata[:, 1].contiguous()

    def _exchange(self, rows: Tensor, padding_value: int = 0) -> Tensor:
        """Run the dispatch's all-to-all, and pad the received rows to a bucket size."""
        received = collectives.all_to_all(rows, self._group, self._send_counts, self._recv_counts)
        num_padding_rows = _round_up_to_bucket(len(received)) - len(received)
        padding = (0, 0) * (received.dim() - 1) + (0, num_padding_rows)
        return F.pad(received, padding, value=padding_value)

    def dispatch(self, x: Tensor) -> Tensor:
        """Send each row of `x` to its token's ranks, and return the received rows."""
        return self._exchange(x[self._token_ids])

    def dispatch_quantized(self, x: Tensor) -> TensorOrQuantized:
        """Dispatch `x` in the format that fc1 takes, which is `x` itself for unquantized experts."""
        if self._quantizer is None:
            return self.dispatch(x)
        quantized_rows = run_builder(self._quantizer.build_quantize, x.device, x)[0]
        return self._quantizer.unpack(self.dispatch(quantized_rows))

    def combine(self, rows: Tensor) -> Tensor:
        """Return each of `rows` to its token's rank, and sum each local token's rows in rank order."""
        unpadded_rows = rows[: sum(self._recv_counts)]
        returned = collectives.all_to_all(unpadded_rows, self._group, self._recv_counts, self._send_counts)
        return unpermute_tokens(returned, self._combine_row_map)


def _round_up_to_bucket(count: int) -> int:
    """Round `count` up by at most a sixteenth, so that sizes recur and their launch plans are reused."""
    bucket_size = 1 << max(count.bit_length() - 5, 0)
    return cdiv(count, bucket_size) * bucket_size
