/* libmonsoon: how a program trains a model that monsoon's servers hold.
 *
 * A task is one of the processes that `monsoon run` or `monsoon submit` starts. It connects,
 * declares the model's tensors and tables, and then does whatever work it is handed:
 *
 *     monsoon_connect(&session);
 *     monsoon_declare(session, &(struct monsoon_tensor){.name = "w", .count = n}, &w);
 *     monsoon_start(session, &(struct monsoon_plan){.method = MONSOON_SGD, .end_iteration = 1000});
 *     struct monsoon_group group = {.rate = 0.1};
 *     struct monsoon_step step = {.groups = &group, .group_count = 1};
 *     while (monsoon_next(session, &work, MONSOON_FOREVER) == MONSOON_OK) {
 *         float *weights = monsoon_weights(session, w);
 *         if (work.kind == MONSOON_END) break;
 *         if (work.kind == MONSOON_LOAD) initialise(weights);
 *         if (work.kind == MONSOON_CUT) save(weights);
 *         if (work.kind == MONSOON_TICKET) {
 *             differentiate(work.ticket, weights, monsoon_gradient(session, w));
 *             monsoon_push_pull(session, w, &step);
 *         }
 *         monsoon_finish(session, NULL);
 *     }
 *     monsoon_close(session);
 *
 * There are two kinds of job.
 * - The ticket fixes the data, as above. Any work may be handed out again, here or to another task,
 *   and the servers count each ticket once. Keep nothing between pieces of work that matters to the
 *   result: then a task may die at any moment, and every batch is still learned exactly once.
 * - Each task has its own data (see struct monsoon_plan), and tickets only number the pushes. In
 *   sync mode a round has one ticket for each rank, and is the mean of those that took part; it
 *   waits for a rank that is busy elsewhere, but not for one that has left, has died or is at a
 *   barrier. In async mode nobody waits for anybody. If a task dies, its push under way is
 *   applied to all of the model or to none. A server that is lost is rebuilt from what the tasks
 *   hold, so that no step is lost with it.
 *
 * Caveats:
 * - Use a session from one thread at a time, and not across fork. It has a thread of its own for
 *   heartbeats, so a long computation is not taken for a death.
 * - The library never prints or exits. A call returns a code, and monsoon_error gives the cause.
 * - Only calls with a timeout wait. After MONSOON_ETIMEOUT, make the same call again to go on
 *   waiting. A timeout of 0 only polls.
 * - Zero a struct before filling it in. Later versions will give meanings to the `reserved` fields,
 *   with 0 for today's behaviour, so that built programs keep working.
 * - Pointers are borrowed for the call alone, unless it says otherwise.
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

#define MONSOON_FOREVER (-1) /* as a timeout */

/* Sessions */

/* ECLUSTER, EMISMATCH and ELOST end the session: later calls fail alike, and the arrays stay
 * readable until it is closed. So may ENOMEM, if it strikes in the middle of a change. */
enum monsoon_code {
    MONSOON_OK = 0,
    MONSOON_EINVAL,     /* a wrong argument, or a call out of order */
    MONSOON_ENOMEM,     /* this process has run out of memory */
    MONSOON_EIO,        /* the system refused */
    MONSOON_ETIMEOUT,   /* monsoon_error says what is still awaited */
    MONSOON_ECLUSTER,   /* the job has failed, or this task is no longer part of it */
    MONSOON_EWITHDRAWN, /* the work at hand no longer counts: finish it, and go on to the next */
    MONSOON_EMISMATCH,  /* tasks have declared different models, so the job has failed */
    /* The scheduler has been silent for $MONSOON_PATIENCE seconds, if that is set; or
     * the model is read after the end, and is lost with no replica or checkpoint. */
    MONSOON_ELOST,
};

struct monsoon_session;

/* Of the library that is loaded, such as "1.2.3". */
MONSOON_API const char *monsoon_version(void);

/* Whether the environment names a job, as it does for a task. */
MONSOON_API bool monsoon_has_job(void);

/* Joins that job. A task has one session in its life. `*out` is set even on failure, for
 * monsoon_error, and must be closed. */
MONSOON_API int monsoon_connect(struct monsoon_session **out);

/* Instead of that, starts a private cluster on this host, with a job whose only task is this
 * process. The cluster ends with the session or the process. `program` is the monsoon command; NULL
 * looks beside the library, then in $PATH. This takes a moment. Any number may be open at once. */
MONSOON_API int monsoon_embed(const char *program, struct monsoon_session **out);

/* Leaves, and frees the session and its arrays. It waits two seconds at most, beyond the time for
 * which the servers are busy taking its last push. Accepts NULL. */
MONSOON_API void monsoon_close(struct monsoon_session *session);

/* One line on the last failure. Valid until the next call. */
MONSOON_API const char *monsoon_error(const struct monsoon_session *session);

