/* Runs the plan in net_plan.h, as one CUDA graph for each set of launches that sizes select. */
#include "net.h"

#include <inttypes.h>
#include <stdarg.h>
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
    int32_t *flags; /* In pinned memory. A kernel sets one for an index outside its table. */
    handle recording;
    graph *graphs;
    int64_t frame[FRAME_SIZE + 1], table[TABLE_END + 1];
    /* A caller's graph that writes the table does so at times that we cannot know. */
    int is_table_written, is_table_shared;
    int has_started, is_spoiled;
    struct {
        int64_t shape[NET_MOST_DIMS];
        size_t turn;
    } states[STATE_COUNT + 1];
};

/* Errors. */

static _Thread_local char message[1024];

const char *net_error(void) { return message; }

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

/* Loading. */

enum { CHUNK_BYTES = 8 << 20, CRC_SLICES = 16 };

typedef struct {
    uint32_t table[CRC_SLICES][256], crc;
} checksum;

static void start_checksum(checksum *sum) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int slice = 0; slice < CRC_SLICES; slice++) {
            for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? 0xEDB88320u : 0);
            sum->table[slice][byte] = crc;
        }
    }
    sum->crc = 0xFFFFFFFFu;
}

/* CRC-32, sixteen bytes at a step. */
static void add_to_checksum(checksum *sum, const unsigned char *data, size_t size) {
    uint32_t crc = sum->crc;
    for (; size >= CRC_SLICES; data += CRC_SLICES, size -= CRC_SLICES) {
        uint32_t next = 0;
        for (int n = 4; n < CRC_SLICES; n++) next ^= sum->table[CRC_SLICES - 1 - n][data[n]];
        for (int n = 0; n < 4; n++)
            next ^= sum->table[CRC_SLICES - 1 - n][(data[n] ^ (crc >> 8 * n)) & 255];
        crc = next;
    }
    for (; size; data++, size--) crc = (crc >> 8) ^ sum->table[0][(crc ^ *data) & 255];
    sum->crc = crc;
}

/* Reads a file through `buffer`, and on to the GPU unless `target` is 0. */
static net_status read_file(const net_model *model, const char *folder, const file_record *wanted,
                            unsigned char *buffer, size_t room, device_address target) {
    char path[4096];
    checksum sum;
    size_t done = 0;
    net_status status = NET_OK;
    int length = snprintf(path, sizeof path, "%s/%s", folder, wanted->name);
    FILE *file = length > 0 && (size_t)length < sizeof path ? fopen(path, "rb") : NULL;
    if (!file) return fail(NET_BAD_FILE, "cannot open %s/%s", folder, wanted->name);
    start_checksum(&sum);
    while (done < wanted->bytes && status == NET_OK) {
        size_t size = wanted->bytes - done < room ? wanted->bytes - done : room;
        if (fread(buffer, 1, size, file) != size) break;
        add_to_checksum(&sum, buffer, size);
        if (target) status = CUDA(cuMemcpyHtoD, target + done, buffer, size);
        done += size;
    }
    if (status == NET_OK &&
        (done != wanted->bytes || fgetc(file) != EOF || ~sum.crc != wanted->crc32))
        status = fail(NET_BAD_FILE, "%s is damaged, or belongs to another export", path);
    fclose(file);
    return status;
}

/* The least shared memory with which no more than `share` programs fit on a multiprocessor. */
static unsigned crowding_out(const net_model *model, int64_t share, unsigned at_least) {
    int64_t each = (model->shared_bytes + 1024) / (share + 1) - 1024;
    int64_t bytes = (quotient(each, 128) + 1) * 128;
    return bytes > at_least ? (unsigned)bytes : at_least;
}

static net_status load_kernels(net_model *model, const unsigned char *code) {
    for (int n = 0; n < KERNEL_COUNT; n++) {
        const kernel_record *kernel = &kernels[n];
        handle module, function;
        if (!kernel->is_shipped) continue;
        TRY(CUDA(cuModuleLoadData, &module, code + kernel->offset));
        model->kernels[n].module = module;
        TRY(CUDA(cuModuleGetFunction, &function, module, "kernel"));
        model->kernels[n].function = function;
        TRY(CUDA(cuFuncSetAttribute, function, FUNCTION_SHARED_BYTES,
                 (int)crowding_out(model, 1, kernel->shared_bytes)));
        TRY(CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &model->kernels[n].occupancy,
                 function, (int)kernel->threads, kernel->shared_bytes));
    }
    return NET_OK;
}

