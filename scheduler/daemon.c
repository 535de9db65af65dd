#include "scheduler/daemon.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/process.h"
#include "lib/transport/channel.h"
#include "scheduler/artifacts/artifacts.h"
#include "scheduler/artifacts/records.h"
#include "scheduler/core.h"
#include "scheduler/file_sizes.h"
#include "scheduler/secrets.h"
#include "scheduler/store.h"

enum { LOOK_MS = 1000 };

/* The state folder holds the store, and two cluster files: the members', and the scheduler's own,
 * which has its secret key and the address as it binds it. */
struct state {
    int lock_fd;
    struct mn_path own_path, members_path;
    struct mn_cluster cluster;
    struct mn_address named_address; /* as the keys have it */
    struct mn_store *store;
    struct mn_secrets secrets;
};

static int open_keys(const struct mn_scheduler_options *options, struct state *state,
                     struct mn_error *err) {
    struct mn_cluster *cluster = &state->cluster;
    const char *path = options->keys_path ? options->keys_path : state->own_path.text;
    *cluster = (struct mn_cluster){.scheduler_address = {"127.0.0.1", 0}};
    MN_TRY(options->keys_path || access(path, F_OK) == 0 ? mn_cluster_read(path, cluster, err)
                                                         : mn_cluster_make_keys(cluster, err));
    cluster->path[0] = '\0'; /* we say where we are, not the file */
    if (!*cluster->scheduler.secret_key)
        return mn_fail(err, MN_EINVAL, "%s lacks the scheduler's secret key%s", path,
                       options->keys_path ? "; give the scheduler.json of `monsoon keys`" : "");
    bool lacks_token = options->trusts_network && !*cluster->tensor_token;
    if (options->keys_path && lacks_token)
        return mn_fail(err, MN_EINVAL, "%s was not made by `monsoon keys --trusted-network`", path);
    if (!options->keys_path && !options->trusts_network) cluster->tensor_token[0] = '\0';
    return lacks_token ? mn_cluster_make_token(cluster, err) : MN_OK;
}

static int open_state(const struct mn_scheduler_options *options, struct state *state,
                      struct mn_error *err) {
    MN_TRY(mn_lock_folder(options->state_folder, &state->lock_fd, err));
    MN_TRY(mn_store_open(options->state_folder, !options->is_temporary, &state->store, err));
    MN_TRY(open_keys(options, state, err));
    struct mn_address *address = &state->cluster.scheduler_address;
    state->named_address = *address;
    if (!options->listen) return MN_OK;
    MN_TRY(mn_address_parse(options->listen, address, err));
    if (address->port == 0) address->port = state->named_address.port;
    return MN_OK;
}

static int publish(const struct mn_scheduler_options *options, const struct state *state,
                   struct mn_error *err) {
    if (!options->keys_path) MN_TRY(mn_cluster_write(state->own_path.text, &state->cluster, err));
    struct mn_cluster members = state->cluster;
    struct mn_address *address = &members.scheduler_address;
    members.scheduler.secret_key[0] = '\0';
    if (options->advertise)
        snprintf(address->host, sizeof address->host, "%s", options->advertise);
    else if (options->keys_path)
        *address = state->named_address;
    else if (mn_address_is_any(address))
        mn_address_of_this_host(address);
    MN_TRY(mn_cluster_write(state->members_path.text, &members, err));
    if (!options->quiet)
        mn_log("listening on %s; the cluster file is %s",
               mn_address_text(&state->cluster.scheduler_address).text, state->members_path.text);
    return MN_OK;
}

static int load_record(void *scheduler, uint64_t key, const uint8_t *record, size_t bytes,
                       struct mn_error *err) {
    return mn_scheduler_load(scheduler, key, record, bytes, err);
}

static const uint8_t *read_record(void *state, uint64_t job, size_t *bytes) {
    return mn_store_get(((struct state *)state)->store, job, bytes);
}

static int read_secrets(void *state, uint64_t job, const uint8_t **spec, size_t *bytes,
                        struct mn_error *err) {
    return mn_secrets_get(&((struct state *)state)->secrets, job, spec, bytes, err);
}

static bool is_open(void *scheduler, uint64_t job) {
    bool has_ended;
    return mn_scheduler_find_spec(scheduler, job, &has_ended) && !has_ended;
}

static const char *find_person(void *scheduler, const char *public_key) {
    return mn_scheduler_key_holder(scheduler, public_key);
}

