/* This file models the LL protocol: kernels/comm/low_latency.py and `LLSendEpilogue`. */

/* Step kinds. SEND_SIGNATURE is `send_handshake` with no epoch and no release. */
mtype = { SEND_SIGNATURE, POLL_SIGNATURE, SEND_LL_LINE, RECEIVE_LL_LINE };
/* Mechanisms. */
mtype = { LL_FLAG_WAIT, LL_DOUBLE_BUFFER };

/* The fast path polls only the peer's signature word. The CTA may fall back to the full handshake at any time. */
#define has_matching_signature(step) (has_word(step.peer, SIGNATURE_WORD) \
    && received_word(step.peer, SIGNATURE_WORD).value == step.signature)
inline poll_signature() {
    if
    :: has_matching_signature(step)
    :: has_handshake(step.peer) -> d_step { check_handshake(step.peer) }
    fi
}

#define get_ll_flag(line) ((local_workspace.ll_flags[line] + 1) % TAG_MODULUS)
#define get_ll_slot(line) (IS_ENABLED(LL_DOUBLE_BUFFER) -> get_ll_flag(line) % 2 : 0)
#define ll_line(owner, sender, line) workspaces[owner].ll_lines[(2 * sender + get_ll_slot(line)) * LL_LINE_COUNT + line]

/* Send one line to the ranks in the step's `write_mask`. */
inline send_ll_line() {
    FOR(world_size) {
        if
        :: step.write_mask >> loop_index & 1 ->
            ll_line(loop_index, this_rank, step.buffer_index).tag = get_ll_flag(step.buffer_index);
            ll_line(loop_index, this_rank, step.buffer_index).value = step.data_id
        :: else
        fi
    }
}

/* Read one line from every rank, and record this use of the line. */
inline receive_ll_line() {
    FOR(world_size) { assert_valid(ll_line(this_rank, loop_index, step.buffer_index).value == step.data_id) }
    local_workspace.ll_flags[step.buffer_index] = get_ll_flag(step.buffer_index)
}

#define has_ll_line(sender, line) \
    (sender >= world_size || !IS_ENABLED(LL_FLAG_WAIT) || ll_line(this_rank, sender, line).tag == get_ll_flag(line))
#define IS_LL_STEP_READY(step) (step.kind == SEND_SIGNATURE || step.kind == SEND_LL_LINE \
    || step.kind == POLL_SIGNATURE && (has_matching_signature(step) || has_handshake(step.peer)) \
    || step.kind == RECEIVE_LL_LINE && has_ll_line(0, step.buffer_index) && has_ll_line(1, step.buffer_index) \
        && has_ll_line(2, step.buffer_index))