struct monsoon_job {
    /* Known from the start. A task's replacement has its rank. */
    uint32_t rank, workers;
    bool is_sync;
    /* The rest is zero until monsoon_next has returned work. */
    uint32_t servers;
    uint32_t local_servers; /* those that share this task's memory */
    uint64_t staleness_bound;
    /* What the servers do to keep asynchronous training stable; zeros where they do not. */
    bool momentum_per_worker; /* one momentum, which decays once in a push from each worker */
    uint64_t warm_up_iterations;
    float spike_limit; /* a gradient's norm is held to this multiple of its running mean */
    bool has_checkpoint;
    uint64_t checkpoint_iteration; /* of the latest that has any of the job's steps */
    /* As the scheduler last said, which is half a second ago at most. */
    uint64_t iteration;        /* all before it are done */
    uint32_t starting_workers; /* ranks whose task has been started, and has not asked for work */
    uint32_t missing_workers;  /* ranks that have lost their task, or never had one */
    /* In a job that calls monsoon_progress. */
    uint64_t stored_steps; /* those of the latest store */
    bool is_store_wanted;  /* a checkpoint is waiting for a newer one */
    /* The checkpoint that monsoon_checkpoint asked for has been neither written nor given up. */
    bool awaits_checkpoint;
    /* Changes when the arrays get new pages; see `were_arrays_renewed`. Within a piece of work,
     * that happens only in calls that wait. */
    uint16_t array_renewals;
    uint32_t era; /* changes when the servers go back to a checkpoint */
    /* The lowest rank that was at the job's latest barrier, or 0. A task that replaces it, or that
     * came too late for that barrier, is told the same. So one rank at a time can do the saving. */
    uint32_t main_rank;
};

MONSOON_API int monsoon_job(struct monsoon_session *session, struct monsoon_job *job);

/* Adds a line to the job's log. */
MONSOON_API int monsoon_note(struct monsoon_session *session, const char *line);

/* Fails the whole job, with this reason. Close the session next. */
MONSOON_API int monsoon_abort(struct monsoon_session *session, const char *reason);

/* Declaring the model. Every task must declare the same, in the same order. */

/* How the servers change a tensor. */
enum monsoon_rule {
    MONSOON_LEARNED, /* by the optimizer */
    MONSOON_FROZEN,  /* not at all; its gradient is ignored */
    MONSOON_RUNNING, /* to `keep * value + pushed`, once a ticket: for running statistics */
    MONSOON_SHARED,  /* to what is pushed; in sync mode, to the mean of the round's pushes */
    MONSOON_COPIED,  /* to the very bits that are pushed; in sync mode, by the round's lowest ticket
                      */
    MONSOON_SUMMED,  /* to the sum of the round's pushes, finite or not; it uses the codec */
};

/* A further entry for `monsoon export` to write, of a tensor's first bytes: a second name, or
 * values of another type that are kept there as bits. */
struct monsoon_entry {
    const char *name;
    const char *type; /* as safetensors names it, such as "F32", "BF16", "I64" or "BOOL" */
    const uint64_t *shape;
    size_t dimension_count;
};

struct monsoon_tensor {
    const char
        *name;      /* for messages and `monsoon export`, which omits any that begins with a dot */
    uint64_t count; /* of float32 values */
    enum monsoon_rule rule;
    float rate_scale;  /* Caffe's methods: multiplies the step's rate */
    float decay_scale; /* Caffe's methods: multiplies the step's decays */
    float keep;
    uint32_t group;        /* PyTorch's methods: which of a step's groups has its numbers */
    const uint64_t *shape; /* optional; tasks must agree, and it shows servers a matrix's rows */
    size_t dimension_count;
    /* 0, or an enum monsoon_method of PyTorch's to use instead of the plan's. The plan's must be
     * PyTorch's too, with at least as many arrays of state, and not SGD unless this is. This one
     * uses the first of the arrays. */
    uint64_t method;
    const struct monsoon_entry *entries; /* optional */
    size_t entry_count;
    uint64_t reserved[1];
};

/* Tensors are numbered from 0 as they are declared; `tensor` may be NULL. */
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
     * of state, by PyTorch's names; `step` has the tensor's count of updates in every value. A
     * momentum of SGD's that is all +0 has not started, so zeros that have begin with -0. */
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

/* The arrays of state that a method keeps for each tensor: from 0 to 4. */
MONSOON_API size_t monsoon_state_count(enum monsoon_method method);

/* How a table's rows begin. The seed and the id alone fix the values. */
enum monsoon_initializer {
    MONSOON_CONSTANT, /* the scale itself */
    MONSOON_UNIFORM,  /* between minus and plus the scale */
    MONSOON_NORMAL,   /* with the scale as standard deviation */
};

