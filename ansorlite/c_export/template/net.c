/* Runs the plan in net_plan.h, as one CUDA graph for each set of launches that sizes select. */
#include "net.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "net_driver.h"
#include "net_plan.h"

/* C has no arrays of no elements, so each array here has one to spare. */
struct net_model {
    driver cuda;
    int device, multiprocessors, shared_bytes;
    handle context;
    device_address weights;
    atomic_int sessions;
    struct {
        handle module, function;
        int occupancy;
    } kernels[KERNEL_COUNT + 1];
};

typedef struct graph {
    struct graph *next;
    unsigned char buckets[BUCKET_COUNT + 1]; /* Whose launches it holds. */
    handle recorded, executable;
    handle nodes[LAUNCH_COUNT + 1];
    /* The launches that take a number of the frame by value, and the frame as they have it. */
    int varying[LAUNCH_COUNT + 1], varying_count;
    int64_t frame[FRAME_SIZE + 1];
} graph;

struct net_session {
    net_model *model;
    device_address memory;
    int32_t *flags;  /* In pinned memory. A kernel sets one for an index outside its table. */
    int64_t *answer; /* Beside them, for the number that the host waits for. */
    handle recording;
    graph *graphs;
    int64_t frame[FRAME_SIZE + 1], table[TABLE_END + 1];
    /* A caller's graph that writes the table does so at times that we cannot know. */
    int is_table_written, is_table_shared;
    int has_started, is_spoiled;
    int64_t seed;
    struct {
        int64_t shape[NET_MOST_DIMS];
        size_t turn;
    } states[STATE_COUNT + 1];
};

/* Errors. */

static _Thread_local char message[1024];

const char *net_error(void) { return message; }

#ifdef __GNUC__
__attribute__((format(printf, 2, 3)))
#endif
static net_status fail(net_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return status;
}

static net_status checked(const net_model *model, const char *function, int result) {
    const char *name = NULL;
    if (result == 0) return NET_OK;
    model->cuda.cuGetErrorName(result, &name);
    return fail(result == DRIVER_OUT_OF_MEMORY ? NET_NO_MEMORY : NET_DRIVER_ERROR,
                "%s failed with %s", function, name ? name : "an unknown error");
}

#define CUDA(function, ...) checked(model, #function, model->cuda.function(__VA_ARGS__))
#define TRY(call)                                                                                  \
    do {                                                                                           \
        net_status tried = (call);                                                                 \
        if (tried != NET_OK) return tried;                                                         \
    } while (0)

#define FOR_EACH(n, some) for (int n = (some).first; n < (some).first + (some).count; n++)

static net_status out_of_memory(void) { return fail(NET_NO_MEMORY, "the host is out of memory"); }

/* Undoes cuCtxPushCurrent, and passes the status on. */
static net_status leave(const net_model *model, net_status status) {
    handle popped;
    model->cuda.cuCtxPopCurrent(&popped);
    return status;
}

const net_info *net_input(int number) {
    return number >= 0 && number < NET_INPUTS ? &infos[number] : NULL;
}

const net_info *net_output(int number) {
    return number >= 0 && number < NET_OUTPUTS ? &infos[NET_INPUTS + number] : NULL;
}

#include "net_loading.inc"
#include "net_sessions.inc"
#include "net_sizes.inc"
#include "net_launching.inc"
#include "net_phases.inc"

/* Running. */

static int has_elements(const shape_record *shape, int rank, const int64_t *frame) {
    for (int dim = 0; dim < rank; dim++)
        if (frame[shape->extents[dim]] == 0) return 0;
    return 1;
}

/* Fills in the zeros that the first call reads. */
static net_status start_state(const net_session *session, handle stream) {
    const net_model *model = session->model;
    for (int n = 0; n < STATE_COUNT; n++) {
        size_t offset = states[n].offset + session->states[n].turn * states[n].bytes;
        if (has_elements(&states[n].before, states[n].rank, session->frame))
            TRY(CUDA(cuMemsetD8Async, session->memory + offset, 0, states[n].bytes, stream));
    }
    return NET_OK;
}

