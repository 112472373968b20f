/* A network that ansorlite exported. It needs only the NVIDIA driver.
 *
 * Nothing here aborts or prints. A call that fails returns a status, leaves a message for
 * net_error(), leaks nothing, and leaves the session's state as it was.
 */
#ifndef NET_H
#define NET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { NET_INPUTS = @INPUTS@, NET_OUTPUTS = @OUTPUTS@, NET_MOST_DIMS = @MOST_DIMS@ };

typedef enum {
    NET_OK = 0,
    NET_BAD_ARGUMENT, /* A null, misaligned, overlapping or too short buffer. */
    NET_BAD_SIZE,     /* A shape that the network does not take, or a state that is full. */
    NET_BAD_INDEX,    /* A kernel was given an index outside its table. */
    NET_BAD_FILE,     /* A file is missing or damaged, or belongs to another export. */
    NET_WRONG_GPU,
    NET_NO_MEMORY,
    NET_DRIVER_ERROR
} net_status;

/* The kernels and weights on one GPU. Threads may share it. */
typedef struct net_model net_model;
/* Scratch memory and state. Its calls must not overlap, on the host or on the GPU: keep to one
 * stream, or order them yourself. Different sessions run side by side. */
typedef struct net_session net_session;

typedef struct {
    const char *name; /* NULL if the size is fixed. It may be a formula, such as "past + 1". */
    int64_t low, high;
} net_dimension;

typedef struct {
    const char *name;
    const char *type; /* As NumPy names it: "float32", "int64". */
    size_t element_bytes;
    int rank;
    net_dimension shape[NET_MOST_DIMS];
    /* Whether the host needs the input's one element, as `value`, to choose what runs. */
    int needs_value;
} net_info;

/* Contiguous and row-major, in the GPU's memory, at a multiple of 16 bytes. */
typedef struct {
    void *data;
    size_t bytes; /* The room at `data`. */
    int64_t shape[NET_MOST_DIMS];
    int64_t value; /* See `needs_value`. */
} net_tensor;

/* In the order in which net_run takes them; NULL past the last. State is not among them. */
const net_info *net_input(int number);
const net_info *net_output(int number);

/* `folder` holds net.kernels and net.weights, and `device` is the number of a GPU. */
net_status net_load(const char *folder, int device, net_model **model);
net_status net_create_session(net_model *model, net_session **session);

/* Sets the `shape` and `bytes` that each output of the next run would have. Needs no `data`.
 * A dimension that the inputs' values decide is given at its highest. */
net_status net_output_shapes(const net_session *session, const net_tensor *inputs,
                             net_tensor *outputs);
/* Queues a run on `stream`, a CUstream or cudaStream_t, and sets each output's `shape`.
 * Where values decide a size, a branch or a loop, it waits for the stream to learn them. A model
 * without those, state or noise can be captured in your own CUDA graph. */
net_status net_run(net_session *session, const net_tensor *inputs, net_tensor *outputs,
                   void *stream);
/* Waits for the stream and reports a bad index, which a later net_run would otherwise do. After
 * one, a session with state must be reset. */
net_status net_wait(net_session *session, void *stream);
/* Empties the state. */
void net_reset(net_session *session);
/* The seed of random operators in the next run. Each run moves it on, and a session starts at 1. */
void net_seed(net_session *session, uint32_t seed);

/* Both wait for the GPU, and take NULL. Free a model's sessions first. */
void net_free_session(net_session *session);
void net_free(net_model *model);

/* Why the last call that failed on this thread did. */
const char *net_error(void);

#ifdef __cplusplus
}
#endif
#endif
