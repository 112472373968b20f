/* The part of the CUDA driver's API that is used, so that building needs no CUDA toolkit. */
#ifndef NET_DRIVER_H
#define NET_DRIVER_H

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef NET_DRIVER_LIBRARY
#define NET_DRIVER_LIBRARY "libcuda.so.1"
#endif

typedef void *handle;
typedef unsigned long long device_address;

enum {
    DRIVER_OUT_OF_MEMORY = 2,
    DEVICE_MULTIPROCESSORS = 16,
    DEVICE_MAJOR = 75,
    DEVICE_MINOR = 76,
    DEVICE_SHARED_BYTES = 97,
    FUNCTION_SHARED_BYTES = 8,
    STREAM_NON_BLOCKING = 1,
    HOST_PORTABLE_AND_MAPPED = 3,
    CAPTURE_RELAXED = 2,
    SET_CAPTURE_DEPENDENCIES = 1,
    LAUNCH_PROGRAMMATIC_SERIALIZATION = 6,
    L2_PROMOTION_128_BYTES = 2
};

/* CUlaunchAttribute */
typedef struct {
    int id;
    union {
        int is_allowed;
        uint64_t room[8];
    } value;
} launch_attribute;

/* CUlaunchConfig */
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    handle stream;
    launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
    handle function;
    unsigned grid[3], block[3], shared_bytes;
    void **parameters, **extra;
    handle kernel, context;
} kernel_node;

/* Each function's name, the version that the driver exports it under, and its parameters. */
#define DRIVER_FUNCTIONS(F)                                                                       \
    F(cuInit, "", (unsigned))                                                                     \
    F(cuGetErrorName, "", (int, const char **))                                                   \
    F(cuDeviceGet, "", (int *, int))                                                              \
    F(cuDeviceGetName, "", (char *, int, int))                                                    \
    F(cuDeviceGetAttribute, "", (int *, int, int))                                                \
    F(cuDevicePrimaryCtxRetain, "", (handle *, int))                                              \
    F(cuDevicePrimaryCtxRelease, "_v2", (int))                                                    \
    F(cuCtxPushCurrent, "_v2", (handle))                                                          \
    F(cuCtxPopCurrent, "_v2", (handle *))                                                         \
    F(cuMemAlloc, "_v2", (device_address *, size_t))                                              \
    F(cuMemFree, "_v2", (device_address))                                                         \
    F(cuMemHostAlloc, "", (void **, size_t, unsigned))                                            \
    F(cuMemFreeHost, "", (void *))                                                                \
    F(cuMemcpyHtoD, "_v2", (device_address, const void *, size_t))                                \
    F(cuMemcpyDtoH, "_v2", (void *, device_address, size_t))                                      \
    F(cuMemcpyHtoDAsync, "_v2", (device_address, const void *, size_t, handle))                   \
    F(cuMemcpyDtoHAsync, "_v2", (void *, device_address, size_t, handle))                         \
    F(cuMemcpyDtoDAsync, "_v2", (device_address, device_address, size_t, handle))                 \
    F(cuMemsetD8Async, "", (device_address, unsigned char, size_t, handle))                       \
    F(cuMemsetD32Async, "", (device_address, unsigned, size_t, handle))                           \
    F(cuModuleLoadData, "", (handle *, const void *))                                             \
    F(cuModuleUnload, "", (handle))                                                               \
    F(cuModuleGetFunction, "", (handle *, handle, const char *))                                  \
    F(cuFuncSetAttribute, "", (handle, int, int))                                                 \
    F(cuOccupancyMaxActiveBlocksPerMultiprocessor, "", (int *, handle, int, size_t))              \
    F(cuTensorMapEncodeTiled, "",                                                                 \
      (void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *,       \
       const uint32_t *, int, int, int, int))                                                     \
    F(cuLaunchKernelEx, "", (const launch_config *, handle, void **, void **))                    \
    F(cuStreamCreate, "", (handle *, unsigned))                                                   \
    F(cuStreamDestroy, "_v2", (handle))                                                           \
    F(cuStreamSynchronize, "", (handle))                                                          \
    F(cuStreamIsCapturing, "", (handle, int *))                                                   \
    F(cuStreamBeginCapture, "_v2", (handle, int))                                                 \
    F(cuStreamEndCapture, "", (handle, handle *))                                                 \
    F(cuStreamGetCaptureInfo, "_v3",                                                              \
      (handle, int *, uint64_t *, handle *, const handle **, const void **, size_t *))            \
    F(cuStreamUpdateCaptureDependencies, "_v2",                                                   \
      (handle, handle *, const void *, size_t, unsigned))                                         \
    F(cuGraphInstantiateWithFlags, "", (handle *, handle, unsigned long long))                    \
    F(cuGraphExecKernelNodeSetParams, "_v2", (handle, handle, const kernel_node *))               \
    F(cuGraphLaunch, "", (handle, handle))                                                        \
    F(cuGraphExecDestroy, "", (handle))                                                           \
    F(cuGraphDestroy, "", (handle))

typedef struct {
#define DECLARE(name, version, parameters) int(*name) parameters;
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
} driver;

/* Returns what is missing, or NULL. The library stays loaded, as the driver requires. */
static const char *open_driver(driver *cuda) {
    void *library = dlopen(NET_DRIVER_LIBRARY, RTLD_NOW), *symbol;
    if (!library) return NET_DRIVER_LIBRARY;
#define FIND(name, version, parameters)                                                           \
    if (!(symbol = dlsym(library, #name version))) return #name version;                          \
    memcpy(&cuda->name, &symbol, sizeof symbol);
    DRIVER_FUNCTIONS(FIND)
#undef FIND
    return NULL;
}

#endif