static net_status load_files(net_model *model, const char *folder, unsigned char *buffer) {
    device_address weights;
    TRY(read_file(model, folder, &kernels_file, buffer, kernels_file.bytes, 0));
    TRY(load_kernels(model, buffer));
    TRY(CUDA(cuMemAlloc, &weights, weights_file.bytes + 1));
    model->weights = weights;
    TRY(read_file(model, folder, &weights_file, buffer, CHUNK_BYTES, weights));
    return CUDA(cuStreamSynchronize, NULL);
}

static net_status open_gpu(net_model *model, int number) {
    char name[256];
    int major, minor;
    handle context;
    const char *missing = open_driver(&model->cuda);
    if (missing)
        return fail(NET_DRIVER_ERROR, "the NVIDIA driver is absent or too old: no %s", missing);
    TRY(CUDA(cuInit, 0));
    if (model->cuda.cuDeviceGet(&model->device, number))
        return fail(NET_WRONG_GPU, "there is no GPU %d", number);
    TRY(CUDA(cuDeviceGetName, name, (int)sizeof name, model->device));
    TRY(CUDA(cuDeviceGetAttribute, &major, DEVICE_MAJOR, model->device));
    TRY(CUDA(cuDeviceGetAttribute, &minor, DEVICE_MINOR, model->device));
    TRY(CUDA(cuDeviceGetAttribute, &model->multiprocessors, DEVICE_MULTIPROCESSORS, model->device));
    TRY(CUDA(cuDeviceGetAttribute, &model->shared_bytes, DEVICE_SHARED_BYTES, model->device));
    if (major * 10 + minor != ARCHITECTURE)
        return fail(NET_WRONG_GPU, "the kernels are for sm_%d (%s), but GPU %d is sm_%d (%s)",
                    ARCHITECTURE, target_name, number, major * 10 + minor, name);
    TRY(CUDA(cuDevicePrimaryCtxRetain, &context, model->device));
    model->context = context;
    return NET_OK;
}

net_status net_load(const char *folder, int device, net_model **result) {
    if (result) *result = NULL;
    if (!folder || !result) return fail(NET_BAD_ARGUMENT, "net_load was given NULL");
    net_model *model = calloc(1, sizeof *model);
    unsigned char *buffer = malloc(kernels_file.bytes + CHUNK_BYTES);
    net_status status = model && buffer ? open_gpu(model, device) : out_of_memory();
    if (status == NET_OK && (status = CUDA(cuCtxPushCurrent, model->context)) == NET_OK)
        status = leave(model, load_files(model, folder, buffer));
    free(buffer);
    if (status == NET_OK) *result = model;
    else net_free(model);
    return status;
}

void net_free(net_model *model) {
    if (model && model->context) {
        int is_current = model->cuda.cuCtxPushCurrent(model->context) == 0;
        if (model->weights) model->cuda.cuMemFree(model->weights);
        for (int n = 0; n < KERNEL_COUNT; n++)
            if (model->kernels[n].module) model->cuda.cuModuleUnload(model->kernels[n].module);
        if (is_current) leave(model, NET_OK);
        model->cuda.cuDevicePrimaryCtxRelease(model->device);
    }
    free(model);
}

/* Sessions. */

static net_status allocate_session(net_session *session) {
    const net_model *model = session->model;
    const size_t flag_bytes = (FLAG_COUNT + 1) * sizeof(int32_t);
    device_address memory;
    void *flags;
    handle stream;
    TRY(CUDA(cuStreamCreate, &stream, STREAM_NON_BLOCKING));
    session->recording = stream;
    TRY(CUDA(cuMemHostAlloc, &flags, flag_bytes, HOST_PORTABLE_AND_MAPPED));
    session->flags = memset(flags, 0, flag_bytes);
    TRY(CUDA(cuMemAlloc, &memory, session_bytes));
    session->memory = memory;
    TRY(CUDA(cuMemsetD8Async, memory, 0, session_bytes, stream));
    return CUDA(cuStreamSynchronize, stream);
}

