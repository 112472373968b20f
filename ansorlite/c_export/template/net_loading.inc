/* Part of net.c. Reading the kernels and weights, and putting them on a GPU. */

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
    if (length < 0 || (size_t)length >= sizeof path)
        return fail(NET_BAD_FILE, "the folder's path is too long");
    FILE *file = fopen(path, "rb");
    if (!file) return fail(NET_BAD_FILE, "cannot open %s: %s", path, strerror(errno));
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
