/* This file defines what all protocols share: a rank's steps, and the workspace on which they act. */

#define MAX_RANKS 3
#define MAX_STEPS 128
#define NONE (-1)

/* A step is one wait of a CTA, together with what the CTA does until its next wait. The two can be atomic: whatever
   another CTA could overwrite between them, it also overwrites in the interleavings that delay the whole step.
   `Step` in spin.py has the same fields in the same order. */
typedef Step {
    int kind;
    int peer;
    int buffer_index;     /* the buffer or LL line that it writes or waits for */
    int source_index;     /* a local buffer that it copies, or NONE */
    int overlaps_gemm;    /* whether a GEMM runs concurrently, so that the step must wait for a tile flag */
    int data_id;          /* identifies the operation and round to which its data belongs */
    int signature;
    int size_check;
    int write_mask;       /* the words of a handshake message that it writes, or the ranks that get an LL line */
    int dependency_mask   /* the earlier steps that must have completed */
}
#define RESULT_ID(input_id) (input_id + 1)

/* The verifier's input is hidden, so that it is not part of the state vector. */
typedef Program { int step_count; int has_mismatch; Step steps[MAX_STEPS] }
hidden Program programs[MAX_RANKS];
hidden int world_size;
hidden int disabled_mechanism;  /* a mutant disables one mechanism of the kernels */
#define IS_ENABLED(mechanism) (disabled_mechanism != mechanism)

/* A buffer is a chunk of the receive buffer or a GEMM's tile, with its flag. */
#define BUFFER_COUNT 9
#define FIRST_TILE_INDEX 6
typedef Buffer { byte data_id; byte writer; byte visibility; byte flag }

/* A word is stored atomically, tagged with a sequence number or an LL flag. Those wrap early in this model, so that
   short programs cover the wraparound. */
#define TAG_MODULUS 4
typedef Word { byte tag; byte value }

#define HANDSHAKE_WORD_COUNT 4
#define LL_LINE_COUNT 2
typedef Workspace {
    Buffer buffers[BUFFER_COUNT];
    Word handshake_words[MAX_RANKS * 2 * HANDSHAKE_WORD_COUNT];
    Word ll_lines[MAX_RANKS * 2 * LL_LINE_COUNT];
    byte epochs[MAX_RANKS];
    byte sequence_numbers[MAX_RANKS];
    byte ll_flags[LL_LINE_COUNT]
}
Workspace workspaces[MAX_RANKS];

#define this_rank (_pid - 1)
#define local_workspace workspaces[this_rank]
#define local_epoch local_workspace.epochs[0]

hidden byte loop_index;
#define FOR(count) for (loop_index : 0 .. count - 1)

/* A store destroys a buffer's old data immediately, but other CTAs may rely on the new data only after a release has
   widened its visibility. No arrival time of the store is worse than both, so the search need not enumerate them. */
#define SCOPE_CTA 0
#define SCOPE_GPU 1
#define SCOPE_SYSTEM 2
mtype = { RELEASE, RELEASE_AT_SYSTEM_SCOPE, CHUNK_FLAG_WAIT, TILE_FLAG_WAIT };  /* mechanisms */

#define store_data(owner, index, new_id) \
    workspaces[owner].buffers[index].data_id = new_id; \
    workspaces[owner].buffers[index].writer = this_rank; \
    workspaces[owner].buffers[index].visibility = SCOPE_CTA
#define release_data(owner, index, scope) \
    workspaces[owner].buffers[index].visibility = \
        (IS_ENABLED(RELEASE) -> (IS_ENABLED(RELEASE_AT_SYSTEM_SCOPE) -> scope : SCOPE_GPU) : SCOPE_CTA)
#define store_flag_release(owner, index, epoch, scope) \
    release_data(owner, index, scope); \
    workspaces[owner].buffers[index].flag = epoch

/* A read must find the data of this operation and round, from the expected rank, released at a sufficient scope. */
#define assert_valid(is_valid) assert(is_valid || programs[this_rank].has_mismatch)
#define holds_data(buffer, expected_id, expected_writer) (buffer.data_id == expected_id \
    && buffer.writer == expected_writer \
    && buffer.visibility >= (expected_writer == this_rank -> SCOPE_GPU : SCOPE_SYSTEM))
#define read_data(owner, index, expected_id, expected_writer) \
    assert_valid(holds_data(workspaces[owner].buffers[index], expected_id, expected_writer))

#define is_flag_set(index) (local_workspace.buffers[index].flag == local_epoch)
#define is_chunk_ready(index) (!IS_ENABLED(CHUNK_FLAG_WAIT) || is_flag_set(index))
#define is_tile_ready(step, index) (!step.overlaps_gemm || !IS_ENABLED(TILE_FLAG_WAIT) || is_flag_set(index))