net_status net_create_session(net_model *model, net_session **result) {
    if (result) *result = NULL;
    if (!model || !result) return fail(NET_BAD_ARGUMENT, "net_create_session was given NULL");
    net_session *session = calloc(1, sizeof *session);
    if (!session) return out_of_memory();
    session->model = model;
    net_status status = CUDA(cuCtxPushCurrent, model->context);
    if (status == NET_OK) status = leave(model, allocate_session(session));
    if (status == NET_OK) *result = session;
    else net_free_session(session);
    return status;
}

static void free_graph(const net_model *model, graph *old) {
    if (old->executable) model->cuda.cuGraphExecDestroy(old->executable);
    if (old->recorded) model->cuda.cuGraphDestroy(old->recorded);
    free(old);
}

void net_free_session(net_session *session) {
    if (!session) return;
    const net_model *model = session->model;
    int is_current = model->cuda.cuCtxPushCurrent(model->context) == 0;
    /* This waits for the GPU. cuCtxSynchronize would too, but spoil another thread's capture. */
    if (session->memory) model->cuda.cuMemFree(session->memory);
    for (graph *each = session->graphs, *next; each; each = next) {
        next = each->next;
        free_graph(model, each);
    }
    if (session->flags) model->cuda.cuMemFreeHost(session->flags);
    if (session->recording) model->cuda.cuStreamDestroy(session->recording);
    if (is_current) leave(model, NET_OK);
    free(session);
}

void net_reset(net_session *session) {
    if (session) session->has_started = session->is_spoiled = 0;
}

/* Sizes. */

static int64_t state_extent(const net_session *session, const net_tensor *inputs, int n, int dim) {
    if (session->has_started) return session->states[n].shape[dim];
    int input = states[n].start[dim].input;
    return input == NONE ? states[n].start[dim].size
                         : inputs[input].shape[states[n].start[dim].axis];
}

static int is_in_range(int symbol, int64_t size) {
    return symbols[symbol].low <= size && size <= symbols[symbol].high;
}

static net_status find_sizes(const net_session *session, const net_tensor *inputs, int64_t *sizes) {
    for (int n = 0; n < SYMBOL_COUNT; n++) sizes[n] = NONE;
    for (int n = 0; n < NET_INPUTS; n++) {
        for (int dim = 0; dim <= infos[n].rank; dim++) {
            int is_value = dim == infos[n].rank;
            int symbol = is_value ? tensors[n].reading : tensors[n].shape.symbols[dim];
            int64_t size = is_value ? inputs[n].value : inputs[n].shape[dim];
            if (symbol == NONE || sizes[symbol] != NONE) continue;
            if (!is_in_range(symbol, size))
                return fail(NET_BAD_SIZE,
                            "%s of '%s' is %" PRId64 ", outside its range of %" PRId64
                            " to %" PRId64,
                            is_value ? "the value" : symbols[symbol].name, infos[n].name, size,
                            symbols[symbol].low, symbols[symbol].high);
            sizes[symbol] = size;
        }
    }
    for (int n = 0; n < STATE_COUNT; n++) {
        for (int dim = 0; dim < states[n].rank; dim++) {
            int symbol = states[n].before.symbols[dim];
            if (symbol == NONE || sizes[symbol] != NONE) continue;
            if (!is_in_range(symbol, sizes[symbol] = state_extent(session, inputs, n, dim)))
                return fail(NET_BAD_SIZE,
                            "the state '%s' is full: %s is %" PRId64
                            ", outside its range of %" PRId64 " to %" PRId64 "; reset the session",
                            states[n].name, symbols[symbol].name, sizes[symbol],
                            symbols[symbol].low, symbols[symbol].high);
        }
    }
    return NET_OK;
}