/* Which rows a table with `max_rows` deletes first. Only an update counts as a use of a row. */
enum monsoon_eviction {
    MONSOON_LRU, /* those that were updated longest ago */
    MONSOON_LFU, /* those that have had the fewest updates */
};

/* How the servers keep a table's weights. Calls give and take float32 either way, and the
 * optimizer's state is always float32. */
enum monsoon_precision {
    MONSOON_ROWS_F32,
    MONSOON_ROWS_BF16, /* each update is rounded stochastically, the same way in every run */
};

/* Rows of float32 values under any 64-bit ids. A row takes room on a server from its first push;
 * until then, pulls give its initial values. Only the rows that are named ever travel. Those that
 * a server has no memory for go to its disk, which changes no result. */
struct monsoon_table {
    const char *name;
    uint32_t width; /* values in a row */
    enum monsoon_method method;
    uint32_t group; /* which of a step's groups has its numbers */
    enum monsoon_initializer initializer;
    float initial_scale;
    uint64_t seed;              /* 0 for one that comes from the name, so that tables differ */
    float initial_state;        /* Adagrad's first sum, or FTRL's first n */
    uint32_t admit_count;       /* tickets that must push an id before it gets a row; 0 is 1 */
    uint64_t expiry_iterations; /* a row goes after so many without an update; 0 for never */
    uint64_t max_rows;          /* beyond which rows are evicted, and begin anew; 0 for no limit */
    enum monsoon_eviction eviction;
    enum monsoon_precision precision;
    bool has_exact_seed; /* even if that is 0 */
    uint64_t reserved[1];
};

/* Tables are numbered from 0 too, apart from tensors; `table` may be NULL. */
MONSOON_API int monsoon_declare_table(struct monsoon_session *session,
                                      const struct monsoon_table *declaration, size_t *table);

/* Fills `values[count, width]` with what these rows of the table begin as. It needs no session, so
 * MONSOON_EINVAL comes with no message. */
MONSOON_API int monsoon_initial_rows(const struct monsoon_table *table, const uint64_t *ids,
                                     size_t count, float *values);

/* How the gradients of learned tensors travel. The servers keep float32 weights. See also
 * `rounds_weights` in struct monsoon_plan. */
enum monsoon_codec {
    MONSOON_F32,
    MONSOON_BF16,
    /* Blocks of 64 values: a float32 scale, then 64 signed bytes to be multiplied by it. In async
     * mode, what rounding loses is added to the task's next gradient. */
    MONSOON_INT8,
    MONSOON_INT4, /* likewise with 4 bits a value; only with local steps */
};

/* As an end_iteration: the job goes on until its last task has exited. */
#define MONSOON_OPEN_END UINT64_MAX

struct monsoon_plan {
    enum monsoon_method method; /* for the tensors */
    enum monsoon_codec codec;
    uint64_t first_iteration; /* above 0 to resume */
    uint64_t end_iteration;   /* with own data, 0 is an open end too */
    /* There is a cut at each multiple of each period (0 means none), and one at the end. */
    const uint64_t *cut_periods;
    size_t cut_period_count;
    bool cut_at_start;
    /* If not NULL, one of the job's tasks keeps a TensorBoard event file here, of all their results
     * and scores. A failure to write it is noted in the job's log, and the job goes on. */
    const char *events_folder;
    bool has_own_data; /* see the top of this file */
    /* If not 0, the codec applies both ways: a ticket's learned and summed tensors may come
     * rounded. In sync mode they always do, so that all tasks have the same bits. Cuts and
     * monsoon_pull give exact values, so pull before a save or monsoon_store in a ticket. With own
     * data, learned tensors stay exact. Caffe's methods in async mode need not ask. */
    uint64_t rounds_weights;
    uint64_t reserved[3];
};

/* Ends the declarations and makes the arrays below. */
MONSOON_API int monsoon_start(struct monsoon_session *session, const struct monsoon_plan *plan);

/* A tensor's arrays, or NULL before monsoon_start. They are 64-byte aligned, start as zeros and
 * stay in place until monsoon_close. Servers on this host use them directly, so touch them only
 * between monsoon_next and monsoon_finish and before the tensor's push, or after the end. Write the
 * weights only in a MONSOON_LOAD, or for monsoon_store. */
MONSOON_API float *monsoon_weights(struct monsoon_session *session, size_t tensor);
MONSOON_API float *monsoon_gradient(struct monsoon_session *session, size_t tensor);

/* Work */

