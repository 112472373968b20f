/* Part of net.c. Running a plan whose kernels compute sizes, repeat, or draw random numbers. */

static net_status write_scalar(const net_session *session, scalar_record scalar, int64_t value,
                               handle stream) {
    const net_model *model = session->model;
    device_address address = (device_address)session->frame[scalar.position];
    return CUDA(cuMemcpyHtoDAsync, address, &value, scalar.bytes, stream);
}

static net_status wait_for_scalar(const net_session *session, scalar_record scalar, handle stream,
                                  int64_t *value) {
    const net_model *model = session->model;
    device_address address = (device_address)session->frame[scalar.position];
    uint64_t sign = scalar.is_signed ? (uint64_t)1 << (8 * scalar.bytes - 1) : 0;
    *session->answer = 0;
    TRY(CUDA(cuMemcpyDtoHAsync, session->answer, address, scalar.bytes, stream));
    TRY(CUDA(cuStreamSynchronize, stream));
    *value = (int64_t)(((uint64_t)*session->answer ^ sign) - sign);
    return NET_OK;
}

static net_status run_phase(net_session *session, int phase, handle stream) {
    FOR_EACH (n, phases[phase].presets) {
        TRY(write_scalar(session, presets[n].scalar, presets[n].value, stream));
    }
    return launch_phase(session, phase, stream, 0);
}

/* Each pass writes to the buffers that the one before it did not, so nothing is copied. */
static net_status run_loop(net_session *session, int phase, handle stream) {
    const span values = phases[phase].carried;
    int64_t *frame = session->frame, goes_on;
    for (size_t turn = 0;; turn ^= 1) {
        TRY(wait_for_scalar(session, carried[values.first].before, stream, &goes_on));
        if (!goes_on) break;
        FOR_EACH (n, values) {
            const kept_record *after = &kept[carried[n].after];
            frame[after->position] =
                (int64_t)(session->memory + after->offset + turn * after->bytes);
        }
        TRY(run_phase(session, phase, stream));
        FOR_EACH (n, values)
            frame[carried[n].before.position] = frame[kept[carried[n].after].position];
    }
    FOR_EACH (n, values) frame[kept[carried[n].after].position] = frame[carried[n].before.position];
    return NET_OK;
}

static net_status run_phases(net_session *session, int64_t *sizes, handle stream) {
    for (int n = 0; n < KEPT_COUNT; n++)
        session->frame[kept[n].position] = (int64_t)(session->memory + kept[n].offset);
    if (seed_buffer.bytes) TRY(write_scalar(session, seed_buffer, session->seed, stream));
    for (int phase = 0; phase < PHASE_COUNT; phase++) {
        TRY((phases[phase].carried.count ? run_loop : run_phase)(session, phase, stream));
        FOR_EACH (n, phases[phase].counts) {
            const int symbol = counts[n].symbol;
            TRY(wait_for_scalar(session, counts[n].scalar, stream, &sizes[symbol]));
            if (!is_in_range(symbol, sizes[symbol]))
                return fail(NET_BAD_SIZE,
                            "on these inputs the size '%s' is %" PRId64
                            ", outside its range of %" PRId64 " to %" PRId64,
                            symbols[symbol].name, sizes[symbol], symbols[symbol].low,
                            symbols[symbol].high);
        }
        work_out(sizes, session->frame);
        TRY(check_guards(session->frame, phase));
    }
    return NET_OK;
}

static net_status deliver(const net_session *session, handle stream) {
    const net_model *model = session->model;
    for (int n = 0; n < DELIVERY_COUNT; n++) {
        const int64_t *frame = session->frame;
        if (frame[deliveries[n].bytes] > 0)
            TRY(CUDA(cuMemcpyDtoDAsync, (device_address)frame[deliveries[n].to],
                     (device_address)frame[deliveries[n].from], (size_t)frame[deliveries[n].bytes],
                     stream));
    }
    return NET_OK;
}