/* An output of no elements, which a branch gives for what it skips, changes nothing. */
static void advance_state(net_session *session) {
    for (int n = 0; n < STATE_COUNT; n++) {
        int is_new = has_elements(&states[n].after, states[n].rank, session->frame);
        const shape_record *shape = is_new ? &states[n].after : &states[n].before;
        for (int dim = 0; dim < states[n].rank; dim++)
            session->states[n].shape[dim] = session->frame[shape->extents[dim]];
        if (is_new && states[n].position != NONE) session->states[n].turn ^= 1;
    }
    session->has_started = 1;
}

static net_status report_bad_index(net_session *session, handle stream, const char *when) {
    const net_model *model = session->model;
    for (int n = 0; n < FLAG_COUNT; n++) {
        int is_capturing = 1;
        if (!((volatile int32_t *)session->flags)[n]) continue;
        model->cuda.cuStreamIsCapturing(stream, &is_capturing);
        if (!is_capturing) model->cuda.cuStreamSynchronize(stream); /* Or it would be set again. */
        for (int other = n; other < FLAG_COUNT; other++) session->flags[other] = 0;
        session->is_spoiled = STATE_COUNT > 0 && session->has_started;
        return fail(NET_BAD_INDEX, "%s%s was given an index outside its table", when,
                    flag_names[n]);
    }
    return NET_OK;
}

static net_status run_in_context(net_session *session, const net_tensor *inputs,
                                 net_tensor *outputs, handle stream) {
    const net_model *model = session->model;
    int64_t sizes[SYMBOL_COUNT + 1] = {0};
    int is_capturing;
    TRY(report_bad_index(session, stream, "in an earlier call, "));
    if (session->is_spoiled)
        return fail(NET_BAD_INDEX, "the state comes from a call with a bad index; reset it");
    TRY(CUDA(cuStreamIsCapturing, stream, &is_capturing));
    if (is_capturing && (STATE_COUNT > 0 || PHASE_COUNT > 0))
        return fail(NET_BAD_ARGUMENT, "a model with state, waits or noise cannot be captured");
    TRY(check_sizes(session, inputs, sizes, session->frame));
    TRY(check_buffers(session, inputs, PHASE_COUNT > 0 ? NULL : outputs));
    if (!session->has_started) TRY(start_state(session, stream));
    if (PHASE_COUNT > 0) {
        TRY(run_phases(session, sizes, stream));
        TRY(check_buffers(session, inputs, outputs));
        TRY(deliver(session, stream));
        session->seed = (session->seed + 1) % SEEDS;
    } else {
        TRY(launch_phase(session, 0, stream, is_capturing));
    }
    advance_state(session);
    for (int n = 0, end = NET_INPUTS; n < NET_OUTPUTS; n++, end++)
        measure(end, &tensors[end].shape, session->frame, outputs[n].shape);
    return NET_OK;
}

net_status net_run(net_session *session, const net_tensor *inputs, net_tensor *outputs,
                   void *stream) {
    if (!session || (NET_INPUTS > 0 && !inputs) || (NET_OUTPUTS > 0 && !outputs))
        return fail(NET_BAD_ARGUMENT, "net_run was given NULL");
    const net_model *model = session->model;
    TRY(CUDA(cuCtxPushCurrent, model->context));
    return leave(model, run_in_context(session, inputs, outputs, stream));
}

net_status net_wait(net_session *session, void *stream) {
    if (!session) return fail(NET_BAD_ARGUMENT, "net_wait was given NULL");
    const net_model *model = session->model;
    TRY(CUDA(cuCtxPushCurrent, model->context));
    net_status status = CUDA(cuStreamSynchronize, stream);
    return leave(model, status == NET_OK ? report_bad_index(session, stream, "") : status);
}
