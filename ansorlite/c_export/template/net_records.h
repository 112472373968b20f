/* The records in which net_plan.h describes the plan.
 *
 * All that changes between calls is in the frame, an array of numbers: first the address of each
 * input, output and alternating state and of what passes between phases, and then each formula of
 * the sizes. Kernels load the first few from a table on the GPU, and take any others by value.
 */
#ifndef NET_RECORDS_H
#define NET_RECORDS_H

#include "net.h"

enum { NONE = -1 };

typedef struct {
    const char *name;
    int64_t low, high;
} symbol_record;

typedef struct {
    int extents[NET_MOST_DIMS]; /* Positions in the frame. */
    int symbols[NET_MOST_DIMS]; /* The symbol that a dimension is, or NONE. */
} shape_record;

typedef struct {
    shape_record shape;
    shape_record room; /* The same, but for the extents that only a run can give. */
    int reading; /* The symbol that an input's one element is, or NONE. */
    int is_used; /* Whether a kernel touches it. */
} tensor_record;

typedef struct {
    const char *name;
    int rank;
    shape_record before, after;
    /* A dimension starts with that size, or with the size of a dimension of an input. */
    struct {
        int64_t size;
        int input, axis;
    } start[NET_MOST_DIMS];
    /* In the session's memory. A cache has one buffer, which is updated in place. Other state has
     * two that take turns, and their addresses go to `position` and the next in the frame. */
    size_t offset, bytes;
    int position;
} state_record;

/* It holds if the frame's number is from `low` to `high`. */
typedef struct {
    int position;
    int64_t low, high;
} condition_record;

/* The frame's number must not be negative. */
typedef struct {
    int position;
    int phase; /* That after which it is checked, or NONE to check it before the first. */
    const char *complaint;
} guard_record;

typedef struct {
    size_t offset; /* In net.kernels; unused unless `is_shipped`. */
    int is_shipped;
    unsigned threads, shared_bytes, parts;
} kernel_record;

/* A number: `offset` itself, the frame's number at that position, or that far into some memory. */
typedef struct {
    enum { CONSTANT, FRAME, WEIGHTS, SESSION, FLAGS } base;
    uint64_t offset;
} operand;

/* A TMA descriptor. Its dimensions are listed from the innermost, which has no stride. */
enum { MOST_DIMENSIONS = 5 };
typedef struct {
    uint32_t rank;
    operand extents[MOST_DIMENSIONS];
    uint64_t stride_bytes[MOST_DIMENSIONS - 1];
    uint32_t box[MOST_DIMENSIONS];
    int type, swizzle;
} descriptor_record;

typedef struct {
    operand value;
    int descriptor; /* If it is not NONE, that descriptor is passed, for the address `value`. */
} parameter_record;

/* Some consecutive entries of another table. */
typedef struct {
    int first, count;
} span;

typedef struct {
    int phase;
    span conditions;
} bucket_record;

/* A plan is cut into phases where the host must look at a result. Most need none. */
typedef struct {
    span presets; /* What holds if the branch that is taken does not write it. */
    span counts;  /* The sizes that it computes. */
    span carried; /* If there are any, it is a loop, which runs while the first is not 0. */
} phase_record;

/* A buffer of one integer. */
typedef struct {
    int position;
    size_t bytes;
    int is_signed;
} scalar_record;

typedef struct {
    scalar_record scalar;
    int64_t value;
} preset_record;

typedef struct {
    scalar_record scalar;
    int symbol;
} count_record;

/* What passes between phases lies in the session's memory. A loop's result has two buffers. */
typedef struct {
    int position;
    size_t offset, bytes;
} kept_record;

typedef struct {
    scalar_record before;
    int after; /* Its number among the kept. */
} carried_record;

/* An output or a state is copied from its kept buffer at the end. All three are positions. */
typedef struct {
    int to, from, bytes;
} delivery_record;

typedef struct {
    int kernel;
    int bucket; /* It runs if all of that bucket's conditions hold. */
    operand tiles;
    span parameters;
    span waits;      /* With graph branches, the launches that it follows. */
    int track;
    int is_overlapped; /* Programmatic dependent launch. */
    int is_capped;     /* An occupancy cap. */
} launch_record;

typedef struct {
    const char *name;
    size_t bytes;
    uint32_t crc32;
} file_record;

/* Division rounds down. A divisor is 0 only in a formula that no running launch uses. */
static inline int64_t quotient(int64_t a, int64_t b) { return b > 0 ? a / b - (a % b < 0) : 0; }
static inline int64_t modulo(int64_t a, int64_t b) { return a - quotient(a, b) * b; }

/* The grid for the top of a bucket, made smaller while most of a large one would be idle. */
static inline int64_t shrunk_grid(int64_t needed, int64_t tiles, int64_t least, int64_t step) {
    while (tiles > least && tiles / step > needed) tiles /= step;
    return tiles;
}

#endif
