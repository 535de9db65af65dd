#include "server/daemon.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>
#include <xxhash.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/process.h"
#include "lib/node/gauge.h"
#include "lib/transport/channel.h"
#include "server/checkpoints/part_store.h"
#include "server/core.h"
#include "server/turn_threads.h"

struct shell {
    const struct mn_server_options *options;
    struct mn_channel *channel;
    struct mn_address address;
    int signals, lock_fd;
    int wake_fd; /* readable on a signal, or a finished disk request or turn */
    struct mn_part_store *store;
    struct mn_turn_threads *turns;
    struct mn_part_name *found_parts;
    size_t found_part_count;
    struct mn_gauge *gauge;
};

static int listen_and_advertise(const struct mn_server_options *options, struct mn_channel *channel,
                                struct mn_address *address, struct mn_error *err) {
    const struct mn_address *scheduler = &options->cluster->scheduler_address;
    *address = (struct mn_address){0};
    MN_TRY(options->listen ? mn_address_parse(options->listen, address, err)
                           : mn_address_facing(scheduler, address, err));
    MN_TRY(mn_channel_listen(channel, address, MN_LISTEN_AS_SERVER, err));
    if (options->advertise)
        snprintf(address->host, sizeof address->host, "%s", options->advertise);
    else if (mn_address_is_any(address))
        MN_TRY(mn_address_facing(scheduler, address, err));
    return MN_OK;
}

/* Job numbers start again in a new cluster, so each cluster's parts have a folder of their own. */
static int open_store(struct shell *shell, struct mn_error *err) {
    const struct mn_server_options *options = shell->options;
    MN_TRY(mn_lock_folder(options->state_folder, &shell->lock_fd, err));
    const char *key = options->cluster->scheduler.public_key;
    struct mn_path folder = mn_path("%s/checkpoints-%016" PRIx64, options->state_folder,
                                    (uint64_t)XXH3_64bits(key, strlen(key)));
    return mn_part_store_open(folder.text, &shell->store, &shell->found_parts,
                              &shell->found_part_count, err);
}

static int wake_on(const struct shell *shell, int fd, struct mn_error *err) {
    if (epoll_ctl(shell->wake_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}) == 0)
        return MN_OK;
    return mn_fail_errno(err, "cannot watch a descriptor");
}

static int open_shell(struct shell *shell, struct mn_error *err) {
    MN_TRY(mn_signals_open(false, &shell->signals, err));
    shell->gauge = mn_gauge_new(false);
    shell->wake_fd = epoll_create1(EPOLL_CLOEXEC);
    MN_TRY(wake_on(shell, shell->signals, err));
    if (shell->options->state_folder) {
        MN_TRY(open_store(shell, err));
        MN_TRY(wake_on(shell, mn_part_store_fd(shell->store), err));
        MN_TRY(mn_turn_threads_new(&shell->turns, err));
        MN_TRY(wake_on(shell, mn_turn_threads_fd(shell->turns), err));
    }
    MN_TRY(mn_channel_new(shell->options->cluster, &shell->channel, err));
    return listen_and_advertise(shell->options, shell->channel, &shell->address, err);
}

static uint64_t list_job(void *server, size_t index) {
    return mn_server_job(server, index);
}

/* Pushes that have come together are taken together, so that their updates can use the cores. */
static void step_and_send(struct shell *shell, struct mn_server *server, struct mn_event event,
                          struct mn_outbox *outbox) {
    struct mn_event events[MN_MOST_EVENTS] = {event};
    size_t count = 1;
    while (count < MN_MOST_EVENTS && mn_event_is_network_push(&events[count - 1]) &&
           mn_channel_receive_more(shell->channel, &events[count]))
        events[count++].now_ms = event.now_ms;
    for (size_t done = 0; done < count;) {
        done += mn_server_step_several(server, events + done, count - done, outbox);
        mn_channel_send(shell->channel, outbox, !shell->options->quiet);
    }
}