/* Fills in the frame's formulas, if the network takes these inputs. */
static net_status check_sizes(const net_session *session, const net_tensor *inputs,
                              int64_t *frame) {
    int64_t sizes[SYMBOL_COUNT + 1] = {0};
    TRY(find_sizes(session, inputs, sizes));
    work_out(sizes, frame);
    for (int n = 0; n < STATE_COUNT; n++) {
        for (int dim = 0; dim < states[n].rank; dim++) {
            int64_t held = state_extent(session, inputs, n, dim);
            if (held != frame[states[n].before.extents[dim]])
                return fail(NET_BAD_SIZE,
                            "dimension %d of the state '%s' is %" PRId64
                            ", but the inputs need %" PRId64 "; reset the session to change it",
                            dim, states[n].name, held, frame[states[n].before.extents[dim]]);
        }
    }
    for (int n = 0; n < NET_INPUTS; n++) {
        for (int dim = 0; dim < infos[n].rank; dim++) {
            int64_t wanted = frame[tensors[n].shape.extents[dim]];
            if (inputs[n].shape[dim] != wanted)
                return fail(NET_BAD_SIZE, "dimension %d of '%s' must be %" PRId64 ", not %" PRId64,
                            dim, infos[n].name, wanted, inputs[n].shape[dim]);
        }
    }
    for (int n = 0; n < GUARD_COUNT; n++)
        if (frame[guards[n].position] < 0) return fail(NET_BAD_SIZE, "%s", guards[n].complaint);
    return NET_OK;
}

/* Of an input, or from NET_INPUTS on of an output. */
static size_t bytes_of(int n, const int64_t *frame) {
    size_t bytes = infos[n].element_bytes;
    for (int dim = 0; dim < infos[n].rank; dim++)
        bytes *= (size_t)frame[tensors[n].shape.extents[dim]];
    return bytes;
}

static void set_shapes(net_tensor *outputs, const int64_t *frame) {
    for (int n = 0; n < NET_OUTPUTS; n++)
        for (int dim = 0; dim < infos[NET_INPUTS + n].rank; dim++)
            outputs[n].shape[dim] = frame[tensors[NET_INPUTS + n].shape.extents[dim]];
}

net_status net_output_shapes(const net_session *session, const net_tensor *inputs,
                             net_tensor *outputs) {
    int64_t frame[FRAME_SIZE + 1];
    if (!session || (NET_INPUTS > 0 && !inputs) || (NET_OUTPUTS > 0 && !outputs))
        return fail(NET_BAD_ARGUMENT, "net_output_shapes was given NULL");
    TRY(check_sizes(session, inputs, frame));
    set_shapes(outputs, frame);
    for (int n = 0; n < NET_OUTPUTS; n++) outputs[n].bytes = bytes_of(NET_INPUTS + n, frame);
    return NET_OK;
}

/* Fills in the frame's addresses, if kernels can use them. */
static net_status check_buffers(net_session *session, const net_tensor *inputs,
                                const net_tensor *outputs) {
    int64_t *frame = session->frame, ends[NET_INPUTS + NET_OUTPUTS + 1];
    for (int n = 0; n < NET_INPUTS + NET_OUTPUTS; n++) {
        const net_tensor *given = n < NET_INPUTS ? &inputs[n] : &outputs[n - NET_INPUTS];
        size_t bytes = tensors[n].is_used ? bytes_of(n, frame) : 0;
        frame[n] = ends[n] = 0;
        if (!bytes) continue;
        if (!given->data || (uintptr_t)given->data % 16)
            return fail(NET_BAD_ARGUMENT, "'%s' must lie at a multiple of 16 bytes, not at %p",
                        infos[n].name, given->data);
        if (given->bytes < bytes)
            return fail(NET_BAD_ARGUMENT, "'%s' needs %zu bytes, but has %zu", infos[n].name, bytes,
                        given->bytes);
        frame[n] = (int64_t)(uintptr_t)given->data;
        ends[n] = frame[n] + (int64_t)bytes;
        for (int other = 0; n >= NET_INPUTS && other < n; other++)
            if (frame[n] < ends[other] && frame[other] < ends[n])
                return fail(NET_BAD_ARGUMENT, "'%s' overlaps '%s'", infos[n].name,
                            infos[other].name);
    }
    for (int n = 0; n < STATE_COUNT; n++) {
        for (size_t end = 0; states[n].position != NONE && end < 2; end++) {
            size_t offset = states[n].offset + (session->states[n].turn ^ end) * states[n].bytes;
            frame[states[n].position + (int)end] = (int64_t)(session->memory + offset);
        }
    }
    return NET_OK;
}

