/* Part of net.c. Making and freeing sessions. */

static net_status allocate_session(net_session *session) {
    const net_model *model = session->model;
    const size_t flag_bytes = sizeof(int64_t[2]) + FLAG_COUNT * sizeof(int32_t);
    device_address memory;
    void *flags;
    handle stream;
    TRY(CUDA(cuStreamCreate, &stream, STREAM_NON_BLOCKING));
    session->recording = stream;
    TRY(CUDA(cuMemHostAlloc, &flags, flag_bytes, HOST_PORTABLE_AND_MAPPED));
    session->answer = memset(flags, 0, flag_bytes);
    session->flags = (int32_t *)(session->answer + 2);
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
    model->sessions++;
    session->seed = 1;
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
    session->model->sessions--;
    int is_current = model->cuda.cuCtxPushCurrent(model->context) == 0;
    /* This waits for the GPU. cuCtxSynchronize would too, but spoil another thread's capture. */
    if (session->memory) model->cuda.cuMemFree(session->memory);
    for (graph *each = session->graphs, *next; each; each = next) {
        next = each->next;
        free_graph(model, each);
    }
    if (session->answer) model->cuda.cuMemFreeHost(session->answer);
    if (session->recording) model->cuda.cuStreamDestroy(session->recording);
    if (is_current) leave(model, NET_OK);
    free(session);
}

void net_reset(net_session *session) {
    if (session) session->has_started = session->is_spoiled = 0;
}

void net_seed(net_session *session, uint32_t seed) {
    if (session) session->seed = seed % SEEDS;
}
