/* Carries out a `test` or `features` command, or this process's part of one. Shares reach whoever
 * joins them through pipes on one host, and through the job's hand-off folder on a cluster. */

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/caffe/inference_flags.h"
#include "cli/commands.h"
#include "cli/interrupt.h"
#include "cli/progress.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "lib/storage/spool.h"
#include "lib/storage/store.h"
#include "lib/storage/url.h"
#include "proto/message.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/engine/inference/relay.h"
#include "worker/runner/isolation/view.h"

/* Child processes that each run every Nth batch of a `test` or `features` command. One that is
 * killed is started again at the batch that it owes. */

enum { TRIES_PER_BATCH = 3, PIPE_BYTES = 1 << 20 };

struct member {
    pid_t pid;
    FILE *results;
};

struct children {
    const struct mn_inference_flags *flags;
    uint32_t size;
    struct member *members; /* NULL if there are no children */
};

static int start_member(struct children *children, uint64_t batch, struct mn_error *err) {
    uint32_t rank = (uint32_t)(batch % children->size);
    struct member *member = &children->members[rank];
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return mn_fail_errno(err, "cannot make a pipe");
    fcntl(ends[1], F_SETFD, 0);
    fcntl(ends[1], F_SETPIPE_SZ, PIPE_BYTES);
    member->results = fdopen(ends[0], "r");
    if (!member->results) {
        mn_error_set_errno(err, "cannot read a pipe");
        close(ends[1]);
        return MN_EIO;
    }

    struct mn_words variables = {0}, arguments = {0};
    mn_words_format(&variables, "MONSOON_RANK=%" PRIu32, rank);
    mn_words_format(&variables, "MONSOON_LOCAL_RANK=%" PRIu32, rank);
    mn_words_format(&variables, "MONSOON_WORKERS=%" PRIu32, children->size);
    mn_words_add(&arguments, "monsoon");
    mn_words_add(&arguments, mn_inference_kind_names[children->flags->kind]);
    for (size_t i = 0; i < children->flags->words.count; i++)
        mn_words_add(&arguments, children->flags->words.items[i]);
    mn_words_add(&arguments, "--part=share");
    mn_words_format(&arguments, "--relay-fd=%d", ends[1]);
    mn_words_format(&arguments, "--first-batch=%" PRIu64, batch);
    struct mn_process_spec spec = {.orphan_signal = SIGKILL};
    int code = mn_words_start(spec, &arguments, &variables, &member->pid, err);
    close(ends[1]);
    return code;
}

/* Returns the status with which it ended. */
static int stop_member(struct member *member) {
    int status = 0;
    if (member->pid) {
        kill(member->pid, SIGKILL);
        waitpid(member->pid, &status, 0);
    }
    if (member->results) fclose(member->results);
    *member = (struct member){0};
    return status;
}

/* Take each batch in turn. Free the result with mn_message_free. */
static int children_take(struct children *children, uint64_t batch, Mn__BatchResult **out,
                         struct mn_error *err) {
    uint32_t rank = (uint32_t)(batch % children->size);
    for (int tries = 1;; tries++) {
        int code = mn_relay_read(children->members[rank].results, batch, out, err);
        if (code != MN_EIO || mn_was_interrupted()) return code;
        int status = stop_member(&children->members[rank]);
        const char *how = WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "it exited";
        if (tries == TRIES_PER_BATCH)
            return mn_fail(err, MN_EIO, "worker %" PRIu32 " keeps dying at batch %" PRIu64 " (%s)",
                           rank, batch, how);
        mn_log("worker %" PRIu32 " was lost (%s); starting it again", rank, how);
        MN_TRY(start_member(children, batch, err));
    }
}

struct run {
    struct mn_inference_flags flags;
    struct mn_inference_config config;
    struct mn_inference *inference;
    struct mn_collector *collector;
    struct mn_spool *spool; /* if --output is a URL */
    char *folder;           /* where the collector writes, or NULL */
    struct children children;
    FILE **share_files;
    size_t share_count;
    struct mn_progress *progress;
    uint64_t percent_reported;
};

static uint32_t number_from_environment(const char *name, int64_t least) {
    const char *text = getenv(name);
    int64_t number = least;
    if (text && !mn_parse_integer(text, &number)) number = least;
    return (uint32_t)MN_MIN(MN_MAX(number, least), MN_MAX_WORKERS);
}

static const char *handoff_folder(void) {
    const char *folder = getenv("MONSOON_HANDOFF");
    return folder ? folder : ".";
}