static int loop(struct shell *shell, struct mn_server *server, struct mn_error *err) {
    struct mn_lifecycle *lifecycle = shell->options->lifecycle;
    int code = MN_OK;
    bool logs = !shell->options->quiet;
    struct mn_outbox outbox = {.takes_loans = true};
    for (;;) {
        struct mn_event event;
        struct mn_disk_request *request;
        struct mn_turn *turn;
        bool is_woken = mn_channel_receive(shell->channel, mn_server_deadline_ms(server),
                                           shell->wake_fd, &event);
        if (is_woken &&
            mn_lifecycle_should_stop(lifecycle, shell->signals, mn_channel_id(shell->channel)))
            break;
        if ((code = mn_lifecycle_observe(lifecycle, &event, err)) != MN_OK) break;
        while (is_woken && shell->store && (request = mn_part_store_collect(shell->store)))
            mn_server_disk_request_done(server, request, &outbox);
        while (is_woken && shell->turns && (turn = mn_turn_threads_collect(shell->turns)))
            mn_server_turn_done(server, turn, &outbox);
        mn_gauge_update(shell->gauge, event.now_ms);
        step_and_send(shell, server, event, &outbox);
        char *complaint = mn_channel_take_complaint(shell->channel);
        if (complaint && logs) mn_log("%s", complaint);
        free(complaint);
        while ((request = mn_server_next_disk_request(server)))
            mn_part_store_submit(shell->store, request);
        while ((turn = mn_server_next_turn(server))) mn_turn_threads_submit(shell->turns, turn);
    }
    mn_server_leave(server, mn_now_ms(), &outbox);
    mn_channel_send(shell->channel, &outbox, logs);
    mn_outbox_release(&outbox);
    return code;
}

static int serve(struct shell *shell, struct mn_error *err) {
    const struct mn_server_options *options = shell->options;
    struct mn_address here;
    mn_address_of_this_host(&here);
    struct mn_address_text advertised = mn_address_text(&shell->address);
    struct mn_update_threads *threads = mn_update_threads_new();
    struct mn_server *server = mn_server_new(&(struct mn_server_config){
        .membership = {.host = here.host,
                       .pid = (uint32_t)getpid(),
                       .scheduler_address = options->lifecycle->scheduler.text,
                       .usage = mn_gauge_usage(shell->gauge)},
        .node = mn_channel_id(shell->channel),
        .address = advertised.text,
        .memory_bytes = options->memory_bytes,
        .open_region = mn_region_open,
        .threads = threads,
        .has_disk = shell->store != NULL,
        .found_parts = shell->found_parts,
        .found_part_count = shell->found_part_count,
        .spill_folder = options->state_folder,
        .row_memory_bytes = options->row_memory_bytes,
    });
    if (!options->quiet)
        mn_log("listening on %s%s", advertised.text,
               shell->store ? ""
                            : "; with no --state, it keeps no checkpoints, and all rows in memory");
    mn_channel_admit_jobs(shell->channel, list_job, server);
    mn_flush_subnormals();
    int code = loop(shell, server, err);
    mn_turn_threads_free(shell->turns);
    shell->turns = NULL;
    mn_server_free(server);
    mn_update_threads_free(threads);
    return code;
}

int mn_server_run(const struct mn_server_options *options, struct mn_error *err) {
    struct shell shell = {options, .signals = -1, .lock_fd = -1, .wake_fd = -1};
    int code = open_shell(&shell, err);
    if (code == MN_OK) code = serve(&shell, err);
    mn_channel_free(shell.channel);
    mn_turn_threads_free(shell.turns);
    mn_part_store_close(shell.store);
    mn_gauge_free(shell.gauge);
    free(shell.found_parts);
    if (shell.lock_fd >= 0) close(shell.lock_fd);
    if (shell.wake_fd >= 0) close(shell.wake_fd);
    if (shell.signals >= 0) close(shell.signals);
    return code;
}
