/* Times an export named `model` on the calls in a file, and prints JSON.
 *
 * Arguments: the export's folder, the file of calls, a file for their outputs, and how many runs.
 * The calls are a count, and then each input of each as its shape, its size in bytes and its bytes.
 * Outputs are written in the same way. The session is reset before the first call of each round.
 */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "model.h"
#include "model_driver.h"

enum { MOST_CALLS = 256, MOST_TIMED = 512 };

static driver cuda;
static model_session *session;
static model_tensor inputs[MOST_CALLS][MODEL_INPUTS], outputs[MOST_CALLS][MODEL_OUTPUTS];

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

static void check(int status) {
    if (status) exit(fprintf(stderr, "status %d: %s\n", status, model_error()) > 0);
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static device_address allocate(model_tensor *tensor) {
    device_address address;
    check(cuda.cuMemAlloc(&address, tensor->bytes + 16));
    tensor->data = (void *)(uintptr_t)address;
    return address;
}

static int64_t read_number(FILE *file) {
    int64_t number;
    check(fread(&number, sizeof number, 1, file) != 1);
    return number;
}

static void read_call(int call, FILE *file) {
    for (int n = 0; n < MODEL_INPUTS; n++) {
        model_tensor *x = &inputs[call][n];
        for (int dim = 0; dim < model_input(n)->rank; dim++) x->shape[dim] = read_number(file);
        void *bytes = malloc((x->bytes = (size_t)read_number(file)) + 1);
        check(!bytes || fread(bytes, 1, x->bytes, file) != x->bytes);
        check(cuda.cuMemcpyHtoD(allocate(x), bytes, x->bytes));
        free(bytes);
    }
    check(model_output_shapes(session, inputs[call], outputs[call]));
    for (int n = 0; n < MODEL_OUTPUTS; n++) allocate(&outputs[call][n]);
}

static void write_outputs(int call, FILE *file) {
    for (int n = 0; n < MODEL_OUTPUTS; n++) {
        const model_tensor *y = &outputs[call][n];
        size_t rank = (size_t)model_output(n)->rank, size = model_output(n)->element_bytes;
        for (size_t dim = 0; dim < rank; dim++) size *= (size_t)y->shape[dim];
        void *bytes = malloc(size + 1);
        check(!bytes || (size && cuda.cuMemcpyDtoH(bytes, (uintptr_t)y->data, size)));
        fwrite(y->shape, sizeof *y->shape, rank, file);
        fwrite(&size, sizeof size, 1, file);
        fwrite(bytes, 1, size, file);
        free(bytes);
    }
}

static void run(int call) {
    if (!call) model_reset(session);
    check(model_run(session, inputs[call], outputs[call], NULL));
}

/* The median of runs that each find the GPU idle, taking the first so many calls in turn. */
static double host_us(int calls, int runs) {
    double times[MOST_TIMED];
    for (int n = 0; n < runs; n++) {
        check(model_wait(session, NULL));
        double began = now_us();
        run(n % calls);
        times[n] = now_us() - began;
    }
    qsort(times, (size_t)runs, sizeof *times, ascending);
    return times[runs / 2];
}

static double run_us(int calls, int runs) {
    check(model_wait(session, NULL));
    double began = now_us();
    for (int n = 0; n < runs; n++) run(n % calls);
    check(model_wait(session, NULL));
    return (now_us() - began) / runs;
}

static long resident_kib(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    check(!file || fscanf(file, "%*d %ld", &pages) != 1 || fclose(file));
    return pages * sysconf(_SC_PAGESIZE) / 1024;
}

/* Of the whole GPU, so nothing else may be using it. */
static long free_on_gpu_kib(void) {
    size_t unused, total;
    int (*ask)(size_t *, size_t *);
    void *symbol = dlsym(dlopen(MODEL_DRIVER_LIBRARY, RTLD_NOW), "cuMemGetInfo_v2");
    memcpy(&ask, &symbol, sizeof symbol);
    check(!symbol || ask(&unused, &total));
    return (long)(unused / 1024);
}

int main(int count, char **arguments) {
    handle context;
    model_model *model;
    check(count != 5 || open_driver(&cuda) || cuda.cuInit(0));
    check(cuda.cuDevicePrimaryCtxRetain(&context, 0) || cuda.cuCtxPushCurrent(context));
    FILE *given = fopen(arguments[2], "rb"), *results = fopen(arguments[3], "wb");
    check(!given || !results);
    int calls = (int)read_number(given), runs = atoi(arguments[4]);
    int timed = runs < MOST_TIMED ? runs : MOST_TIMED;
    check(calls > MOST_CALLS || runs < 1);

    double began = now_us();
    check(model_load(arguments[1], 0, &model) || model_create_session(model, &session));
    for (int call = 0; call < calls; call++) {
        read_call(call, given);
        run(call);
        check(model_wait(session, NULL));
        if (!call) printf("{\"first_answer_s\": %.3f", (now_us() - began) / 1e6);
        write_outputs(call, results);
    }
    check(fclose(given) || fclose(results));
    printf(", \"host_us\": %.1f", host_us(1, timed));
    printf(", \"host_us_moving\": %.1f", host_us(calls, timed));
    run_us(calls, timed);
    long on_host = resident_kib(), on_gpu = free_on_gpu_kib();
    printf(", \"run_us\": %.1f", run_us(calls, runs));
    printf(", \"grown_kib\": %ld", resident_kib() - on_host);
    printf(", \"grown_on_gpu_kib\": %ld}\n", on_gpu - free_on_gpu_kib());
    model_free_session(session);
    model_free(model);
    return fflush(stdout);
}