enum monsoon_work_kind {
    /* Write the first weights, and the optimizer's state if resuming. Rank 0 gets this, if it is
     * alive. It comes again only if servers are lost before any task has pushed. */
    MONSOON_LOAD,
    MONSOON_TICKET, /* compute a gradient of the weights, and push it */
    MONSOON_CUT,    /* test or save the weights: they hold exactly the tickets before `iteration` */
    MONSOON_END,    /* the job is done; monsoon_pull brings its final weights */
    /* Only with local steps, and not to be finished: the job needs this task's steps before it can
     * go on. Call monsoon_exchange with MONSOON_SEND, and then ask for work again. */
    MONSOON_EXCHANGE,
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
    bool has_upcoming_ticket; /* a hint, for reading ahead; monsoon_upcoming gives more */
    uint64_t upcoming_ticket;
    bool is_last_cut;       /* before end_iteration if the job was told to stop */
    bool is_save_requested; /* monsoon_save or `monsoon save` asked for it: write a snapshot */
    /* The job's so far: for a cut, and with own data for a ticket, where they lag a little. Tasks
     * are leased numbers ahead, so with own data in async mode only these count the pushes. */
    struct monsoon_totals totals;
    /* After the loss of a server, the arrays have new pages at the old addresses. This matters only
     * to a device that has pinned them, and must do so again. */
    bool were_arrays_renewed;
    bool confirms_early_start; /* this is monsoon_await_early's ticket, with the same weights */
    /* For a ticket in sync mode: how many gradients the round before it had. It is 0 if that is not
     * known, or if a failure let some of a gradient in and kept the rest out. */
    uint64_t round_tickets;
    uint64_t reserved[3];
};

/* Waits until the servers have taken the previous work, there is more, and its weights are here. */
MONSOON_API int monsoon_next(struct monsoon_session *session, struct monsoon_work *work,
                             int timeout_ms);

/* Lets a step begin when its first layers are back. Between monsoon_finish and monsoon_next, this
 * waits until one tensor has its weights for the likely next `*ticket`. That tensor's arrays may
 * then be used. MONSOON_EWITHDRAWN says to call monsoon_next now: all the weights are here, or the
 * next work is not known, or the job has its own data. Unless that call `confirms_early_start`,
 * what was computed is of no use. */
MONSOON_API int monsoon_await_early(struct monsoon_session *session, size_t tensor,
                                    uint64_t *ticket, int timeout_ms);

/* Gives the tickets that this task holds beyond the work at hand, in the order that it will get
 * them, and asks to be leased `capacity` of them (60 at most) from now on. There are fewer just
 * after asking, and before a cut. It is a forecast: a dead task's tickets come in between, and a
 * slow task's go to others. */
MONSOON_API int monsoon_upcoming(struct monsoon_session *session, uint64_t *tickets,
                                 size_t capacity, size_t *count);

struct monsoon_result {
    uint64_t samples;
    float loss; /* NaN if unknown */
    /* Of the time since monsoon_next, the part spent waiting for samples. The dashboard shows the
     * rest as computation, and the time within pushes and waits as the network's. */
    double data_seconds;
    uint64_t reserved[4];
};

/* Ends the work at hand. For a ticket, every tensor that is not frozen must have been pushed or
 * skipped. `result`, for a ticket's statistics, may be NULL. */
MONSOON_API int monsoon_finish(struct monsoon_session *session,
                               const struct monsoon_result *result);

/* Ends a ticket with no gradient, instead of any push and of monsoon_finish. The ticket is done,
 * changes nothing, and counts in no round's mean. */
MONSOON_API int monsoon_pass(struct monsoon_session *session);

/* Pushing and pulling */

/* The numbers of PyTorch's methods and of tables, for some of the tensors and tables. */
struct monsoon_group {
    double rate;         /* lr; FTRL's alpha */
    double momentum;     /* SGD's and RMSprop's; Adam's first beta */
    double square_decay; /* RMSprop's alpha; Adam's second beta */
    double epsilon;      /* eps; FTRL's beta */
    double l2_decay;     /* weight_decay; FTRL's L2 */
    double l1_decay;     /* FTRL's L1 */
    double dampening;
    double rate_decay; /* Adagrad's lr_decay */
    bool is_nesterov;
    bool decouples_decay; /* as in AdamW */
    bool is_centered;
    bool maximizes;
    uint64_t reserved[4];
};

/* How a ticket's gradient is applied. The step of a ticket's first push counts for all of them. */
struct monsoon_step {
    /* For Caffe's methods. */
    float rate;
    float momentum;     /* SGD, Nesterov, Adam */
    float square_decay; /* of the running squares: RMSProp, AdaDelta, Adam */
    float epsilon;
    float l2_decay, l1_decay;
    /* If above 0, the tensors' gradient (in sync mode, the round's sum) is first cut to this norm.
     */
    float clip_norm;
    float gradient_scale; /* comes next; 0 is 1. Sync mode also divides by the round's tickets. */
    /* For PyTorch's methods, and for tables. */
    const struct monsoon_group *groups;
    size_t group_count;
    uint64_t reserved[4];
};