static char *share_path(const struct run *run, size_t rank) {
    return mn_format("%s/%s-share-%zu", handoff_folder(), mn_inference_kind_names[run->flags.kind],
                     rank);
}

static void show_progress(struct run *run, const Mn__BatchResult *result) {
    uint64_t percent = 100 * (result->batch + 1) / result->batch_count;
    if (mn_task_is_entered() && percent > run->percent_reported)
        mn_log("report:progress:%.2f", (double)percent / 100);
    run->percent_reported = percent;
    if (mn_task_is_entered() || run->flags.part != MN_PART_ALL) return;
    if (!run->progress) run->progress = mn_progress_new("batch", 0, result->batch_count);
    mn_progress_update(run->progress, result->batch + 1);
}

static int open_net(struct run *run, bool is_quiet, struct mn_error *err) {
    MN_TRY(mn_inference_flags_read(&run->flags, &run->config, err));
    run->config.is_quiet = is_quiet;
    if (mn_task_is_entered()) {
        run->config.sink_folder = run->flags.output_folder;
        MN_TRY(mn_net_check_reach(run->config.spec, err));
    }
    return mn_inference_open(&run->config, &run->inference, err);
}

/* How many of `workers` have a share of the batches. */
static uint32_t count_shares(const struct run *run, uint32_t workers) {
    const char *why = mn_inference_why_serial(run->inference);
    if (why && workers > 1 && !run->config.is_quiet) mn_log("using one worker, because %s", why);
    return why ? 1 : (uint32_t)MN_MIN(workers, mn_inference_batch_count(run->inference));
}

static int write_share(struct run *run, uint32_t rank, FILE *stream, struct mn_error *err) {
    MN_TRY(open_net(run, rank > 0 || run->flags.first_batch > 0, err));
    uint32_t shares = count_shares(run, number_from_environment("MONSOON_WORKERS", 1));
    for (uint64_t batch = MN_MAX(rank, (uint64_t)run->flags.first_batch);
         rank < shares && batch < mn_inference_batch_count(run->inference); batch += shares) {
        const Mn__BatchResult *result;
        MN_TRY(mn_inference_run(run->inference, batch, shares, &result, err));
        MN_TRY(mn_relay_write(stream, result, err));
        show_progress(run, result);
    }
    return MN_OK;
}

static int share_with_parent(struct run *run, uint32_t rank, struct mn_error *err) {
    FILE *stream = fdopen((int)run->flags.relay_fd, "w");
    if (!stream) return mn_fail_errno(err, "cannot write to the parent");
    int code = write_share(run, rank, stream, err);
    if (code != MN_OK)
        mn_relay_write(stream, &(Mn__BatchResult){MN_MESSAGE(batch_result), .failure = err->text},
                       &(struct mn_error){0});
    fclose(stream);
    return code == MN_OK ? MN_OK : MN_FAILURE_SHOWN;
}

static int run_share(struct run *run, struct mn_error *err) {
    uint32_t rank = number_from_environment("MONSOON_RANK", 0);
    if (run->flags.relay_fd >= 0) return share_with_parent(run, rank, err);
    struct mn_output output = {0};
    char *path = share_path(run, rank);
    int code = mn_output_open(&output, path, 0666, err);
    if (code == MN_OK) code = write_share(run, rank, output.stream, err);
    if (code == MN_OK) code = mn_output_commit(&output, err);
    mn_output_discard(&output);
    free(path);
    return code;
}

static int read_share(struct run *run, uint64_t batch, uint32_t shares, Mn__BatchResult **result,
                      struct mn_error *err) {
    if (batch % shares == run->share_count) {
        char *path = share_path(run, run->share_count);
        FILE *file = fopen(path, "re");
        if (!file) mn_error_set_errno(err, "cannot read %s", path);
        free(path);
        if (!file) return MN_EIO;
        MN_APPEND(run->share_files, run->share_count, file);
    }
    return mn_relay_read(run->share_files[batch % shares], batch, result, err);
}

static int collect(struct run *run, struct mn_error *err) {
    uint32_t shares = 1;
    for (uint64_t batch = 0, count = 1; batch < count && !mn_was_interrupted(); batch++) {
        Mn__BatchResult *received = NULL;
        const Mn__BatchResult *result = NULL;
        if (run->inference && !run->children.members) {
            MN_TRY(mn_inference_run(run->inference, batch, 1, &result, err));
        } else {
            MN_TRY(run->children.members ? children_take(&run->children, batch, &received, err)
                                         : read_share(run, batch, shares, &received, err));
            result = received;
        }
        if (batch == 0) count = result->batch_count, shares = result->shares;
        int code = run->collector->add(run->collector, result, err);
        show_progress(run, result);
        mn_message_free(received);
        MN_TRY(code);
    }
    return MN_OK;
}

