/* Part of net.c. Checking a call's sizes and buffers, and filling in the frame. */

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

static net_status check_guards(const int64_t *frame, int phase) {
    for (int n = 0; n < GUARD_COUNT; n++)
        if (guards[n].phase == phase && frame[guards[n].position] < 0)
            return fail(NET_BAD_SIZE, "%s", guards[n].complaint);
    return NET_OK;
}

/* Fills in `sizes` and the frame's formulas, if the network takes these inputs. */
static net_status check_sizes(const net_session *session, const net_tensor *inputs, int64_t *sizes,
                              int64_t *frame) {
    TRY(find_sizes(session, inputs, sizes));
    for (int n = 0; n < COUNT_COUNT; n++) sizes[counts[n].symbol] = symbols[counts[n].symbol].low;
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
    return check_guards(frame, NONE);
}

/* Gives the bytes of an input, or from NET_INPUTS on of an output, and its `shape` unless NULL. */
static size_t measure(int n, const shape_record *record, const int64_t *frame, int64_t *shape) {
    size_t bytes = infos[n].element_bytes;
    for (int dim = 0; dim < infos[n].rank; dim++) {
        bytes *= (size_t)frame[record->extents[dim]];
        if (shape) shape[dim] = frame[record->extents[dim]];
    }
    return bytes;
}

net_status net_output_shapes(const net_session *session, const net_tensor *inputs,
                             net_tensor *outputs) {
    int64_t sizes[SYMBOL_COUNT + 1] = {0}, frame[FRAME_SIZE + 1] = {0};
    if (!session || (NET_INPUTS > 0 && !inputs) || (NET_OUTPUTS > 0 && !outputs))
        return fail(NET_BAD_ARGUMENT, "net_output_shapes was given NULL");
    TRY(check_sizes(session, inputs, sizes, frame));
    for (int n = 0, end = NET_INPUTS; n < NET_OUTPUTS; n++, end++)
        outputs[n].bytes = measure(end, &tensors[end].room, frame, outputs[n].shape);
    return NET_OK;
}

/* Fills in the frame's addresses, if kernels can use them. `outputs` may be NULL for now. */
static net_status check_buffers(net_session *session, const net_tensor *inputs,
                                const net_tensor *outputs) {
    int64_t *frame = session->frame, ends[NET_INPUTS + NET_OUTPUTS + 1];
    for (int n = 0; n < NET_INPUTS + (outputs ? NET_OUTPUTS : 0); n++) {
        const net_tensor *given = n < NET_INPUTS ? &inputs[n] : &outputs[n - NET_INPUTS];
        size_t bytes = tensors[n].is_used ? measure(n, &tensors[n].shape, frame, NULL) : 0;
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