/* Says that a tensor's gradient is complete. The transfer overlaps the rest of the computation. A
 * gradient with NaN or infinity is never applied; it fails the job.
 *
 * With monsoon_push_pull, fresh weights come back in the same round trip, and may replace the
 * tensor's at any moment. With monsoon_push they stay readable, and monsoon_next has to fetch new
 * ones. Use one of the two throughout a ticket. */
MONSOON_API int monsoon_push(struct monsoon_session *session, size_t tensor,
                             const struct monsoon_step *step);
MONSOON_API int monsoon_push_pull(struct monsoon_session *session, size_t tensor,
                                  const struct monsoon_step *step);

/* Says instead that the tensor has no gradient in this ticket. It and its state stay as they are,
 * unless another ticket of the round has one: then this counts as zeros in the mean. */
MONSOON_API int monsoon_skip(struct monsoon_session *session, size_t tensor);

/* For a device that encodes gradients itself: it writes whole blocks of 64 values (zeros past the
 * tensor's end) to this 4-byte aligned array, and pushes and pulls with this call. In async mode it
 * must also clip them itself. A running, shared or copied tensor is always plain float32. */
MONSOON_API void *monsoon_encoded_gradient(struct monsoon_session *session, size_t tensor);
MONSOON_API int monsoon_push_encoded(struct monsoon_session *session, size_t tensor,
                                     const struct monsoon_step *step);

/* Begins to fetch all the tensors' weights again: in a ticket before its first push, after the end,
 * or after leaving. In sync mode a ticket's weights are those of its round, so they do not change.
 * Leave them alone until the request has been waited for. */
MONSOON_API int monsoon_pull(struct monsoon_session *session, uint64_t *request);

/* Begins to fill `values[count, width]` with the rows of these ids, which may repeat. `values` must
 * last until the request has been waited for, or the session closed. Any number may be in flight,
 * at any time after monsoon_next has first returned work. They see all the tickets that this task
 * has finished; in a cut, or in a ticket in sync mode, exactly the iterations before it. */
MONSOON_API int monsoon_pull_rows(struct monsoon_session *session, size_t table,
                                  const uint64_t *ids, size_t count, float *values,
                                  uint64_t *request);

struct monsoon_lookup {
    size_t table;
    const uint64_t *ids;
    size_t count;
    float *values; /* [count, width] */
};

/* As monsoon_pull_rows for each of the lookups, under one request. They share one message to each
 * server, unless they outgrow it. */
MONSOON_API int monsoon_pull_tables(struct monsoon_session *session,
                                    const struct monsoon_lookup *lookups, size_t count,
                                    uint64_t *request);

/* Adds `gradients[count, width]` to the ticket. Those of a repeated id are summed, within a call
 * and over calls; they travel when the ticket is finished. A table may get no push at all. */
MONSOON_API int monsoon_push_rows(struct monsoon_session *session, size_t table,
                                  const uint64_t *ids, size_t count, const float *gradients,
                                  const struct monsoon_step *step);

/* Both at once: `values` get the rows as they are after this ticket (in sync mode, its round). So
 * wait for the request only after monsoon_finish. `values` may be `gradients`. */
MONSOON_API int monsoon_push_pull_rows(struct monsoon_session *session, size_t table,
                                       const uint64_t *ids, size_t count, const float *gradients,
                                       const struct monsoon_step *step, float *values,
                                       uint64_t *request);

/* What a framework needs to pull each row once, and to sum the gradients of its uses. With `n` ids
 * in all, the caller gives arrays of these lengths. */
struct monsoon_id_index {
    uint64_t *distinct;       /* [n]: each list's ids without repeats, list after list */
    int64_t *distinct_bounds; /* [lists + 1]: where each list's begin there, and the last's end */
    int64_t *places;          /* [n]: each id's place in `distinct` */
    int64_t *uses;            /* [n]: the ids' own places, ordered by those */
    int64_t *use_bounds;      /* [n + 1]: where each distinct id's begin in `uses` */
};

/* List `i` is from `ids[bounds[i]]` to before `ids[bounds[i + 1]]`, and `bounds[0]` is 0. Like
 * monsoon_initial_rows, it needs no session. */
MONSOON_API int monsoon_index_ids(const uint64_t *ids, const int64_t *bounds, size_t list_count,
                                  const struct monsoon_id_index *index);

#define MONSOON_EVERYTHING 0 /* all requests, and the servers' receipt of finished work */

/* Waits until a request is complete, and then forgets it. Where a request is handed out, NULL may
 * be given for it instead, by a caller that waits for everything. Only in a cut can the result be
 * MONSOON_EWITHDRAWN: other pulls ride out a rollback, and bring what the servers then have. */
MONSOON_API int monsoon_wait(struct monsoon_session *session, uint64_t request, int timeout_ms);

