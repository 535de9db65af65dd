/* Records where a task's time goes, for `monsoon bench train` and for --trace. */
#pragma once

#include <jansson.h>

#include "client/monsoon.h"
#include "worker/engine/net/net.h"

/* A task records if this variable has one or both of two words. With "timeline" it keeps one; with
 * "benchmark" it keeps each ticket's times, and neither saves nor tests. */
#define MN_RECORD_VARIABLE "MONSOON_RECORD"
/* Where the record goes, if not among the job's outputs. */
#define MN_RECORD_FOLDER_VARIABLE "MONSOON_RECORD_FOLDER"

/* A record is a file of JSON, named this and the task's id. It has `rank`, `host`, `device`,
 * `peak_bytes`, the timeline's fields, and `tickets`: an array of the fields below for each. */
#define MN_RECORD_STEM "record-"

/* Times are microseconds. A ticket lasts until the task is given its next work, so it includes the
 * wait for the weights that its push brings. */
enum mn_ticket_field {
    MN_TICKET_NUMBER,
    MN_TICKET_SAMPLES,
    MN_TICKET_LOSS, /* of its last pass */
    MN_TICKET_DATA,
    MN_TICKET_COMPUTE,
    MN_TICKET_PUSH,
    MN_TICKET_WAIT,
    MN_TICKET_CPU, /* of the whole process */
    MN_TICKET_FIELD_COUNT,
};

static inline double mn_ticket_field(const json_t *ticket, int field) {
    return json_number_value(json_array_get(ticket, (size_t)field));
}

struct mn_recorder;

/* NULL unless the variable is set. Every function below accepts that. */
struct mn_recorder *mn_recorder_new(void);
void mn_recorder_free(struct mn_recorder *recorder);

bool mn_recorder_is_benchmark(const struct mn_recorder *recorder);
bool mn_recorder_is_tracing(const struct mn_recorder *recorder);

/* Call just before asking for work, and as soon as it is given. */
void mn_recorder_wait(struct mn_recorder *recorder);
void mn_recorder_begin(struct mn_recorder *recorder, const struct monsoon_work *work);

/* Says that so much of the wait under way was spent computing the next step. */
void mn_recorder_compute_early(struct mn_recorder *recorder, double microseconds);

/* mn_net_run, recorded. */
int mn_recorder_run(struct mn_recorder *recorder, struct mn_net *net, const struct mn_pass *pass,
                    float *loss, struct mn_error *err);

int mn_recorder_write(const struct mn_recorder *recorder, const struct mn_device *device,
                      const char *output_folder, struct mn_error *err);
