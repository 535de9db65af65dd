#include "worker/daemon.h"

#include <unistd.h>

#include "lib/base/clock.h"
#include "lib/base/process.h"
#include "lib/node/gauge.h"
#include "lib/transport/channel.h"
#include "worker/runner/slots.h"

static int serve(const struct mn_worker_options *options, struct mn_channel *channel, int signals,
                 struct mn_error *err) {
    struct mn_address here;
    mn_address_of_this_host(&here);
    struct mn_lifecycle *lifecycle = options->lifecycle;
    struct mn_worker_config config = {{.host = here.host,
                                       .pid = (uint32_t)getpid(),
                                       .scheduler_address = lifecycle->scheduler.text},
                                      options->slots,
                                      options->capacity,
                                      options->sole_user};
    struct mn_gauge *gauge = mn_gauge_new(true);
    config.membership.usage = mn_gauge_usage(gauge);
    struct mn_worker *worker = mn_worker_new(&config);
    struct mn_slots *slots = NULL;
    int code = mn_slots_new(options, worker, &slots, err);
    if (code == MN_OK) mn_slots_also_wake_for(slots, signals);
    struct mn_outbox outbox = {0};
    while (code == MN_OK) {
        struct mn_event event;
        int64_t deadline_ms = mn_slots_have_more(slots) ? 0 : mn_worker_deadline_ms(worker);
        if (mn_channel_receive(channel, deadline_ms, mn_slots_descriptor(slots), &event)) {
            if (mn_lifecycle_should_stop(lifecycle, signals, mn_channel_id(channel))) break;
            mn_slots_listen(slots);
        }
        if ((code = mn_lifecycle_observe(lifecycle, &event, err)) != MN_OK) break;
        mn_gauge_update(gauge, event.now_ms);
        mn_worker_step(worker, &event, &outbox);
        mn_channel_send(channel, &outbox, !options->quiet);
        mn_slots_act(slots);
    }
    mn_worker_leave(worker, mn_now_ms(), &outbox);
    mn_channel_send(channel, &outbox, !options->quiet);
    mn_slots_free(slots);
    mn_outbox_release(&outbox);
    mn_worker_free(worker);
    mn_gauge_free(gauge);
    return code;
}

int mn_worker_run(const struct mn_worker_options *options, struct mn_error *err) {
    int signals;
    MN_TRY(mn_signals_open(true, &signals, err));
    struct mn_channel *channel = NULL;
    int code = mn_channel_new(options->cluster, &channel, err);
    if (code == MN_OK) code = serve(options, channel, signals, err);
    mn_channel_free(channel);
    close(signals);
    return code;
}
