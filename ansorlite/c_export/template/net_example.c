/* Runs the model on the calls in net.answers, and compares its outputs with the stored ones.
 *
 *     net_example [FOLDER [GPU]]
 *
 * It takes GPU memory straight from the driver. Your program can use cudaMalloc instead.
 * The next export replaces this file, so work on a copy.
 */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"
#include "net_driver.h"

/* For each call, net.answers holds whether the state is reset first, and each input and output as
 * its shape, value, size and bytes. The outputs' elements are doubles, and all else is int64_t. */
enum { CALLS = @CALLS@ };
static const double tolerance = @TOLERANCE@;
static FILE *answers;
static driver cuda;

static void stop(const char *cause) {
    fprintf(stderr, "%s\n", cause);
    exit(1);
}

static void check(net_status status) {
    if (status != NET_OK) stop(net_error());
}

static void check_driver(int result) {
    if (result) stop("a call of the driver failed");
}

static void read_into(void *place, size_t bytes) {
    if (fread(place, 1, bytes, answers) != bytes) stop("net.answers is cut short");
}

/* Returns the elements, in the host's memory. */
static void *read_tensor(const net_info *info, net_tensor *tensor) {
    uint64_t bytes;
    read_into(tensor->shape, (size_t)info->rank * sizeof(int64_t));
    read_into(&tensor->value, sizeof tensor->value);
    read_into(&bytes, sizeof bytes);
    void *elements = bytes >> 32 ? NULL : malloc(bytes + 1);
    if (!elements) stop("net.answers is damaged, or too large");
    read_into(elements, tensor->bytes = bytes);
    return elements;
}

static device_address allocate(net_tensor *tensor) {
    device_address address;
    check_driver(cuda.cuMemAlloc(&address, tensor->bytes + 1));
    tensor->data = (void *)(uintptr_t)address;
    return address;
}

static double element(const net_info *info, const unsigned char *bytes) {
    union {
        uint64_t bits;
        float single;
        double wide;
    } x = {0};
    memcpy(&x.bits, bytes, info->element_bytes);
    if (!strcmp(info->type, "float64")) return x.wide;
    if (!strcmp(info->type, "float32")) return x.single;
    if (!strcmp(info->type, "bfloat16")) return x.bits <<= 16, x.single;
    if (!strcmp(info->type, "float16")) { /* Its bits in a float's places, and then scaled. */
        uint64_t is_special = (x.bits & 0x7C00) == 0x7C00;
        x.bits = (x.bits & 0x8000) << 16 | (x.bits & 0x7FFF) << 13 | is_special * 0x7F800000;
        return x.single * 0x1p112;
    }
    if (!strncmp(info->type, "float8", 6)) {
        int is_e4 = info->type[8] == '4', is_uz = strstr(info->type, "uz") != NULL;
        uint64_t code = x.bits & 0x7F;
        int is_special = is_uz ? x.bits == 0x80 : code >= (is_e4 ? 0x7Fu : 0x7Cu);
        x.bits = (x.bits & 0x80) << 24 | code << (is_e4 ? 20 : 21);
        if (is_special) x.bits |= is_uz ? 0x7FC00000 : 0x7F800000;
        return x.single * (is_e4 ? 0x1p120 : 0x1p112) / (1 + is_uz);
    }
    uint64_t sign = info->type[0] == 'i' ? (uint64_t)1 << (8 * info->element_bytes - 1) : 0;
    return sign ? (double)(int64_t)((x.bits ^ sign) - sign) : (double)x.bits;
}

/* Floats are compared in the relative L2 norm, and others by the share that differs. */
static int agrees(const net_info *info, const unsigned char *got, const double *wanted,
                  size_t count) {
    double off = 0, size = 0;
    int is_float = strstr(info->type, "float") != NULL;
    for (size_t n = 0; n < count; n++) {
        double a = element(info, got + n * info->element_bytes), b = wanted[n];
        if (is_float && !(b > -1e30 && b < 1e30)) { /* Masks and NaN would drown the rest. */
            if (b != b ? a == a : !(a == b || (a / b > 0.9 && a / b < 1.1))) return 0;
        } else {
            off += is_float ? (a - b) * (a - b) : a != b;
            size += is_float ? b * b : 1;
        }
    }
    return off <= tolerance * (is_float ? tolerance : 1) * (size > 0 ? size : 1);
}

/* Returns whether its outputs agree. */
static int run_stored_call(net_session *session) {
    net_tensor inputs[NET_INPUTS + 1] = {{0}}, outputs[NET_OUTPUTS + 1] = {{0}};
    int64_t is_reset;
    int is_right = 1;
    read_into(&is_reset, sizeof is_reset);
    if (is_reset) net_reset(session);
    net_seed(session, 1);
    for (int n = 0; n < NET_INPUTS; n++) {
        void *elements = read_tensor(net_input(n), &inputs[n]);
        check_driver(cuda.cuMemcpyHtoD(allocate(&inputs[n]), elements, inputs[n].bytes));
        free(elements);
    }
    check(net_output_shapes(session, inputs, outputs));
    for (int n = 0; n < NET_OUTPUTS; n++) allocate(&outputs[n]);

    check(net_run(session, inputs, outputs, NULL));
    check(net_wait(session, NULL));

    for (int n = 0; n < NET_OUTPUTS; n++) {
        net_tensor stored = {0};
        double *wanted = read_tensor(net_output(n), &stored);
        size_t count = 1;
        int is_alike = 1;
        for (int dim = 0; dim < net_output(n)->rank; dim++) {
            count *= (size_t)outputs[n].shape[dim];
            is_alike &= outputs[n].shape[dim] == stored.shape[dim];
        }
        unsigned char *got = malloc(outputs[n].bytes + 1);
        if (!got) stop("the host is out of memory");
        check_driver(cuda.cuMemcpyDtoH(got, (uintptr_t)outputs[n].data, outputs[n].bytes));
        if (!is_alike || stored.bytes != count * sizeof(double) ||
            !agrees(net_output(n), got, wanted, count)) {
            fprintf(stderr, "'%s' differs from the stored answer\n", net_output(n)->name);
            is_right = 0;
        }
        free(got);
        free(wanted);
        check_driver(cuda.cuMemFree((uintptr_t)outputs[n].data));
    }
    for (int n = 0; n < NET_INPUTS; n++) check_driver(cuda.cuMemFree((uintptr_t)inputs[n].data));
    return is_right;
}

int main(int count, char **arguments) {
    const char *folder = count > 1 ? arguments[1] : ".";
    int number = count > 2 ? atoi(arguments[2]) : 0, device;
    net_model *model;
    net_session *session;
    check(net_load(folder, number, &model));
    check(net_create_session(model, &session));

    handle context;
    if (open_driver(&cuda)) stop("the NVIDIA driver is absent or too old");
    check_driver(cuda.cuDeviceGet(&device, number));
    check_driver(cuda.cuDevicePrimaryCtxRetain(&context, device));
    check_driver(cuda.cuCtxPushCurrent(context));

    char path[4200];
    int right = 0;
    snprintf(path, sizeof path, "%s/net.answers", folder);
    if (!(answers = fopen(path, "rb"))) stop("cannot open net.answers");
    for (int n = 0; n < CALLS; n++) right += run_stored_call(session);
    printf("%d of %d stored calls agree\n", right, CALLS);

    fclose(answers);
    net_free_session(session);
    net_free(model);
    check_driver(cuda.cuCtxPopCurrent(&context));
    check_driver(cuda.cuDevicePrimaryCtxRelease(device));
    return right != CALLS;
}