static uint64_t list_job(void *scheduler, size_t index) {
    return mn_scheduler_active_job(scheduler, index);
}

/* What the loop works with. */
struct shell {
    const struct mn_scheduler_options *options;
    struct state *state;
    struct mn_channel *channel;
    int signals;
    struct mn_scheduler *scheduler;
    struct mn_artifacts *artifacts;
    int64_t next_look_ms; /* at the disk */
    bool is_full, is_stopping;
};

static void take_signal(struct shell *shell) {
    int number = mn_signals_next(shell->signals);
    shell->is_stopping |= number && !(number == SIGTERM && shell->options->ignores_sigterm);
}

/* New jobs are refused while there is still room for the open ones to end. */
static void look_at_disk(struct shell *shell, const struct mn_event *event) {
    const Mn__Envelope *message = event->message;
    bool is_submission = message && message->body_case == MN__ENVELOPE__BODY_REQUEST &&
                         message->request->body_case == MN__REQUEST__BODY_SUBMIT;
    if (!is_submission && event->now_ms < shell->next_look_ms) return;
    shell->next_look_ms = event->now_ms + LOOK_MS;
    size_t bytes = mn_scheduler_spare_bytes(shell->scheduler);
    if (is_submission) bytes += 2 * mn__job_spec__get_packed_size(message->request->submit);
    struct mn_error err;
    uint64_t job = 0;
    bool has_fault = mn_store_make_room(shell->state->store, bytes, &err) != MN_OK ||
                     mn_artifacts_check(shell->artifacts, &job, &err) != MN_OK;
    bool is_full = has_fault && !job;
    if (is_full && !shell->is_full) mn_log("taking no new jobs: %s", err.text);
    if (shell->is_full && !is_full) mn_log("taking new jobs again");
    shell->is_full = is_full;
    mn_scheduler_set_fault(shell->scheduler,
                           (struct mn_disk_fault){has_fault ? err.text : NULL, .job = job});
}

/* To nodes and tasks this is a scheduler that is away, which they wait for. */
static void answer_questions(struct shell *shell, int64_t until_ms) {
    struct mn_outbox outbox = {0};
    for (struct mn_event event = {0}; !shell->is_stopping && event.now_ms < until_ms;) {
        if (mn_channel_receive(shell->channel, until_ms, shell->signals, &event))
            take_signal(shell);
        mn_scheduler_step(shell->scheduler, &event, &outbox);
        mn_channel_send(shell->channel, &outbox, false);
    }
    mn_outbox_release(&outbox);
}

/* Tries until it succeeds, so that nobody is told what the disk lacks. A NULL record is deleted. */
static int store(struct shell *shell, uint64_t key, const uint8_t *record, size_t bytes,
                 struct mn_error *err) {
    struct state *state = shell->state;
    for (bool is_first = true;; is_first = false) {
        int code = key != MN_REGISTRY_KEY && (key & MN_SECRETS_KEY)
                       ? mn_secrets_put(&state->secrets, key - MN_SECRETS_KEY, record, bytes, err)
                       : mn_store_put(state->store, key, record, bytes, err);
        if (code != MN_EIO) {
            if (!is_first) mn_scheduler_set_fault(shell->scheduler, (struct mn_disk_fault){0});
            return code;
        }
        if (is_first) mn_log("all jobs wait until this can be written: %s", err->text);
        mn_scheduler_set_fault(shell->scheduler,
                               (struct mn_disk_fault){err->text, .is_stalled = true});
        answer_questions(shell, mn_now_ms() + LOOK_MS);
        if (shell->is_stopping) return code;
    }
}

static int store_changes(struct shell *shell, struct mn_error *err) {
    uint64_t key;
    size_t bytes;
    int code = MN_OK;
    for (uint8_t *record;
         code == MN_OK && (record = mn_scheduler_next_record(shell->scheduler, &key, &bytes));
         free(record))
        code = store(shell, key, record, bytes, err);
    return code;
}

