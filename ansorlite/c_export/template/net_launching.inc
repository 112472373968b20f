/* Part of net.c. Recording, updating and launching CUDA graphs. */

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
        return fail(NET_BAD_SIZE, "this call needs a kernel that was left out, since it could not "
                                  "be checked; export the model on its GPU");
    for (int n = 0, described = 0; n < launch->parameters.count; n++) {
        const parameter_record *parameter = &parameters[launch->parameters.first + n];
        bound->values[n] = value_of(session, parameter->value);
        bound->parameters[n] = &bound->values[n]; /* The driver reads only the low bytes. */
        if (parameter->descriptor != NONE) {
            const descriptor_record *tensor = &descriptors[parameter->descriptor];
            uint64_t shape[MOST_DIMENSIONS];
            uint32_t steps[MOST_DIMENSIONS];
            for (uint32_t dim = 0; dim < tensor->rank; dim++) {
                shape[dim] = value_of(session, tensor->extents[dim]);
                steps[dim] = 1;
            }
            bound->parameters[n] = bound->descriptors[described++];
            TRY(CUDA(cuTensorMapEncodeTiled, bound->parameters[n], tensor->type, tensor->rank,
                     (void *)(uintptr_t)bound->values[n], shape, tensor->stride_bytes, tensor->box,
                     steps, 0, tensor->swizzle, L2_PROMOTION_128_BYTES, 0));
        }
    }
    int64_t share = ((int64_t)tiles * kernel->parts - 1) / model->multiprocessors + 1;
    /* A cap would keep other runs' programs out. Sessions with state may only take turns. */
    int is_alone = STATE_COUNT > 0 || session->model->sessions < 2;
    if (launch->is_capped && is_alone && model->kernels[launch->kernel].occupancy > share)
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

/* Has the next launch into the recording stream wait for these launches and no others. One that is
 * not in the graph stands for those that it follows. Sets `only` to the track of a lone one. */
static net_status follow(const net_session *session, const graph *made, span before, int *only) {
    const net_model *model = session->model;
    unsigned char is_wanted[LAUNCH_COUNT + 1] = {0}, has_node[MOST_TRACKS] = {0};
    handle nodes[MOST_TRACKS];
    size_t count = 0;
    *only = NONE;
    FOR_EACH (w, before) is_wanted[waits[w]] = 1;
    for (int n = LAUNCH_COUNT - 1; n >= 0; n--) {
        if (!is_wanted[n]) continue;
        if (!made->nodes[n]) {
            FOR_EACH (w, launches[n].waits) is_wanted[waits[w]] = 1;
        } else if (!has_node[launches[n].track]) { /* The last on a track follows the others. */
            has_node[launches[n].track] = 1;
            *only = count ? NONE : launches[n].track;
            nodes[count++] = made->nodes[n];
        }
    }
    return CUDA(cuStreamUpdateCaptureDependencies, session->recording, count ? nodes : NULL, NULL,
                count, SET_CAPTURE_DEPENDENCIES);
}

/* Launches into a capturing stream: ours, to make a graph, or with `made` NULL the caller's. */
static net_status capture(const net_session *session, const unsigned char *taken, handle stream,
                          graph *made) {
    const net_model *model = session->model;
    const int has_branches = HAS_BRANCHES && made;
    int only = NONE;
    for (int n = 0, is_first = 1; n < LAUNCH_COUNT; n++) {
        const handle *last = NULL;
        const void *edges;
        size_t count = 0;
        int status;
        if (!taken[launches[n].bucket]) continue;
        if (has_branches) TRY(follow(session, made, launches[n].waits, &only));
        int may_overlap = has_branches ? only == launches[n].track : !is_first;
        TRY(enqueue(session, &launches[n], stream, may_overlap));
        is_first = 0;
        if (!made) continue;
        TRY(CUDA(cuStreamGetCaptureInfo, stream, &status, NULL, NULL, &last, &edges, &count));
        if (count != 1) return fail(NET_DRIVER_ERROR, "a launch was not captured as one node");
        made->nodes[n] = last[0];
    }
    return has_branches ? follow(session, made, last_waits, &only) : NET_OK;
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

static net_status launch_phase(net_session *session, int phase, handle stream, int is_capturing) {
    const net_model *model = session->model;
    unsigned char taken[BUCKET_COUNT + 1] = {0};
    for (int n = 0; n < BUCKET_COUNT; n++) {
        taken[n] = buckets[n].phase == phase;
        FOR_EACH (c, buckets[n].conditions) {
            int64_t value = session->frame[conditions[c].position];
            if (value < conditions[c].low || value > conditions[c].high) taken[n] = 0;
        }
    }
    if (!memchr(taken, 1, sizeof taken)) return NET_OK;
    if (!is_capturing) TRY(prepare_graph(session, taken));
    TRY(write_table(session, stream, is_capturing));
    if (is_capturing) return capture(session, taken, stream, NULL);
    return CUDA(cuGraphLaunch, session->graphs->executable, stream);
}
