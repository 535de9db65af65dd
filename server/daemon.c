#include "server/daemon.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/process.h"
#include "kernels/optimizer.h"
#include "proto/channel.h"
#include "server/core.h"

static int listen_and_advertise(const struct mn_server_options *options, struct mn_channel *channel,
                                struct mn_address *address, struct mn_error *err) {
    const struct mn_address *scheduler = &options->cluster->scheduler_address;
    *address = (struct mn_address){0};
    MN_TRY(options->listen ? mn_address_parse(options->listen, address, err)
                           : mn_address_facing(scheduler, address, err));
    MN_TRY(mn_channel_listen(channel, address, &options->cluster->member, err));
    if (options->advertise)
        snprintf(address->host, sizeof address->host, "%s", options->advertise);
    else if (mn_address_is_any(address))
        MN_TRY(mn_address_facing(scheduler, address, err));
    return MN_OK;
}

static void serve(const struct mn_server_options *options, struct mn_channel *channel,
                  const struct mn_address *address, int signals) {
    struct mn_address here;
    mn_address_of_this_host(&here);
    struct mn_address_text advertised = mn_address_text(address);
    struct mn_address_text scheduler = mn_address_text(&options->cluster->scheduler_address);
    size_t host_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    struct mn_server *server = mn_server_new(&(struct mn_server_config){
        .membership = {.host = here.host,
                       .pid = (uint32_t)getpid(),
                       .scheduler_address = scheduler.text},
        .address = advertised.text,
        .memory_bytes = options->memory_bytes ? options->memory_bytes : host_bytes,
        .open_window = mn_window_open,
    });
    if (!options->quiet) mn_log("listening on %s", advertised.text);
    mn_flush_subnormals();

    struct mn_outbox outbox = {0};
    struct mn_event event;
    while (!mn_channel_receive(channel, mn_server_deadline_ms(server), signals, &event)) {
        mn_server_step(server, &event, &outbox);
        mn_channel_send(channel, &outbox, !options->quiet);
    }
    mn_server_leave(server, mn_now_ms(), &outbox);
    mn_channel_send(channel, &outbox, !options->quiet);
    mn_outbox_release(&outbox);
    mn_server_free(server);
}

int mn_server_run(const struct mn_server_options *options, struct mn_error *err) {
    int signals;
    MN_TRY(mn_signals_open(false, &signals, err));
    struct mn_channel *channel = NULL;
    struct mn_address address;
    int code = mn_channel_new(options->cluster, &channel, err);
    if (code == MN_OK) code = listen_and_advertise(options, channel, &address, err);
    if (code == MN_OK) serve(options, channel, &address, signals);
    mn_channel_free(channel);
    close(signals);
    return code;
}