static int serve(const struct mn_scheduler_options *options, struct state *state,
                 struct mn_channel *channel, int signals, struct mn_error *err) {
    struct mn_address here;
    mn_address_of_this_host(&here);
    struct mn_address_text address = mn_address_text(&state->cluster.scheduler_address);
    struct mn_scheduler_config config = {here.host,
                                         address.text,
                                         (uint32_t)getpid(),
                                         mn_now_ms(),
                                         options->timeout_ms,
                                         .epoch_ms = mn_wall_clock_ms() - mn_now_ms(),
                                         .patience_ms = 1000 * options->patience_s,
                                         .kept_jobs = (size_t)options->kept_jobs,
                                         .kept_bytes = options->kept_bytes,
                                         .cancels_open_jobs = options->cancels_open_jobs,
                                         .read_record = read_record,
                                         .read_secrets = read_secrets,
                                         .reader_context = state,
                                         .cluster = &state->cluster};
    MN_TRY(mn_store_reserve_serials(state->store, &config.first_serial, err));
    struct mn_dashboard *dashboard;
    MN_TRY(mn_dashboard_open(
        &(struct mn_dashboard_config){options->dashboard, options->state_folder, options->advertise,
                                      &state->cluster, options->quiet},
        &config, &dashboard, err));
    struct mn_scheduler *scheduler = mn_scheduler_new(&config);
    mn_channel_admit_people(channel, find_person, scheduler);
    mn_channel_admit_jobs(channel, list_job, scheduler);
    int code = mn_store_read_all(state->store, load_record, scheduler, err);
    if (code == MN_OK) mn_secrets_sweep(&state->secrets, is_open, scheduler);
    struct mn_artifacts *artifacts = NULL;
    struct mn_artifacts_config keeping = {options->state_folder, !options->is_temporary,
                                          options->log_limit_bytes, signals};
    if (code == MN_OK) code = mn_artifacts_open(&keeping, scheduler, &artifacts, err);
    if (code == MN_OK) code = publish(options, state, err);

    struct shell shell = {options, state, channel, signals, scheduler, .artifacts = artifacts};
    struct mn_file_sizes *sizes = mn_file_sizes_new(options->state_folder);
    struct mn_outbox outbox = {0};
    struct mn_event event;
    while (code == MN_OK) {
        if (mn_channel_receive(channel, mn_scheduler_deadline_ms(scheduler),
                               mn_artifacts_descriptor(artifacts), &event)) {
            take_signal(&shell);
            if (shell.is_stopping) break;
            mn_artifacts_collect(artifacts, &outbox);
        }
        mn_file_sizes_observe(sizes, &event);
        if (mn_artifacts_take(artifacts, &event, &outbox))
            event = (struct mn_event){.now_ms = event.now_ms};
        look_at_disk(&shell, &event);
        mn_scheduler_step(scheduler, &event, &outbox);
        code = store_changes(&shell, err);
        for (struct mn_news news; code == MN_OK && mn_scheduler_next_news(scheduler, &news);) {
            if (news.kind == MN_NEWS_ENDED) mn_secrets_remove(&state->secrets, news.job);
            if (news.kind == MN_NEWS_FORGOTTEN) code = store(&shell, news.job, NULL, 0, err);
            mn_file_sizes_hear(sizes, &news, event.now_ms);
            mn_artifacts_hear(artifacts, &news);
            mn_dashboard_hear(dashboard, &news);
        }
        if (code == MN_OK) mn_channel_send(channel, &outbox, !options->quiet);
        mn_dashboard_tend(dashboard, event.now_ms);
        mn_file_sizes_tend(sizes, scheduler, event.now_ms);
    }
    mn_file_sizes_free(sizes);
    mn_dashboard_close(dashboard);
    mn_outbox_release(&outbox);
    mn_artifacts_close(artifacts);
    mn_scheduler_free(scheduler);
    return code;
}

int mn_scheduler_run(const struct mn_scheduler_options *options, struct mn_error *err) {
    int signals;
    MN_TRY(mn_signals_open(false, &signals, err));
    struct state state = {.lock_fd = -1,
                          .secrets.state_folder = options->state_folder,
                          .own_path = mn_path("%s/scheduler.json", options->state_folder),
                          .members_path = mn_path("%s/cluster.json", options->state_folder)};
    struct mn_channel *channel = NULL;
    int code = open_state(options, &state, err);
    if (code == MN_OK) code = mn_channel_new(&state.cluster, &channel, err);
    if (code == MN_OK)
        code = mn_channel_listen(channel, &state.cluster.scheduler_address, MN_LISTEN_AS_SCHEDULER,
                                 err);
    if (code == MN_OK) code = serve(options, &state, channel, signals, err);

    mn_store_close(state.store);
    free(state.secrets.contents);
    mn_channel_free(channel);
    if (state.lock_fd >= 0) close(state.lock_fd);
    close(signals);
    return code;
}