static int start_computing(struct run *run, struct mn_error *err) {
    MN_TRY(open_net(run, false, err));
    MN_TRY(mn_inference_check_weights(run->inference, err));
    uint32_t shares = count_shares(run, (uint32_t)run->flags.workers);
    if (shares > 1)
        run->children =
            (struct children){&run->flags, shares, mn_alloc(shares, sizeof(struct member))};
    for (uint32_t rank = 0; rank < run->children.size; rank++)
        MN_TRY(start_member(&run->children, rank, err));
    if (shares > 1 || run->flags.workers == 1) return MN_OK;
    /* The one worker has the cores that were to be shared. */
    mn_inference_free(run->inference);
    run->config.device.threads = (int)run->flags.threads;
    return mn_inference_open(&run->config, &run->inference, err);
}

static int open_output(struct run *run, struct mn_error *err) {
    const char *output = run->flags.output_folder;
    bool is_remote = output && mn_url_is_remote(output);
    if (is_remote) MN_TRY(mn_store_check_writable(output, err));
    if (is_remote) MN_TRY(mn_spool_new(output, &run->spool, err));
    run->folder = is_remote ? mn_copy_text(mn_spool_folder(run->spool))
                  : output  ? mn_url_local_path(output)
                            : NULL;
    return MN_OK;
}

static int run_and_collect(struct run *run, struct mn_error *err) {
    const struct mn_inference_flags *flags = &run->flags;
    if (flags->kind == MN_FEATURES && !flags->output_folder)
        return mn_fail(err, MN_EUSAGE, "features needs --output DIR");
    if (flags->part == MN_PART_ALL) MN_TRY(start_computing(run, err));
    mn_catch_interrupts();
    MN_TRY(open_output(run, err));
    MN_TRY(flags->kind == MN_TEST
               ? mn_score_collector_new(flags->as_json, run->folder, &run->collector, err)
               : mn_feature_collector_new((enum mn_feature_format)flags->format, run->folder,
                                          &run->collector, err));
    int code = collect(run, err);
    mn_progress_free(run->progress);
    if (mn_was_interrupted()) return mn_fail(err, MN_EIO, "interrupted; nothing was written");
    if (code == MN_OK) code = run->collector->finish(run->collector, err);
    return code == MN_OK && run->spool ? mn_spool_send(run->spool, err) : code;
}

static int run_command(enum mn_inference_kind kind, const struct mn_usage *usage, int argc,
                       char **argv, struct mn_error *err) {
    struct run run = {0};
    int code = mn_inference_flags_parse(kind, usage, argc, argv, &run.flags, err);
    const char *task_output = mn_task_enter();
    char *trained_model = mn_format("%s/model.caffemodel", handoff_folder());
    if (task_output) run.flags.output_folder = task_output;
    if (run.flags.uses_trained_model) run.flags.weights_paths = trained_model;
    if (code == MN_OK)
        code = run.flags.part == MN_PART_SHARE ? run_share(&run, err) : run_and_collect(&run, err);
    if (run.collector) run.collector->free(run.collector);
    mn_spool_free(run.spool);
    free(run.folder);
    while (run.share_count) fclose(run.share_files[--run.share_count]);
    free(run.share_files);
    for (uint32_t rank = 0; rank < run.children.size; rank++)
        stop_member(&run.children.members[rank]);
    free(run.children.members);
    mn_inference_free(run.inference);
    mn_inference_flags_release(&run.flags);
    free(trained_model);
    return code;
}

int mn_command_test(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "test",
        .synopsis = "--model NET --weights FILE [FLAGS]",
        .about = "Runs a net's TEST phase, and prints the mean of each output.",
        .example = "monsoon test --model lenet.prototxt --weights lenet_iter_4000.caffemodel "
                   "--iterations 100",
    };
    return run_command(MN_TEST, &usage, argc, argv, err);
}

int mn_command_features(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "features",
        .synopsis = "--model NET --weights FILE --blobs A,B --output DIR [FLAGS]",
        .about = "Runs a net's TEST phase, and writes each blob to DIR/<blob>.<format>, in record "
                 "order.",
        .example = "monsoon features --model lenet.prototxt --weights lenet_iter_4000.caffemodel "
                   "--blobs f1,label --output features",
    };
    return run_command(MN_FEATURES, &usage, argc, argv, err);
}
