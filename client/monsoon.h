/* libmonsoon: how a task trains a model that monsoon's servers hold.
 *
 * A task is one of the processes that a job starts. It connects, declares the model's tensors, and
 * then does whatever work it is handed:
 *
 *     monsoon_connect(&session);
 *     monsoon_declare(session, &(struct monsoon_tensor){"w", .count = n, .rate_scale = 1}, &w);
 *     monsoon_start(session, &(struct monsoon_plan){.end_iteration = 1000});
 *     while (monsoon_next(session, &work, 60000) == MONSOON_OK && work.kind != MONSOON_END) {
 *         if (work.kind == MONSOON_LOAD) initialise(monsoon_weights(session, w));
 *         if (work.kind == MONSOON_CUT) save(monsoon_weights(session, w));
 *         if (work.kind == MONSOON_TICKET) {
 *             float *gradient = monsoon_gradient(session, w);
 *             differentiate(work.ticket, monsoon_weights(session, w), gradient);
 *             monsoon_push(session, w, &(struct monsoon_step){.rate = 0.1f, .gradient_scale = 1});
 *         }
 *         monsoon_finish(session, NULL);
 *     }
 *     monsoon_close(session);
 *
 * Caveats:
 * - Any work may be handed out again, here or to another task, and the servers count each ticket
 *   once. Let the ticket alone decide which samples are read, and keep nothing between pieces of
 *   work that matters to the result: then a task may die at any moment.
 * - Use a session from one thread at a time, and not across fork. It has a thread of its own for
 *   heartbeats, so a long computation is not taken for a death.
 * - The library never prints or exits. A call returns a code, and monsoon_error gives the cause.
 *   After MONSOON_ETIMEOUT, make the same call again to go on waiting.
 */
#ifndef MONSOON_H
#define MONSOON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MONSOON_API __attribute__((visibility("default")))

enum monsoon_code {
    MONSOON_OK = 0,
    MONSOON_EINVAL,     /* a wrong argument, or a call out of order */
    MONSOON_ENOMEM,     /* the model does not fit */
    MONSOON_EIO,        /* the system refused */
    MONSOON_ETIMEOUT,   /* monsoon_error says what is still awaited */
    MONSOON_ECLUSTER,   /* the job has failed, or this task is no longer part of it */
    MONSOON_EWITHDRAWN, /* the work at hand no longer counts: go on to monsoon_next */
};

struct monsoon_session;

/* Joins the job named by the environment that a worker gives its tasks. Does not wait. `*out` is
 * set even on failure, for monsoon_error, and must be closed. */
MONSOON_API int monsoon_connect(struct monsoon_session **out);

/* Delivers pending notes and results, waiting two seconds at most. Accepts NULL. */
MONSOON_API void monsoon_close(struct monsoon_session *session);

/* One line on the last failure. Valid until the next call. */
MONSOON_API const char *monsoon_error(const struct monsoon_session *session);

/* How the servers change a tensor. */
enum monsoon_rule {
    MONSOON_LEARNED, /* by the optimizer */
    MONSOON_FROZEN,  /* not at all; its gradient is ignored */
    MONSOON_RUNNING, /* to `keep * value + pushed`, once a ticket: for running statistics */
    MONSOON_SHARED,  /* to what is pushed; in sync mode, to the mean of the round's pushes */
};

struct monsoon_tensor {
    const char *name; /* for messages */
    uint64_t count;   /* of float32 values */
    enum monsoon_rule rule;
    float rate_scale;  /* multiplies the step's rate */
    float decay_scale; /* multiplies the step's decays */
    float keep;
};

/* Tensors are numbered from 0 as they are declared; `tensor` may be NULL. Every task must declare
 * the same tensors and plan, or the job fails. */
MONSOON_API int monsoon_declare(struct monsoon_session *session,
                                const struct monsoon_tensor *declaration, size_t *tensor);

