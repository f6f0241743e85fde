/* This file models the handshake of kernels/comm/signal_pad.py. */

/* Step kinds. */
mtype = { START_EPOCH, WRITE_HANDSHAKE, WAIT_HANDSHAKE };
/* Mechanisms. */
mtype = {
    HANDSHAKE_WAIT, HANDSHAKE_WAIT_ALL_WORDS, HANDSHAKE_DOUBLE_BUFFER, HANDSHAKE_RELEASE,
    MISMATCH_CHECK, PEER_EPOCH, WIDE_EPOCHS
};

#define SIGNATURE_WORD 0
#define EPOCH_WORD 1
#define DST_OFFSET_WORD 2
#define SIZE_CHECK_WORD 3
#define get_message_slot(peer) (IS_ENABLED(HANDSHAKE_DOUBLE_BUFFER) -> local_workspace.sequence_numbers[peer] % 2 : 0)
#define get_word_index(sender, peer, word) ((2 * sender + get_message_slot(peer)) * HANDSHAKE_WORD_COUNT + word)
#define sent_word(peer, word) workspaces[peer].handshake_words[get_word_index(this_rank, peer, word)]
#define received_word(peer, word) local_workspace.handshake_words[get_word_index(peer, peer, word)]

inline write_word(word, payload) {
    if
    :: step.write_mask >> word & 1 ->
        sent_word(step.peer, word).tag = local_workspace.sequence_numbers[step.peer];
        sent_word(step.peer, word).value = payload
    :: else
    fi
}

/* Write the words in the step's `write_mask`. A message's words may arrive in any order. */
inline write_handshake() {
    write_word(SIGNATURE_WORD, step.signature);
    write_word(EPOCH_WORD, (step.buffer_index == NONE -> 0 : local_workspace.epochs[step.peer]));
    write_word(DST_OFFSET_WORD, (step.buffer_index == NONE -> 0 : step.buffer_index));
    write_word(SIZE_CHECK_WORD, step.size_check)
}

inline send_handshake() {
    local_workspace.sequence_numbers[step.peer] = (local_workspace.sequence_numbers[step.peer] + 1) % TAG_MODULUS;
    write_handshake()
}

/* This is one CTA of `handshake_kernel` or `barrier_kernel`. Its release also covers the data that an earlier kernel
   copied into the local receive buffer for the peer. */
inline start_epoch() {
    local_workspace.epochs[step.peer] = (local_workspace.epochs[step.peer] + 1) % (IS_ENABLED(WIDE_EPOCHS) -> 256 : 2);
    if
    :: step.buffer_index == NONE  /* the peer does not participate */
    :: else ->
        send_handshake();
        if
        :: IS_ENABLED(HANDSHAKE_RELEASE) && local_workspace.buffers[step.buffer_index].visibility == SCOPE_GPU ->
            local_workspace.buffers[step.buffer_index].visibility = SCOPE_SYSTEM
        :: else
        fi
    fi
}

#define has_word(peer, word) (received_word(peer, word).tag == local_workspace.sequence_numbers[peer])
#define has_handshake(peer) (!IS_ENABLED(HANDSHAKE_WAIT) || has_word(peer, SIGNATURE_WORD) \
    && (!IS_ENABLED(HANDSHAKE_WAIT_ALL_WORDS) \
        || has_word(peer, EPOCH_WORD) && has_word(peer, DST_OFFSET_WORD) && has_word(peer, SIZE_CHECK_WORD)))
#define get_peer_epoch(peer) (IS_ENABLED(PEER_EPOCH) -> received_word(peer, EPOCH_WORD).value : local_epoch)

/* Trap if the signature or the size check of `sender` differs from this rank's. `has_handshake` must hold. */
bool has_trapped[MAX_RANKS];
inline check_handshake(sender) {
    if
    :: IS_ENABLED(HANDSHAKE_WAIT) && IS_ENABLED(MISMATCH_CHECK) &&
       (received_word(sender, SIGNATURE_WORD).value != step.signature ||
        received_word(sender, SIZE_CHECK_WORD).value != step.size_check) ->
        has_trapped[this_rank] = true;
        assert(programs[this_rank].has_mismatch)
    :: else
    fi
}

#define IS_HANDSHAKE_STEP_READY(step) (step.kind == START_EPOCH || step.kind == WRITE_HANDSHAKE \
    || step.kind == WAIT_HANDSHAKE && has_handshake(step.peer))