/* Local steps, for slow links
 *
 * Each task trains a copy of the tensors with an optimizer of its own. About once in `local_steps`
 * steps, the servers take the mean of the tasks' differences, and make a Nesterov step of it. The
 * model goes there and back in fragments, which take turns while the tasks train on:
 *
 *     monsoon_set_rounds(session, &(struct monsoon_rounds){.local_steps = 50, .start_steps = 500});
 *     monsoon_start(session, &plan);
 *     ...
 *     if (work.kind == MONSOON_EXCHANGE) exchange(MONSOON_SEND);
 *     if (work.kind == MONSOON_TICKET) {
 *         exchange(MONSOON_IF_DUE);   // calls monsoon_exchange, and does each turn
 *         step_own_copy(work.ticket);
 *         monsoon_stepped(session);
 *         monsoon_finish(session, NULL);
 *     }
 *
 * - No tensor is pushed, and the plan's method and the job's consistency do not count. Rows are
 *   pushed and pulled as in async mode. A tensor's one array of state is the outer momentum.
 * - A ticket is done once every fragment has brought it to the servers. If its task is lost first
 * it is handed out again, and so counts twice in the fragments that had it.
 * - The weights arrays have the servers' weights, to the bit whatever the codec. They change during
 *   any call and between calls, so read them only in a turn or a cut, or after an exchange that
 * sends.
 * - A barrier, a pull or a store needs such an exchange first. So does leaving, or steps are lost.
 */

struct monsoon_rounds {
    uint32_t local_steps;  /* each task's in a round, on average; 0 measures the links and steps */
    uint32_t ticket_steps; /* 0 is 1. A round has 1,536 tickets at most, over all the tasks. */
    /* For so many steps of each task, the job's first, every step is followed by a plain mean.
     * Tasks that train apart from random weights learn different things, which no mean can join. */
    uint64_t start_steps;
    /* The outer step's. A rate of 0 stands for 1, with the momentum of monsoon_outer_momentum. */
    float rate, momentum;
    /* The tasks' optimizer divides by the size of the gradient, as Adam does. The start then
     * stretches the mean to the length that a step on the mean gradient would have. */
    bool are_steps_normalized;
    /* Each task stops after exactly `local_steps`, for as long as any other takes, and gets the
     * mean of those that took steps. A rate of 0 then has no momentum. */
    bool waits_for_all;
    uint64_t reserved[4];
};

MONSOON_API float monsoon_outer_momentum(uint32_t workers);

/* The first call comes before monsoon_start, and gives the job local steps. Later ones change the
 * numbers, as to end the start early. */
MONSOON_API int monsoon_set_rounds(struct monsoon_session *session,
                                   const struct monsoon_rounds *rounds);

/* Says that the task's copy has had a step. */
MONSOON_API int monsoon_stepped(struct monsoon_session *session);

enum monsoon_urgency {
    MONSOON_IF_DUE,         /* waits only in the start, or for a fragment that is a round overdue */
    MONSOON_SEND,           /* until the servers have all this task's steps */
    MONSOON_SEND_AND_FETCH, /* and until it has their latest weights, even if it had no steps */
};

/* What to do with the task's copy of the tensors from `first_tensor` to before `end_tensor`. */
enum monsoon_turn_kind {
    MONSOON_TRAIN, /* nothing: the exchange is over */
    MONSOON_GIVE,  /* write each that has changed to its gradient array, and call monsoon_give */
    MONSOON_MERGE, /* add their gradient arrays to those that were given. For a copied tensor, take
                    * its weights array instead. */
    MONSOON_REPLACE, /* take their weights arrays */
};

struct monsoon_turn {
    enum monsoon_turn_kind kind;
    size_t first_tensor, end_tensor;
    uint32_t local_steps; /* in force now: 1 in the start */
    uint64_t reserved[4];
};

/* Call it between steps, and again after each turn until that is MONSOON_TRAIN. */
MONSOON_API int monsoon_exchange(struct monsoon_session *session, enum monsoon_urgency urgency,
                                 struct monsoon_turn *turn, int timeout_ms);

/* Of the tasks' values, a copied tensor gets the lowest rank's, and any other that is not learned
 * gets their mean. */
MONSOON_API int monsoon_give(struct monsoon_session *session, size_t tensor);

/* Working together */

/* Waits until every other live task has come to its barrier of the same number, or has left. With
 * own data, all that they pushed before it has then been applied. A replacement passes at once the
 * barriers that the job has passed, and is not waited for until it has caught up.
 *
 * A ticket at hand, with nothing pushed yet, is given back: call monsoon_next afterwards. */
MONSOON_API int monsoon_barrier(struct monsoon_session *session, int timeout_ms);