/* Launching. */

typedef struct {
    _Alignas(128) unsigned char descriptors[MOST_DESCRIPTORS + 1][128];
    uint64_t values[MOST_PARAMETERS + 1];
    void *parameters[MOST_PARAMETERS + 1];
    kernel_node node;
} bound_launch;

static uint64_t value_of(const net_session *session, operand x) {
    switch (x.base) {
    case FRAME: return (uint64_t)session->frame[x.offset];
    case WEIGHTS: return session->model->weights + x.offset;
    case SESSION: return session->memory + x.offset;
    case FLAGS: return (uintptr_t)session->flags + x.offset;
    default: return x.offset;
    }
}

static net_status bind_launch(const net_session *session, const launch_record *launch,
                              bound_launch *bound) {
    const net_model *model = session->model;
    const kernel_record *kernel = &kernels[launch->kernel];
    unsigned tiles = (unsigned)value_of(session, launch->tiles), shared = kernel->shared_bytes;
    if (!kernel->is_shipped)
        return fail(NET_BAD_SIZE, "these sizes need a kernel that was left out, since it could not "
                                  "be checked; export the model on its GPU");
    for (int n = 0, described = 0; n < launch->parameters.count; n++) {
        const parameter_record *parameter = &parameters[launch->parameters.first + n];
        bound->values[n] = value_of(session, parameter->value);
        bound->parameters[n] =
            &bound->values[n]; /* The driver reads as many low bytes as it has. */
        if (parameter->descriptor != NONE) {
            const descriptor_record *matrix = &descriptors[parameter->descriptor];
            const uint64_t shape[2] = {matrix->columns, value_of(session, matrix->rows)};
            const uint32_t steps[2] = {1, 1};
            bound->parameters[n] = bound->descriptors[described++];
            TRY(CUDA(cuTensorMapEncodeTiled, bound->parameters[n], matrix->type, 2,
                     (void *)(uintptr_t)bound->values[n], shape, &matrix->row_bytes, matrix->box,
                     steps, 0, matrix->swizzle, L2_PROMOTION_128_BYTES, 0));
        }
    }
    int64_t share = ((int64_t)tiles * kernel->parts - 1) / model->multiprocessors + 1;
    if (launch->is_capped && model->kernels[launch->kernel].occupancy > share)
        shared = crowding_out(model, share, shared);
    bound->node = (kernel_node){.function = model->kernels[launch->kernel].function,
                                .grid = {tiles, kernel->parts, 1},
                                .block = {kernel->threads, 1, 1},
                                .shared_bytes = shared,
                                .parameters = bound->parameters};
    return NET_OK;
}

static net_status enqueue(const net_session *session, const launch_record *launch, handle stream,
                          int may_overlap) {
    const net_model *model = session->model;
    bound_launch bound;
    TRY(bind_launch(session, launch, &bound));
    launch_attribute overlap = {.id = LAUNCH_PROGRAMMATIC_SERIALIZATION,
                                .value = {.is_allowed = 1}};
    launch_config config = {.shared_bytes = bound.node.shared_bytes,
                            .stream = stream,
                            .attributes = &overlap,
                            .attribute_count = may_overlap && launch->is_overlapped};
    memcpy(config.grid, bound.node.grid, sizeof config.grid);
    memcpy(config.block, bound.node.block, sizeof config.block);
    return CUDA(cuLaunchKernelEx, &config, bound.node.function, bound.parameters, NULL);
}

/* Has the next launch into the recording stream wait for these launches and no others. */
static net_status follow(const net_session *session, const graph *made, span before) {
    const net_model *model = session->model;
    handle nodes[MOST_WAITS + 1];
    for (int n = 0; n < before.count; n++) nodes[n] = made->nodes[waits[before.first + n]];
    return CUDA(cuStreamUpdateCaptureDependencies, session->recording, before.count ? nodes : NULL,
                NULL, (size_t)before.count, SET_CAPTURE_DEPENDENCIES);
}