enum monsoon_method {
    /* With Caffe's arithmetic, for tensors. Their numbers are the step's own. */
    MONSOON_CAFFE_SGD,
    MONSOON_CAFFE_NESTEROV,
    MONSOON_CAFFE_ADAGRAD,
    MONSOON_CAFFE_RMSPROP,
    MONSOON_CAFFE_ADADELTA,
    MONSOON_CAFFE_ADAM,
    /* With PyTorch's arithmetic. Their numbers come from a group. Beside each are a tensor's arrays
     * of state, by PyTorch's names; `step` has the tensor's count of updates in every value. */
    MONSOON_SGD,          /* none; for tables too */
    MONSOON_MOMENTUM_SGD, /* momentum_buffer */
    MONSOON_ADAGRAD,      /* sum, step; for tables too */
    MONSOON_RMSPROP,      /* square_avg */
    MONSOON_FULL_RMSPROP, /* square_avg, momentum_buffer, grad_avg: if centered or with momentum */
    MONSOON_ADAM,         /* exp_avg, exp_avg_sq, step; AdamW too; for tables too */
    MONSOON_AMSGRAD,      /* exp_avg, exp_avg_sq, max_exp_avg_sq, step */
    /* For tables alone. */
    MONSOON_ROW_ADAGRAD, /* one sum for a whole row */
    MONSOON_FTRL,
};

/* How a table's rows begin. The seed and the id alone fix the values. */
enum monsoon_initializer {
    MONSOON_CONSTANT, /* the scale itself */
    MONSOON_UNIFORM,  /* between minus and plus the scale */
    MONSOON_NORMAL,   /* with the scale as standard deviation */
};

/* The arrays of state that a method keeps for each tensor: from 0 to 4. */
MONSOON_API size_t monsoon_state_count(enum monsoon_method method);

/* How the gradients of learned tensors travel. Weights are float32 throughout. */
enum monsoon_codec {
    MONSOON_F32,
    MONSOON_BF16,
    /* Blocks of 64 values: a float32 scale, then 64 signed bytes to be multiplied by it. In async
     * mode, what rounding loses is added to the task's next gradient. */
    MONSOON_INT8,
};

struct monsoon_plan {
    enum monsoon_method method;
    enum monsoon_codec codec;
    uint64_t first_iteration; /* above 0 to resume */
    uint64_t end_iteration;
    /* There is a cut at each multiple of each period (0 means none), and one at the end. */
    const uint64_t *cut_periods;
    size_t cut_period_count;
    bool cut_at_start;
    /* If not NULL, one of the job's tasks keeps a TensorBoard event file here, of all their results
     * and scores. A failure to write it is noted in the job's log, and the job goes on. */
    const char *events_folder;
};

/* Ends the declarations and makes the arrays below. Does not wait. */
MONSOON_API int monsoon_start(struct monsoon_session *session, const struct monsoon_plan *plan);

/* A tensor's arrays, or NULL before monsoon_start. They are 64-byte aligned, start as zeros and
 * stay in place until monsoon_close. Servers on this host use them directly, so touch them only
 * between monsoon_next and monsoon_finish, and not after the tensor's monsoon_push. Write the
 * weights only in a MONSOON_LOAD. */
MONSOON_API float *monsoon_weights(struct monsoon_session *session, size_t tensor);
MONSOON_API float *monsoon_gradient(struct monsoon_session *session, size_t tensor);

enum monsoon_work_kind {
    MONSOON_LOAD,   /* write the first weights, and the optimizer's state if resuming */
    MONSOON_TICKET, /* compute a gradient of the weights, and push it */
    MONSOON_CUT,    /* test or save the weights: they hold exactly the tickets before `iteration` */
    MONSOON_END,    /* the job is done */
};

struct monsoon_totals {
    uint64_t tickets;
    uint64_t samples;
    uint64_t refused_tickets; /* done again because they were too stale */
    double seconds;           /* from the first lease to the latest finished ticket */
    double mean_staleness;
    uint64_t max_staleness;
};