/* A barrier at which each task leaves some bytes for the others. */
struct monsoon_gathering {
    /* From 1, and above that of this task's last barrier. Of the numbers that tasks wait at, the
     * lowest is passed first, by those tasks alone. monsoon_barrier takes the next number. */
    uint64_t number;
    const void *data;
    size_t size;       /* at most MONSOON_GATHER_BYTES divided by the job's workers */
    bool keeps_ticket; /* the work at hand goes on afterwards, and the arrays stay as they are */
    uint64_t reserved[4];
};

#define MONSOON_GATHER_BYTES (4 << 20)

MONSOON_API int monsoon_gather(struct monsoon_session *session,
                               const struct monsoon_gathering *gathering, int timeout_ms);

/* What a rank left at the latest barrier, valid until the next; or NULL if it was not there. A task
 * that came after the job had passed the barrier gets NULL for all ranks, its own too. */
MONSOON_API const void *monsoon_gathered(struct monsoon_session *session, uint32_t rank,
                                         size_t *size);

/* Waits until this task's pushes have been taken, and with own data until a checkpoint has them.
 * It tells the others not to wait for this task again. A
 * ticket at hand is given back, as at a barrier. monsoon_next then gives MONSOON_END, and the model
 * can still be read. Exiting with status 0 is leaving too; being killed is not. */
MONSOON_API int monsoon_leave(struct monsoon_session *session, int timeout_ms);

/* Saving and loading */

/* For a job whose tasks take the steps themselves, and overwrite the servers' model now and then
 * with monsoon_store: says how many steps the model has had. Call it before the first store, and
 * after each step. Status and checkpoints then show these steps as the iteration, and no
 * checkpoint holds parts of two stores. */
MONSOON_API int monsoon_progress(struct monsoon_session *session, uint64_t steps);

/* Asks for a cut as soon as may be, as `monsoon save` does. Some task gets it as work, with
 * `is_save_requested`, and the servers write a checkpoint that includes it; see struct monsoon_job.
 */
MONSOON_API int monsoon_save(struct monsoon_session *session);

/* Asks for a checkpoint of what the servers have, with no cut, so no ticket has to be done first.
 * See `awaits_checkpoint` in struct monsoon_job. */
MONSOON_API int monsoon_checkpoint(struct monsoon_session *session);

/* In a cut, for the dashboard and TensorBoard: a test's result (32 at most are kept), and where the
 * model was saved. They count once the cut is finished. */
MONSOON_API int monsoon_score(struct monsoon_session *session, const char *name, float value);
MONSOON_API int monsoon_saved(struct monsoon_session *session, const char *path);

/* Outside a cut: adds up to 32 figures to the same charts, at the job's present iteration. */
MONSOON_API int monsoon_log(struct monsoon_session *session, const char *const *names,
                            const float *values, size_t count);

/* One array of a tensor's optimizer state, until the next monsoon_next: to read after
 * monsoon_pull_state, or to write in a MONSOON_LOAD or for monsoon_store. It is zeros until then.
 * With `momentum_per_worker`, SGD's or Adam's first array stands for that momentum. NULL on
 * failure. */
MONSOON_API float *monsoon_state(struct monsoon_session *session, size_t tensor, size_t index);

/* This call, monsoon_read_rows and monsoon_export_table read the model in a cut, which gives
 * MONSOON_EWITHDRAWN if the job rolls back or another task does the cut. They also work wherever
 * monsoon_pull does; but there, what other tasks push meanwhile may show in part. */
MONSOON_API int monsoon_pull_state(struct monsoon_session *session, int timeout_ms);

/* In a ticket before its first push: gives the servers the weights in the arrays, and the state if
 * monsoon_state has been called in this ticket. Unless it `overwrites`, servers that have begun to
 * train ignore it, so that a replacement which starts from the top does no harm. The arrays then
 * hold what the servers have. */
MONSOON_API int monsoon_store(struct monsoon_session *session, bool overwrites, int timeout_ms);

/* In a ticket before its first push, in async mode and with no codec: adds these tensors' gradient
 * arrays to their weights, once and as they are. Unlike a store, it undoes no step that another
 * task takes meanwhile. `tensors` are in rising order. The weights arrays do not change. */
MONSOON_API int monsoon_add(struct monsoon_session *session, const size_t *tensors, size_t count,
                            int timeout_ms);

/* The floats of a table's row: its width, or with the optimizer's state, which follows the weights:
 * Adagrad's sums, row-wise Adagrad's one sum, Adam's exp_avg and exp_avg_sq, or FTRL's z and n.
 * 0 if there is no such table. */
MONSOON_API size_t monsoon_row_size(struct monsoon_session *session, size_t table, bool with_state);

/* Sets rows to `values[count, monsoon_row_size]`, in a MONSOON_LOAD or wherever monsoon_store may
 * be called. Servers that have begun to train ignore it. */
