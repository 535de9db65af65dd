#include "scheduler/daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/process.h"
#include "base/text.h"
#include "proto/channel.h"
#include "scheduler/core.h"

/* The state folder holds two cluster files: the members', and the scheduler's own, which has its
 * secret key and the address as it binds it. */
struct state {
    int lock_fd;
    char *own_path, *members_path;
    struct mn_cluster cluster;
};

static int open_state(const struct mn_scheduler_options *options, struct state *state,
                      struct mn_error *err) {
    MN_TRY(mn_make_writable_folder(options->state_folder, err));
    state->lock_fd = open(options->state_folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (state->lock_fd < 0) return mn_fail_errno(err, "cannot open %s", options->state_folder);
    if (flock(state->lock_fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return mn_fail(err, MN_EIO, "another scheduler is using %s", options->state_folder);

    struct mn_cluster *cluster = &state->cluster;
    *cluster = (struct mn_cluster){.scheduler_address = {"127.0.0.1", 0}};
    MN_TRY(access(state->own_path, F_OK) == 0 ? mn_cluster_read(state->own_path, cluster, err)
                                              : mn_cluster_make_keys(cluster, err));
    if (!*cluster->scheduler.secret_key)
        return mn_fail(err, MN_EINVAL, "%s lacks the scheduler's secret key", state->own_path);
    if (!options->listen) return MN_OK;
    int earlier_port = cluster->scheduler_address.port;
    MN_TRY(mn_address_parse(options->listen, &cluster->scheduler_address, err));
    if (cluster->scheduler_address.port == 0) cluster->scheduler_address.port = earlier_port;
    return MN_OK;
}

static int publish(const struct mn_scheduler_options *options, const struct state *state,
                   struct mn_error *err) {
    if (!options->is_temporary) MN_TRY(mn_cluster_write(state->own_path, &state->cluster, err));
    struct mn_cluster members = state->cluster;
    struct mn_address *address = &members.scheduler_address;
    members.scheduler.secret_key[0] = '\0';
    if (options->advertise)
        snprintf(address->host, sizeof address->host, "%s", options->advertise);
    else if (mn_address_is_any(address))
        mn_address_of_this_host(address);
    MN_TRY(mn_cluster_write(state->members_path, &members, err));
    if (!options->quiet)
        mn_log("listening on %s; the cluster file is %s",
               mn_address_text(&state->cluster.scheduler_address).text, state->members_path);
    return MN_OK;
}

static void serve(const struct mn_scheduler_options *options, struct mn_channel *channel,
                  int signals) {
    /* No scheduler uses a million serials a second, so the calendar is ahead of any earlier one. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t first_serial = (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
    struct mn_scheduler *scheduler =
        mn_scheduler_new(&(struct mn_scheduler_config){options->timeout_ms, first_serial});
    struct mn_outbox outbox = {0};
    struct mn_event event;
    while (!mn_channel_receive(channel, mn_scheduler_deadline_ms(scheduler), signals, &event)) {
        mn_scheduler_step(scheduler, &event, &outbox);
        mn_channel_send(channel, &outbox, !options->quiet);
    }
    mn_outbox_release(&outbox);
    mn_scheduler_free(scheduler);
}

int mn_scheduler_run(const struct mn_scheduler_options *options, struct mn_error *err) {
    int signals;
    MN_TRY(mn_signals_open(false, &signals, err));
    struct state state = {.lock_fd = -1,
                          .own_path = mn_format("%s/scheduler.json", options->state_folder),
                          .members_path = mn_format("%s/cluster.json", options->state_folder)};
    struct mn_channel *channel = NULL;
    int code = open_state(options, &state, err);
    if (code == MN_OK) code = mn_channel_new(&state.cluster, &channel, err);
    if (code == MN_OK)
        code = mn_channel_listen(channel, &state.cluster.scheduler_address,
                                 &state.cluster.scheduler, err);
    if (code == MN_OK) code = publish(options, &state, err);
    if (code == MN_OK) serve(options, channel, signals);

    if (options->is_temporary) {
        unlink(state.members_path);
        rmdir(options->state_folder);
    }
    mn_channel_free(channel);
    if (state.lock_fd >= 0) close(state.lock_fd);
    free(state.own_path);
    free(state.members_path);
    close(signals);
    return code;
}
