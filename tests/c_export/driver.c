/* A stand-in for the CUDA driver, compiled against NVIDIA's own header, which so vouches for the
 * export's declarations. GPU memory is the host's, and every object is on the heap, where the
 * sanitizers see its leaks. Kernels do nothing unless a test hooks them. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

/* Call number `failing_call` fails. */
int calls, failing_call = -1, architecture = 90, recordings, updates, table_writes, depth;
/* `bind` copies a launch's parameters and gives a number for it, which `run` is then given. */
int (*bind_hook)(const void *code, const unsigned *grid, void **parameters, int overlaps,
                 const int *after, int count);
void (*run_hook)(int launch);

#define CALL                                                                                       \
    if (calls++ == failing_call) return CUDA_ERROR_OUT_OF_MEMORY
#define IN_CONTEXT                                                                                 \
    CALL;                                                                                          \
    if (depth < 1) return CUDA_ERROR_INVALID_CONTEXT

struct CUmod_st {
    unsigned char code[1 << 20];
};
struct CUgraphNode_st {
    int number;
};
struct CUgraph_st {
    struct CUgraphNode_st nodes[512];
    int launches[512], count;
};
struct CUgraphExec_st {
    int launches[512], count;
};
struct CUstream_st {
    CUgraph graph;
    CUgraphNode last[8];
    size_t count;
};

CUresult cuInit(unsigned flags) {
    CALL;
    return 0;
}
CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = "an error of the stand-in";
    return 0;
}
CUresult cuDeviceGet(CUdevice *device, int number) {
    *device = number;
    return number ? CUDA_ERROR_INVALID_DEVICE : 0;
}
CUresult cuDeviceGetName(char *name, int room, CUdevice device) {
    CALL;
    strcpy(name, "stand-in");
    return 0;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    CALL;
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture / 10; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture % 10; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; return 0;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 227 << 10; return 0;
    default: abort();
    }
}

int retained;
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    CALL;
    retained++;
    *context = (CUcontext)&retained;
    return 0;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    retained--;
    return 0;
}
CUresult cuCtxPushCurrent(CUcontext context) {
    CALL;
    depth++;
    return 0;
}
CUresult cuCtxPopCurrent(CUcontext *context) {
    depth--;
    return 0;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    IN_CONTEXT;
    *address = (CUdeviceptr)memset(malloc(bytes), 0xFF, bytes);
    return bytes ? 0 : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemFree(CUdeviceptr address) {
    free((void *)address);
    return 0;
}
CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    if (flags != (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)) abort();
    *address = malloc(bytes);
    return 0;
}
CUresult cuMemFreeHost(void *address) {
    free(address);
    return 0;
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
    IN_CONTEXT;
    memcpy((void *)to, from, bytes);
    return 0;
}
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
    IN_CONTEXT;
    memcpy(to, (void *)from, bytes);
    return 0;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    table_writes++;
    return cuMemcpyHtoD(to, from, bytes);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyDtoH(to, from, bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return cuMemcpyDtoH((void *)to, from, bytes);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    IN_CONTEXT;
    memset((void *)to, value, count);
    return 0;
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    IN_CONTEXT;
    while (count--) ((unsigned *)to)[count] = value;
    return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    const unsigned char *elf = image;
    if (memcmp(elf, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
    unsigned long long sections;
    memcpy(&sections, elf + 40,
           8); /* All that lies before the section headers tells cubins apart. */
    *module = calloc(1, sizeof **module);
    memcpy((*module)->code, elf, sections < sizeof **module ? sections : sizeof **module);
    return 0;
}
CUresult cuModuleUnload(CUmodule module) {
    free(module);
    return 0;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    IN_CONTEXT;
    *function = (CUfunction)module;
    return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    IN_CONTEXT;
    return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 << 10
               ? 0
               : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, CUfunction function, int threads,
                                                     size_t bytes) {
    IN_CONTEXT;
    *count = 4;
    return 0;
}

/* The map holds the address, the rows and the columns. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *shape, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    IN_CONTEXT;
    size_t element = type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32 ? 4 : type ? 2 : 1;
    cuuint64_t count = shape[0], last = shape[0] - 1;
    for (cuuint32_t dim = 1; dim < rank; dim++)
        count *= shape[dim], last += (shape[dim] - 1) * strides[dim - 1] / element;
    if ((size_t)map % 64 || (size_t)address % 16 || !count || last != count - 1 || /* Not dense. */
        promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
        return CUDA_ERROR_INVALID_VALUE;
    map->opaque[0] = (cuuint64_t)address, map->opaque[1] = count;
    return 0;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    IN_CONTEXT;
    *stream = calloc(1, sizeof **stream);
    return 0;
}
CUresult cuStreamDestroy(CUstream stream) {
    free(stream);
    return 0;
}
CUresult cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    return 0;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    IN_CONTEXT;
    *status = stream && stream->graph;
    return 0;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    IN_CONTEXT;
    if (stream->graph || mode != CU_STREAM_CAPTURE_MODE_RELAXED) abort();
    stream->graph = calloc(1, sizeof *stream->graph), stream->count = 0, recordings++;
    return 0;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    *graph = stream->graph;
    stream->graph = NULL;
    return 0;
}
CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                                   CUgraph *graph, const CUgraphNode **nodes,
                                   const CUgraphEdgeData **edges, size_t *count) {
    IN_CONTEXT;
    *status = CU_STREAM_CAPTURE_STATUS_ACTIVE, *nodes = stream->last, *count = stream->count;
    return 0;
}
CUresult cuStreamUpdateCaptureDependencies_v2(CUstream stream, CUgraphNode *nodes,
                                              const CUgraphEdgeData *edges, size_t count,
                                              unsigned flags) {
    IN_CONTEXT;
    if (flags != CU_STREAM_SET_CAPTURE_DEPENDENCIES) abort();
    for (stream->count = 0; stream->count < count; stream->count++)
        stream->last[stream->count] = nodes[stream->count];
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
    IN_CONTEXT;
    CUstream stream = config->hStream;
    CUgraph graph = stream->graph;
    int after[8];
    if (!config->gridDimX || config->blockDimX % 32 || config->sharedMemBytes > 227 << 10)
        return CUDA_ERROR_INVALID_VALUE;
    if (config->numAttrs &&
        (config->attrs->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION ||
         config->attrs->value.programmaticStreamSerializationAllowed != 1))
        abort();
    for (size_t n = 0; n < stream->count; n++) after[n] = stream->last[n]->number;
    graph->launches[graph->count] = bind_hook ? bind_hook(function, &config->gridDimX, parameters,
                                                          config->numAttrs, after, stream->count)
                                              : 0;
    graph->nodes[graph->count].number = graph->count;
    stream->last[0] = &graph->nodes[graph->count++], stream->count = 1;
    return 0;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *made, CUgraph graph, unsigned long long flags) {
    IN_CONTEXT;
    *made = malloc(sizeof **made);
    memcpy((*made)->launches, graph->launches, sizeof graph->launches);
    (*made)->count = graph->count;
    return 0;
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec made, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS *launch) {
    IN_CONTEXT;
    if (launch->extra || launch->kern || launch->ctx) abort();
    updates++;
    made->launches[node->number] =
        bind_hook ? bind_hook(launch->func, &launch->gridDimX, launch->kernelParams, 0, NULL, 0)
                  : 0;
    return 0;
}
CUresult cuGraphLaunch(CUgraphExec made, CUstream stream) {
    IN_CONTEXT;
    for (int n = 0; run_hook && n < made->count; n++) run_hook(made->launches[n]);
    return 0;
}
CUresult cuGraphExecDestroy(CUgraphExec made) {
    free(made);
    return 0;
}
CUresult cuGraphDestroy(CUgraph graph) {
    free(graph);
    return 0;
}