MONSOON_API int monsoon_store_rows(struct monsoon_session *session, size_t table,
                                   const uint64_t *ids, size_t count, const float *values,
                                   bool with_state, int timeout_ms);

struct monsoon_rows {
    size_t count;
    const uint64_t *ids;
    const float *values; /* [count, monsoon_row_size] */
    uint64_t reserved[4];
};

/* Gives the next page of a table's rows, in no order, until the next call. A page of no rows is the
 * last. Reading begins again after that, with other arguments, and with new work. */
MONSOON_API int monsoon_read_rows(struct monsoon_session *session, size_t table, bool with_state,
                                  struct monsoon_rows *page, int timeout_ms);

/* Writes or reads a whole table as PREFIX.ids.npy (uint64[n]), PREFIX.values.npy (float32[n,
 * width]) and perhaps PREFIX.state.npy, a page at a time. Importing is as monsoon_store_rows. */
MONSOON_API int monsoon_export_table(struct monsoon_session *session, size_t table,
                                     const char *prefix, bool with_state, int timeout_ms);
MONSOON_API int monsoon_import_table(struct monsoon_session *session, size_t table,
                                     const char *prefix, int timeout_ms);

/* Reading a model from outside its job
 *
 * Any process with a cluster file can read a running or ended job of that file's holder; with a
 * read-only credential, the jobs that it was issued for. It needs a route to the servers. Reading
 * makes no row, and the job does not wait for it.
 *
 *     monsoon_reader_open("cluster.json", 7, &reader);
 *     monsoon_reader_rows(reader, "items", ids, count, values, 64, 5000);
 *     monsoon_reader_close(reader);
 *
 * A call gives values that the servers held while it ran. It waits while the job is starting or
 * recovering, and while an ended job's checkpoint is loaded. A wrong name or size is
 * MONSOON_EINVAL; a job that is absent, is someone else's or has kept no model is MONSOON_ECLUSTER.
 * Neither ends the reader. Use a reader from one thread at a time, and not across fork. */
struct monsoon_reader;

/* With NULL for the file, it takes the one that the monsoon command would. Nobody is called yet.
 * `*out` is set even on failure, for monsoon_reader_error, and must be closed. */
MONSOON_API int monsoon_reader_open(const char *cluster_file, uint64_t job,
                                    struct monsoon_reader **out);
MONSOON_API void monsoon_reader_close(struct monsoon_reader *reader);
MONSOON_API const char *monsoon_reader_error(const struct monsoon_reader *reader);

/* The arrays last until the reader is closed. */
struct monsoon_model {
    const struct monsoon_entry *tensors; /* as `monsoon export` would write them */
    size_t tensor_count;
    const struct monsoon_entry *tables; /* each has the shape of one row */
    size_t table_count;
    uint64_t iteration;
    bool has_ended; /* so the model will not change */
    uint64_t reserved[4];
};

MONSOON_API int monsoon_reader_model(struct monsoon_reader *reader, struct monsoon_model *model,
                                     int timeout_ms);

/* Fills `values[count, width]`. Ids may repeat, and one with no row gives its initial values. */
MONSOON_API int monsoon_reader_rows(struct monsoon_reader *reader, const char *table,
                                    const uint64_t *ids, size_t count, float *values, size_t width,
                                    int timeout_ms);

/* `bytes` is the size of the whole tensor. While a job trains, a step may show in only a part. */
MONSOON_API int monsoon_reader_tensor(struct monsoon_reader *reader, const char *name, void *values,
                                      size_t bytes, int timeout_ms);

/* A page of changes, to be applied to a copy of the table in this order. It lasts until the
 * reader's next call. */
struct monsoon_changes {
    bool is_reset; /* forget all rows first: this is the start, or the job has gone back */
    size_t count;
    const uint64_t *ids;
    const float *values; /* [count, width] */
    size_t removed_count;
    const uint64_t *removed_ids; /* they have expired, or were evicted */
    const char *cursor;          /* for the next call; any later reader of the job takes it too */
    bool is_complete;            /* the copy has caught up, so pause before the next call */
    bool is_last;                /* and the job has ended */
    uint64_t reserved[4];
};

/* Gives what has changed after the page with that cursor; with NULL, from an empty table on. No
 * change is missed, but a row may come again. A reader keeps one place in each table, so two copies
 * of one table need two readers. */
MONSOON_API int monsoon_reader_changes(struct monsoon_reader *reader, const char *table,
                                       const char *cursor, struct monsoon_changes *page,
                                       int timeout_ms);

/* Goes on with the reader's last call, if that gave MONSOON_ETIMEOUT. Its arrays and struct must
 * still be there. Any other call gives that one up. */
MONSOON_API int monsoon_reader_wait(struct monsoon_reader *reader, int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif
