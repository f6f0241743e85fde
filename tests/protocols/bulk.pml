/* This file models the bulk and NVLS protocols: kernels/comm/bulk.py, `AllGatherScheduler` and `SignalingEpilogue`. */

/* Step kinds. */
mtype = { STORE_LOCAL, STORE_TILE, READ_LOCAL, PUSH_CHUNK, RECEIVE_CHUNK, NVLS_REDUCE, SET_CHUNK_FLAG };

/* Store this rank's own rows, or a tile that has no flag. The end of the kernel makes them visible to later kernels. */
inline store_local() {
    store_data(this_rank, step.buffer_index, step.data_id);
    local_workspace.buffers[step.buffer_index].visibility = SCOPE_GPU
}

inline store_tile() {
    store_data(this_rank, step.buffer_index, step.data_id);
    store_flag_release(this_rank, step.buffer_index, local_epoch, SCOPE_GPU)
}

/* Read data that this rank copied or computed, if the step has a `source_index`. */
inline read_local() {
    if
    :: step.source_index != NONE -> read_data(this_rank, step.source_index, step.data_id, this_rank)
    :: else
    fi
}

#define get_dst_index(peer) received_word(peer, DST_OFFSET_WORD).value
inline push_chunk() {
    check_handshake(step.peer);
    if
    :: has_trapped[this_rank]
    :: else ->
        read_local();
        store_data(step.peer, get_dst_index(step.peer), step.data_id);
        store_flag_release(step.peer, get_dst_index(step.peer), get_peer_epoch(step.peer), SCOPE_SYSTEM)
    fi
}

/* This models `CopyReceiver`, `ReduceReceiver`, `AllGatherScheduler` and `CombineReceiver`. */
inline receive_chunk() { read_data(this_rank, step.buffer_index, step.data_id, step.peer) }

/* This step follows a WAIT_HANDSHAKE for each peer, and precedes a SET_CHUNK_FLAG for each rank. */
inline reduce_with_nvls() {
    FOR(world_size) {
        read_data(loop_index, step.buffer_index, step.data_id, loop_index);
        store_data(loop_index, step.buffer_index, RESULT_ID(step.data_id))
    }
}

#define get_rank_epoch(rank) (rank == this_rank -> local_epoch : get_peer_epoch(rank))
inline set_chunk_flag() { store_flag_release(step.peer, step.buffer_index, get_rank_epoch(step.peer), SCOPE_SYSTEM) }

#define IS_BULK_STEP_READY(step) (step.kind == STORE_LOCAL || step.kind == STORE_TILE || step.kind == READ_LOCAL \
    || step.kind == NVLS_REDUCE || step.kind == SET_CHUNK_FLAG \
    || step.kind == PUSH_CHUNK && has_handshake(step.peer) && is_tile_ready(step, step.source_index) \
    || step.kind == RECEIVE_CHUNK && is_chunk_ready(step.buffer_index))