struct monsoon_work {
    enum monsoon_work_kind kind;
    uint64_t iteration;
    /* In async mode, the iteration. In sync mode, iteration * workers plus a place in the round. */
    uint64_t ticket;
    bool has_upcoming_ticket; /* a hint, for reading ahead */
    uint64_t upcoming_ticket;
    bool is_last_cut;             /* before end_iteration if the job was told to stop */
    bool is_save_requested;       /* `monsoon save` asked for this cut: write a snapshot */
    struct monsoon_totals totals; /* the job's so far; for a cut */
    /* After the loss of a server, the arrays have new pages at the old addresses. This matters only
     * to a device that has pinned them, and must do so again. */
    bool were_arrays_renewed;
};

/* Waits until the servers have taken the previous work, there is more, and its weights are here. */
MONSOON_API int monsoon_next(struct monsoon_session *session, struct monsoon_work *work,
                             int timeout_ms);

struct monsoon_step {
    float rate;
    float momentum;     /* SGD, Nesterov, Adam */
    float square_decay; /* of the running squares: RMSProp, AdaDelta, Adam */
    float epsilon;
    float l2_decay, l1_decay;
    /* If above 0, the whole gradient (in sync mode, the round's sum) is first cut to this norm. */
    float clip_norm;
    float gradient_scale; /* comes next; sync mode also divides by the number of workers */
};

/* Says that a tensor's gradient is complete and its weights may be replaced. Does not wait: the
 * transfer overlaps the rest of the computation. Give a ticket's pushes the same step. A gradient
 * with NaN or infinity is never applied; it fails the job. */
MONSOON_API int monsoon_push(struct monsoon_session *session, size_t tensor,
                             const struct monsoon_step *step);

/* For a device that encodes gradients itself: it writes whole blocks of 64 values (zeros past the
 * tensor's end) to this 4-byte aligned array, and pushes with this call. In async mode it must
 * also clip them itself. A running tensor is always plain float32. */
MONSOON_API void *monsoon_encoded_gradient(struct monsoon_session *session, size_t tensor);
MONSOON_API int monsoon_push_encoded(struct monsoon_session *session, size_t tensor,
                                     const struct monsoon_step *step);

struct monsoon_result {
    uint64_t samples;
    float loss;
    /* Of the time since monsoon_next, the part spent waiting for samples. The dashboard shows the
     * rest as computation, and the time within monsoon_push and monsoon_next as the network's. */
    double data_seconds;
};

/* In a cut, for the dashboard and TensorBoard: a test's result (32 at most are kept), and where the
 * model was saved. They count once the cut is finished. */
MONSOON_API int monsoon_score(struct monsoon_session *session, const char *name, float value);
MONSOON_API int monsoon_saved(struct monsoon_session *session, const char *path);

/* Ends the current work without waiting. For a ticket, every tensor that is not frozen must have
 * been pushed. `result`, for a ticket's statistics, may be NULL. */
MONSOON_API int monsoon_finish(struct monsoon_session *session,
                               const struct monsoon_result *result);

/* One array of a tensor's optimizer state, until the next monsoon_next: to write in a MONSOON_LOAD,
 * or to read in a MONSOON_CUT after monsoon_pull_state. NULL at other times, or out of memory.
 * Where the servers keep a momentum for each worker, this is their mean. */
MONSOON_API float *monsoon_state(struct monsoon_session *session, size_t tensor, size_t index);

/* Returns MONSOON_EWITHDRAWN if the job has rolled back, or another task has done the cut. */
MONSOON_API int monsoon_pull_state(struct monsoon_session *session, int timeout_ms);

struct monsoon_job {
    uint32_t rank, workers, servers;
    uint32_t local_servers; /* those that share this task's memory */
    bool is_sync;
    uint64_t staleness_bound;
    /* What the servers do to keep asynchronous training stable; zeros where they do not. */
    bool momentum_per_worker;
    uint64_t warm_up_iterations;
    float spike_limit; /* a gradient's norm is held to this multiple of its running mean */
};

/* Known once monsoon_next has returned work. */
MONSOON_API int monsoon_job(struct monsoon_session *session, struct monsoon_job *job);

/* Adds a line to the job's log. */
MONSOON_API int monsoon_note(struct monsoon_session *session, const char *line);

/* Fails the whole job, with this reason. Close the session next. */
MONSOON_API int monsoon_abort(struct monsoon_session *session, const char *reason);

#ifdef __cplusplus
}
#endif

#endif
