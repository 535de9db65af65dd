#include "worker/engine/trainer/recorder.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/base/usage.h"
#include "lib/control/job_json.h"
#include "worker/engine/net/timeline.h"

struct ticket {
    double fields[MN_TICKET_FIELD_COUNT];
};

struct mn_recorder {
    bool is_benchmark;
    struct ticket *tickets;
    size_t ticket_count;
    struct mn_timeline *timeline; /* may be NULL */
    double *op_seconds;

    /* The work at hand. */
    const char *work_name;
    bool is_ticket, is_traced;
    struct ticket current;
    double start_us, start_cpu_us;
    double wait_start_us; /* 0 while working */
    double early_us;
    const struct mn_pass *pass;
};

struct mn_recorder *mn_recorder_new(void) {
    const char *wanted = getenv(MN_RECORD_VARIABLE);
    if (!wanted) return NULL;
    struct mn_recorder *recorder = mn_alloc(1, sizeof *recorder);
    recorder->is_benchmark = strstr(wanted, "benchmark") != NULL;
    if (strstr(wanted, "timeline")) recorder->timeline = mn_timeline_new();
    return recorder;
}

void mn_recorder_free(struct mn_recorder *recorder) {
    if (!recorder) return;
    mn_timeline_free(recorder->timeline);
    free(recorder->op_seconds);
    free(recorder->tickets);
    free(recorder);
}

bool mn_recorder_is_benchmark(const struct mn_recorder *recorder) {
    return recorder && recorder->is_benchmark;
}

bool mn_recorder_is_tracing(const struct mn_recorder *recorder) {
    return recorder && recorder->is_traced;
}

static void trace(struct mn_recorder *recorder, const char *name, double start_us, double end_us) {
    if (recorder->is_traced && end_us > start_us)
        mn_timeline_add(recorder->timeline,
                        (struct mn_span){name, name, NULL, start_us, end_us - start_us});
}

void mn_recorder_wait(struct mn_recorder *recorder) {
    if (recorder && recorder->wait_start_us == 0) recorder->wait_start_us = mn_timeline_now_us();
}

void mn_recorder_compute_early(struct mn_recorder *recorder, double microseconds) {
    if (recorder) recorder->early_us += microseconds;
}

void mn_recorder_begin(struct mn_recorder *recorder, const struct monsoon_work *work) {
    if (!recorder) return;
    double now_us = mn_timeline_now_us(), cpu_us = mn_cpu_seconds(0) * 1e6;
    double *fields = recorder->current.fields;
    fields[MN_TICKET_COMPUTE] = recorder->wait_start_us - recorder->start_us -
                                fields[MN_TICKET_DATA] - fields[MN_TICKET_PUSH] +
                                recorder->early_us;
    fields[MN_TICKET_WAIT] = now_us - recorder->wait_start_us - recorder->early_us;
    fields[MN_TICKET_CPU] = cpu_us - recorder->start_cpu_us;
    trace(recorder, recorder->work_name, recorder->start_us, recorder->wait_start_us);
    trace(recorder, "wait", recorder->wait_start_us, now_us);
    if (recorder->is_ticket && recorder->is_benchmark)
        MN_APPEND(recorder->tickets, recorder->ticket_count, recorder->current);

    recorder->current = (struct ticket){{[MN_TICKET_NUMBER] = (double)work->ticket}};
    recorder->start_us = now_us;
    recorder->start_cpu_us = cpu_us;
    recorder->wait_start_us = recorder->early_us = 0;
    recorder->is_ticket = work->kind == MONSOON_TICKET;
    recorder->is_traced = recorder->timeline && !mn_timeline_is_full(recorder->timeline);
    recorder->work_name = recorder->is_ticket ? "step" : work->kind == MONSOON_CUT ? "cut" : "load";
}

static void time_push(void *context, size_t param) {
    struct mn_recorder *recorder = context;
    double start_us = mn_timeline_now_us();
    recorder->pass->on_gradient(recorder->pass->context, param);
    recorder->current.fields[MN_TICKET_PUSH] += mn_timeline_now_us() - start_us;
}

int mn_recorder_run(struct mn_recorder *recorder, struct mn_net *net, const struct mn_pass *pass,
                    float *loss, struct mn_error *err) {
    if (!recorder) return mn_net_run(net, pass, loss, err);
    struct mn_pass timed = *pass;
    recorder->pass = pass;
    if (pass->on_gradient) timed.on_gradient = time_push, timed.context = recorder;
    if (recorder->is_traced) {
        free(recorder->op_seconds);
        recorder->op_seconds = mn_alloc(mn_net_program(net)->op_count, sizeof(double));
        timed.op_seconds = recorder->op_seconds;
    }
    int64_t earlier_wait_us = mn_net_data_wait_us(net);
    double start_us = mn_timeline_now_us();
    MN_TRY(mn_net_run(net, &timed, loss, err));
    double data_us = (double)(mn_net_data_wait_us(net) - earlier_wait_us);
    recorder->current.fields[MN_TICKET_DATA] += data_us;
    recorder->current.fields[MN_TICKET_SAMPLES] += (double)mn_net_batch_size(net);
    recorder->current.fields[MN_TICKET_LOSS] = *loss;
    if (recorder->is_traced)
        mn_timeline_add_ops(recorder->timeline, net, start_us, data_us, recorder->op_seconds);
    return MN_OK;
}

static json_t *describe(const struct mn_recorder *recorder, const struct mn_device *device) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    int64_t rank = 0;
    const char *rank_text = getenv("MONSOON_RANK");
    if (rank_text) mn_parse_integer(rank_text, &rank);
    json_t *tickets = json_array();
    json_t *record =
        json_pack("{sI so so sI so}", "rank", (json_int_t)rank, "host", mn_json_text(host),
                  "device", mn_json_text(mn_device_description(device)), "peak_bytes",
                  (json_int_t)mn_peak_bytes(0), "tickets", tickets);
    for (size_t i = 0; i < recorder->ticket_count; i++) {
        json_t *ticket = json_array();
        for (int field = 0; field < MN_TICKET_FIELD_COUNT; field++)
            json_array_append_new(ticket, json_real(recorder->tickets[i].fields[field]));
        json_array_append_new(tickets, ticket);
    }
    if (recorder->timeline) mn_timeline_describe(recorder->timeline, record);
    return record;
}

int mn_recorder_write(const struct mn_recorder *recorder, const struct mn_device *device,
                      const char *output_folder, struct mn_error *err) {
    if (!recorder) return MN_OK;
    const char *folder = getenv(MN_RECORD_FOLDER_VARIABLE), *task = getenv("MONSOON_TASK");
    char *path = mn_format("%s/" MN_RECORD_STEM "%s.json", folder ? folder : output_folder,
                           task ? task : "0");
    struct mn_output output;
    int code = mn_output_open(&output, path, 0666, err);
    free(path);
    MN_TRY(code);
    output.is_scratch = true;
    json_t *record = describe(recorder, device);
    json_dumpf(record, output.stream, JSON_COMPACT);
    json_decref(record);
    return mn_output_commit(&output, err);
}
