/* This file models MoE dispatch and combine: kernels/comm/moe_all_to_all.py and `MGroupedScheduler`.
   Each rank has one token, and a step's `buffer_index` is that token's slot. */

/* Step kinds. */
mtype = {
    SEND_ROUTING, SEND_ROUTING_AND_TOKEN, WAIT_ROUTING, READ_ROUTING,
    DISPATCH_TOKEN, RECEIVE_TOKEN, READ_TOKEN, SEND_SUM
};

#define get_routing_index(slot) (world_size + slot)
#define get_tile_index(slot) (FIRST_TILE_INDEX + slot)
#define get_source_rank(slot) ((this_rank + world_size - slot) % world_size)

inline send_routing() {
    if
    :: step.kind == SEND_ROUTING_AND_TOKEN ->
        store_data(step.peer, step.buffer_index, step.data_id);
        release_data(step.peer, step.buffer_index, SCOPE_SYSTEM)
    :: else
    fi;
    store_data(step.peer, get_routing_index(step.buffer_index), step.data_id);
    store_flag_release(step.peer, get_routing_index(step.buffer_index), get_peer_epoch(step.peer), SCOPE_SYSTEM)
}

/* This models the sort, and the backward pass of the gated activation. */
inline read_routing() {
    FOR(world_size) { read_data(this_rank, get_routing_index(loop_index), step.data_id, get_source_rank(loop_index)) }
}

inline dispatch_token() {
    store_data(step.peer, step.buffer_index, step.data_id);
    store_flag_release(step.peer, step.buffer_index, get_peer_epoch(step.peer), SCOPE_SYSTEM)
}

/* Set the token's tile flag. If the step has a `source_index`, it first copies the row. */
inline receive_token() {
    if
    :: step.source_index != NONE -> read_data(this_rank, step.buffer_index, step.data_id, step.peer)
    :: else
    fi;
    local_workspace.buffers[get_tile_index(step.buffer_index)].flag = local_epoch
}

/* This models the first GEMM, or the permutation of its rows. The second GEMM is a STORE_TILE or a STORE_LOCAL. */
inline read_token() { read_data(this_rank, step.buffer_index, step.data_id, get_source_rank(step.buffer_index)) }

/* A sum overwrites the row of the same slot on the token's source rank. If the step has a `source_index`, it reads
   the weights in the routing metadata. */
inline send_sum() {
    read_data(this_rank, get_tile_index(step.buffer_index), step.data_id, this_rank);
    if
    :: step.source_index != NONE -> read_data(this_rank, get_routing_index(step.buffer_index), step.data_id, step.peer)
    :: else
    fi;
    store_data(step.peer, step.buffer_index, RESULT_ID(step.data_id));
    store_flag_release(step.peer, step.buffer_index, get_peer_epoch(step.peer), SCOPE_SYSTEM)
}

#define IS_MOE_STEP_READY(step) (step.kind == SEND_ROUTING || step.kind == SEND_ROUTING_AND_TOKEN \
    || step.kind == READ_ROUTING || step.kind == DISPATCH_TOKEN \
    || step.kind == WAIT_ROUTING && is_chunk_ready(get_routing_index(step.buffer_index)) \
    || step.kind == RECEIVE_TOKEN && is_chunk_ready(step.buffer_index) \
    || (step.kind == READ_TOKEN || step.kind == SEND_SUM) && is_tile_ready(step, get_tile_index(step.buffer_index)))
