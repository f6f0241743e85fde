/* This is the top-level model. Each rank executes its steps in any order that their dependencies and waits allow.
   spin.py writes the steps to the verifier's standard input. */

#define step programs[this_rank].steps[window_start + step_offset]

#include "workspace.pml"
#include "handshake.pml"
#include "low_latency.pml"
#include "bulk.pml"
#include "moe_all_to_all.pml"

inline execute_step() {
    if
    :: step.kind == START_EPOCH -> start_epoch()
    :: step.kind == WRITE_HANDSHAKE -> write_handshake()
    :: step.kind == WAIT_HANDSHAKE -> check_handshake(step.peer)
    :: step.kind == SEND_SIGNATURE -> send_handshake()
    :: step.kind == SEND_LL_LINE -> send_ll_line()
    :: step.kind == RECEIVE_LL_LINE -> receive_ll_line()
    :: step.kind == STORE_LOCAL -> store_local()
    :: step.kind == STORE_TILE -> store_tile()
    :: step.kind == READ_LOCAL -> read_local()
    :: step.kind == PUSH_CHUNK -> push_chunk()
    :: step.kind == RECEIVE_CHUNK -> receive_chunk()
    :: step.kind == NVLS_REDUCE -> reduce_with_nvls()
    :: step.kind == SET_CHUNK_FLAG -> set_chunk_flag()
    :: step.kind == SEND_ROUTING || step.kind == SEND_ROUTING_AND_TOKEN -> send_routing()
    :: step.kind == READ_ROUTING -> read_routing()
    :: step.kind == DISPATCH_TOKEN -> dispatch_token()
    :: step.kind == RECEIVE_TOKEN -> receive_token()
    :: step.kind == READ_TOKEN -> read_token()
    :: step.kind == SEND_SUM -> send_sum()
    :: step.kind == WAIT_ROUTING || step.kind == POLL_SIGNATURE
    fi
}

/* All steps before `window_start` have completed. Bit n of `completed_mask` is set if step `window_start + n` has.
   Bit `WINDOW_SIZE - d` of a step's `dependency_mask` refers to the step that precedes it by d. */
#define WINDOW_SIZE 16
#define IS_READY(candidate, offset) (!(completed_mask >> offset & 1) \
    && (candidate.dependency_mask >> WINDOW_SIZE - offset & ~completed_mask) == 0 \
    && (IS_HANDSHAKE_STEP_READY(candidate) || IS_LL_STEP_READY(candidate) \
        || IS_BULK_STEP_READY(candidate) || IS_MOE_STEP_READY(candidate)))
#define TRY_STEP(offset) :: window_start + offset < programs[this_rank].step_count \
    && IS_READY(programs[this_rank].steps[window_start + offset], offset) -> step_offset = offset

proctype Rank() {
    byte window_start, step_offset;
    int completed_mask;
    do
    :: window_start == programs[this_rank].step_count -> break
    :: atomic {
        /* Choose any step that is ready. */
        if
        TRY_STEP(0) TRY_STEP(1) TRY_STEP(2) TRY_STEP(3) TRY_STEP(4) TRY_STEP(5) TRY_STEP(6) TRY_STEP(7)
        TRY_STEP(8) TRY_STEP(9) TRY_STEP(10) TRY_STEP(11) TRY_STEP(12) TRY_STEP(13) TRY_STEP(14) TRY_STEP(15)
        fi;
        /* This kind is nondeterministic, so it cannot run inside the d_step. */
        if
        :: step.kind == POLL_SIGNATURE -> poll_signature()
        :: else
        fi;
        /* Execute the step, and advance the window. */
        d_step {
            execute_step();
            completed_mask = completed_mask | 1 << step_offset;
            step_offset = 0;
            do
            :: completed_mask & 1 -> completed_mask = completed_mask >> 1; window_start++
            :: else -> break
            od;
            skip
        }
        /* A rank that has trapped blocks here forever. */
        !has_trapped[this_rank]
    }
    od;
    assert(!programs[this_rank].has_mismatch)
}

init {
    atomic {
        c_code {
            if (!fread(&world_size, sizeof world_size, 1, stdin)) exit(1);
            if (!fread(&disabled_mechanism, sizeof disabled_mechanism, 1, stdin)) exit(1);
            if (!fread(programs, sizeof programs, 1, stdin)) exit(1);
        };
        run Rank(); run Rank(); run Rank()
    }
}
