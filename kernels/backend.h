/* What a device must provide. A back end is handed a whole program, a flat list of ops over
 * buffers, prepares all of it at once, and then runs it any number of times. Nothing in a program
 * changes between steps: what does change is in struct mn_step, so that a back end can keep it in
 * device memory and replay a recorded step. */
#pragma once

#include "kernels/codec.h"
#include "kernels/device.h"
#include "kernels/op.h"

enum mn_buffer_kind {
    /* Lies at `arena_offset` in one block of `arena_bytes`. Buffers that are never live together
     * share space, so ops must run in order. Each step writes it before reading it. */
    MN_BUFFER_SCRATCH,
    MN_BUFFER_STATE,    /* zero before the first step, and kept from one step to the next */
    MN_BUFFER_CONSTANT, /* `host` holds it, unchanging */
    MN_BUFFER_INPUT,    /* each step brings it, as inputs[index] */
    MN_BUFFER_OUTPUT,   /* must be in `host` when the step returns */
    MN_BUFFER_WEIGHTS,  /* of parameter `index`; `host` holds new values for each step */
    /* Of parameter `index`. Ops always build this step's gradient from nothing, and may read it
     * back. MN_OP_GRADIENT_READY delivers it to `host`. */
    MN_BUFFER_GRADIENT,
};

struct mn_buffer {
    enum mn_buffer_kind kind;
    size_t bytes;        /* 0 if no op uses the buffer: skip it */
    size_t arena_offset; /* a multiple of MN_ARENA_ALIGNMENT */
    void *host;          /* ordinary or shared memory, at a fixed address */
    size_t index;
    float keep; /* of a gradient: see mn_step's `accumulate` */
    /* Of a gradient, on a back end that `encodes`: deliver it here instead of to `host`, in whole
     * blocks, as the program's `encoding` says. */
    void *encoded;
};

enum { MN_ARENA_ALIGNMENT = 256 };

struct mn_encoding {
    enum mn_codec codec;
    float clip_norm;    /* if above 0, the encoded gradients are first cut to this norm, together */
    bool carries_error; /* int8 only: what rounding loses is added to the next delivery */
};

struct mn_program {
    size_t op_count;
    struct mn_op *ops;
    size_t buffer_count; /* buffer 0 stands for "none" */
    struct mn_buffer *buffers;
    size_t arena_bytes;
    size_t input_count;
    const char *const *layer_names; /* for messages */
    struct mn_encoding encoding;
};

struct mn_step {
    uint64_t batch;            /* keys every random draw */
    const void *const *inputs; /* host memory, valid until `run` returns */
    /* Deliver each gradient as host = keep * host + new. The weights have not changed since the
     * last step, and neither have the gradients' host arrays. */
    bool accumulate;
    /* Hints, which spare a device a transfer. The next step will accumulate, and nothing reads the
     * gradients' host arrays before then; the weights have not changed since the last step. */
    bool is_partial, same_weights;
    /* Optional. A back end that copies its inputs may call this once, when it has done with them,
     * to get those of the batch that is likely to be next. Returns NULL if there are none. */
    const void *const *(*take_upcoming)(void *upcoming_context, uint64_t *batch);
    void *upcoming_context;
    /* Optional. Called on the calling thread for each MN_OP_GRADIENT_READY, in program order, once
     * the gradient is in its host array and the host's weights will not be read again. */
    void (*on_gradient)(void *context, size_t param);
    void *context;
    /* Only for a back end that is no GPU's. `may_run` is optional, and is asked before each op; the
     * step stops at the first false. A later step may go on from there, as its `first_op`, if no
     * other has run on the device. It first announces the gradients that were ready by then. */
    bool (*may_run)(void *gate, const struct mn_op *op);
    void *gate;
    size_t first_op;
    /* Optional, one for each op: the back end adds the time that the op took, and may run more
     * slowly to find it out. */
    double *op_seconds;
    /* Optional. A back end that queues the step adds the host's time to do so. */
    double *launch_seconds;
};

/* What a failed MN_OP_CHECK saw. If several fail, any one will do. */
struct mn_fault {
    const struct mn_op *op; /* NULL if there was none */
    float value;
};

struct mn_executable; /* each back end's own */

/* The start of each back end's own device struct. */
struct mn_device {
    const struct mn_backend *backend;
    char description[160];
    bool is_gpu;
    char why_no_gpu[320];    /* empty unless MN_DEVICE_AUTO looked for one in vain */
    bool gpu_would_not_open; /* though the host has one, and the module */
};

struct mn_backend {
    bool encodes; /* see mn_buffer */

    int (*open)(const struct mn_device_config *config, struct mn_device **out,
                struct mn_error *err);
    void (*close)(struct mn_device *device);

    /* Does all choosing, tuning and allocating. The program and its host arrays outlive the
     * executable; their contents may not be ready yet, and loading must not change them. Several
     * executables may live on a device and share host weights, but only one runs at a time. */
    int (*load)(struct mn_device *device, const struct mn_program *program,
                struct mn_executable **out, struct mn_error *err);
    void (*unload)(struct mn_executable *executable); /* accepts NULL */

    /* Runs one step to its end, allocating nothing. A fault is not an error: it is set in the
     * zeroed `*fault`, and the caller words the message. */
    int (*run)(struct mn_executable *executable, const struct mn_step *step, struct mn_fault *fault,
               struct mn_error *err);

    /* Optional, for profiles. Times by themselves the kernels that take a step's convolutions to a
     * library's type and layout and back. Call it between steps: it spoils what ops have written.
     */
    int (*time_conversions)(struct mn_executable *executable, double *seconds,
                            struct mn_error *err);
};

extern const struct mn_backend mn_cpu_backend;

/* Plain loops that define the right answer, for tests. */
extern const struct mn_backend mn_reference_backend;
