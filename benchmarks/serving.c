/* Times an export named `model`, at the highest sizes of its inputs, and prints JSON. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>

#include "model.h"
#include "model_driver.h"

enum { SETS = 16, TIMED = 400 };

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static void check(int status) {
    if (status) exit(fprintf(stderr, "status %d: %s\n", status, model_error()) > 0);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static driver cuda;
static model_session *session;
static model_tensor inputs[SETS][MODEL_INPUTS], outputs[SETS][MODEL_OUTPUTS];

static void allocate(model_tensor *tensor) {
    device_address address;
    check(cuda.cuMemAlloc(&address, tensor->bytes));
    check(cuda.cuMemsetD8Async(address, 0, tensor->bytes, NULL));
    tensor->data = (void *)(uintptr_t)address;
}

static void fill_set(int set) {
    for (int n = 0; n < MODEL_INPUTS; n++) {
        model_tensor *x = &inputs[set][n];
        x->bytes = model_input(n)->element_bytes;
        for (int dim = 0; dim < model_input(n)->rank; dim++)
            x->bytes *= (size_t)(x->shape[dim] = model_input(n)->shape[dim].high);
        allocate(x);
    }
    check(model_output_shapes(session, inputs[set], outputs[set]));
    for (int n = 0; n < MODEL_OUTPUTS; n++) allocate(&outputs[set][n]);
}

/* The median of calls that each find the GPU idle, taking that many sets of tensors in turn. */
static double host_us(int sets) {
    double times[TIMED];
    for (int n = 0; n < TIMED; n++) {
        check(model_wait(session, NULL));
        double began = now_us();
        check(model_run(session, inputs[n % sets], outputs[n % sets], NULL));
        times[n] = now_us() - began;
    }
    qsort(times, TIMED, sizeof *times, ascending);
    return times[TIMED / 2];
}

static long peak_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

static double run_us(int runs) {
    double began = now_us();
    for (int n = 0; n < runs; n++) check(model_run(session, inputs[0], outputs[0], NULL));
    check(model_wait(session, NULL));
    return (now_us() - began) / runs;
}

int main(int count, char **arguments) {
    handle context;
    model_model *model;
    check(count != 3 || open_driver(&cuda) || cuda.cuInit(0));
    check(cuda.cuDevicePrimaryCtxRetain(&context, 0) || cuda.cuCtxPushCurrent(context));
    double began = now_us();
    check(model_load(arguments[1], 0, &model) || model_create_session(model, &session));
    fill_set(0);
    run_us(1);
    printf("{\"first_answer_s\": %.3f", (now_us() - began) / 1e6);
    for (int set = 1; set < SETS; set++) fill_set(set);
    printf(", \"host_us\": %.1f", host_us(1));
    printf(", \"host_us_moving\": %.1f", host_us(SETS));
    run_us(TIMED);
    long before = peak_kib();
    printf(", \"run_us\": %.1f", run_us(atoi(arguments[2])));
    printf(", \"grown_kib\": %ld}\n", peak_kib() - before);
    model_free_session(session);
    model_free(model);
    return 0;
}