/* Launches into a capturing stream: ours, to make a graph, or with `made` NULL the caller's. */
static net_status capture(const net_session *session, const unsigned char *taken, handle stream,
                          graph *made) {
    const net_model *model = session->model;
    const int has_branches = HAS_BRANCHES && made;
    for (int n = 0, is_first = 1; n < LAUNCH_COUNT; n++) {
        const handle *last = NULL;
        const void *edges;
        size_t count = 0;
        int status;
        if (!taken[launches[n].bucket]) continue;
        if (has_branches) TRY(follow(session, made, launches[n].waits));
        TRY(enqueue(session, &launches[n], stream, !is_first));
        is_first = 0;
        if (!made) continue;
        TRY(CUDA(cuStreamGetCaptureInfo, stream, &status, NULL, NULL, &last, &edges, &count));
        if (count != 1) return fail(NET_DRIVER_ERROR, "a launch was not captured as one node");
        made->nodes[n] = last[0];
    }
    return has_branches ? follow(session, made, last_waits) : NET_OK;
}

/* With `old` NULL, whether it can differ at all. */
static int differs(operand x, const int64_t *old, const int64_t *frame) {
    return x.base == FRAME && (!old || old[x.offset] != frame[x.offset]);
}

/* A descriptor's rows are a parameter too. */
static int launch_differs(const launch_record *launch, const int64_t *old, const int64_t *frame) {
    for (int n = 0; n < launch->parameters.count; n++)
        if (differs(parameters[launch->parameters.first + n].value, old, frame)) return 1;
    return differs(launch->tiles, old, frame);
}

static net_status record(net_session *session, graph *made) {
    const net_model *model = session->model;
    handle recorded = NULL, executable;
    TRY(CUDA(cuStreamBeginCapture, session->recording, CAPTURE_RELAXED));
    net_status status = capture(session, made->buckets, session->recording, made);
    int result = model->cuda.cuStreamEndCapture(session->recording, &recorded);
    if (result == 0) made->recorded = recorded;
    TRY(status);
    TRY(checked(model, "cuStreamEndCapture", result));
    TRY(CUDA(cuGraphInstantiateWithFlags, &executable, recorded, 0));
    made->executable = executable;
    for (int n = 0; n < LAUNCH_COUNT; n++)
        if (made->nodes[n] && launch_differs(&launches[n], NULL, NULL))
            made->varying[made->varying_count++] = n;
    memcpy(made->frame, session->frame, sizeof made->frame);
    return NET_OK;
}

static net_status update_nodes(const net_session *session, graph *old) {
    const net_model *model = session->model;
    for (int n = 0; n < old->varying_count; n++) {
        const launch_record *launch = &launches[old->varying[n]];
        bound_launch bound;
        if (!launch_differs(launch, old->frame, session->frame)) continue;
        TRY(bind_launch(session, launch, &bound));
        TRY(CUDA(cuGraphExecKernelNodeSetParams, old->executable, old->nodes[old->varying[n]],
                 &bound.node));
    }
    if (old->varying_count) memcpy(old->frame, session->frame, sizeof old->frame);
    return NET_OK;
}

/* Moves the graph for these buckets to the front of the list, fit for the current frame. */
static net_status prepare_graph(net_session *session, const unsigned char *taken) {
    graph **link = &session->graphs;
    while (*link && memcmp((*link)->buckets, taken, sizeof(*link)->buckets)) link = &(*link)->next;
    graph *found = *link;
    net_status status;
    if (found) {
        *link = found->next;
        status = update_nodes(session, found);
    } else {
        if (!(found = calloc(1, sizeof *found))) return out_of_memory();
        memcpy(found->buckets, taken, sizeof found->buckets);
        status = record(session, found);
    }
    if (status != NET_OK) {
        free_graph(session->model, found);
        return status;
    }
    found->next = session->graphs;
    session->graphs = found;
    return NET_OK;
}

/* The table is at the start of the session's memory. It is written in stream order. */
static net_status write_table(net_session *session, handle stream, int is_capturing) {
    const net_model *model = session->model;
    const int64_t *numbers = session->frame + TABLE_START;
    const device_address cells = session->memory + TABLE_START * sizeof(int64_t);
    const size_t bytes = (TABLE_END - TABLE_START) * sizeof(int64_t);
    if (is_capturing) { /* A captured copy would read the host's memory at each replay. */
        session->is_table_shared = 1;
        for (size_t at = 0; at != bytes; at += 4)
            TRY(CUDA(cuMemsetD32Async, cells + at, (uint32_t)(numbers[at / 8] >> at % 8 * 8), 1,
                     stream));
        return NET_OK;
    }
    int is_known = session->is_table_written && !session->is_table_shared;
    if (!bytes || (is_known && !memcmp(session->table, numbers, bytes))) return NET_OK;
    session->is_table_written = 0;
    TRY(CUDA(cuMemcpyHtoDAsync, cells, memcpy(session->table, numbers, bytes), bytes, stream));
    session->is_table_written = 1;
    return NET_OK;
}

static int has_elements(const shape_record *shape, int rank, const int64_t *frame) {
    for (int dim = 0; dim < rank; dim++)
        if (frame[shape->extents[dim]] == 0) return 0;
    return 1;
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

static net_status launch_all(net_session *session, handle stream) {
    const net_model *model = session->model;
    unsigned char taken[BUCKET_COUNT + 1] = {0};
    int is_capturing;
    for (int n = 0; n < BUCKET_COUNT; n++) {
        taken[n] = 1;
        for (int c = buckets[n].first; c < buckets[n].first + buckets[n].count; c++) {
            int64_t value = session->frame[conditions[c].position];
            if (value < conditions[c].low || value > conditions[c].high) taken[n] = 0;
        }
    }
    TRY(CUDA(cuStreamIsCapturing, stream, &is_capturing));
    if (is_capturing) {
        if (STATE_COUNT > 0)
            return fail(NET_BAD_ARGUMENT, "a model with state cannot be captured in a CUDA graph");
        TRY(write_table(session, stream, 1));
        return capture(session, taken, stream, NULL);
    }
    TRY(prepare_graph(session, taken));
    for (int n = 0; n < STATE_COUNT && !session->has_started; n++) {
        size_t offset = states[n].offset + session->states[n].turn * states[n].bytes;
        if (has_elements(&states[n].before, states[n].rank, session->frame))
            TRY(CUDA(cuMemsetD8Async, session->memory + offset, 0, states[n].bytes, stream));
    }
    TRY(write_table(session, stream, 0));
    TRY(CUDA(cuGraphLaunch, session->graphs->executable, stream));
    advance_state(session);
    return NET_OK;
}

static net_status report_bad_index(net_session *session, handle stream, const char *when) {
    const net_model *model = session->model;
    for (int n = 0; n < FLAG_COUNT; n++) {
        int is_capturing = 1;
        if (!((volatile int32_t *)session->flags)[n]) continue;
        model->cuda.cuStreamIsCapturing(stream, &is_capturing);
        if (!is_capturing) model->cuda.cuStreamSynchronize(stream); /* Or it would be set again. */
        memset(session->flags, 0, (FLAG_COUNT + 1) * sizeof(int32_t));
        session->is_spoiled = STATE_COUNT > 0 && session->has_started;
        return fail(NET_BAD_INDEX, "%s%s was given an index outside its table", when,
                    flag_names[n]);
    }
    return NET_OK;
}

static net_status run_in_context(net_session *session, const net_tensor *inputs,
                                 net_tensor *outputs, handle stream) {
    TRY(report_bad_index(session, stream, "in an earlier call, "));
    if (session->is_spoiled)
        return fail(NET_BAD_INDEX, "the state comes from a call with a bad index; reset it");
    TRY(check_sizes(session, inputs, session->frame));
    TRY(check_buffers(session, inputs, outputs));
    TRY(launch_all(session, stream));
    set_shapes(outputs, session->frame);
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
