#include "cli/job_status.h"

#include <inttypes.h>
#include <math.h>

#include "base/memory.h"
#include "cli/remote.h"

const char *mn_job_state_name(const Mn__JobStatus *status) {
    static const char *const names[] = {"queued", "running", "succeeded", "failed", "cancelled"};
    return (size_t)status->state < MN_COUNT(names) ? names[status->state] : "unknown";
}

double mn_job_samples_per_second(const Mn__JobStatus *status) {
    const Mn__Totals *totals = status->totals;
    return totals->elapsed_ms ? 1000.0 * (double)totals->samples / (double)totals->elapsed_ms : 0;
}

json_t *mn_job_status_json(const Mn__JobStatus *status) {
    json_t *object = json_object();
    json_object_set_new(object, "id", json_sprintf("%" PRIu64, status->id));
    json_object_set_new(object, "name", mn_json_text(status->name));
    json_object_set_new(object, "user", mn_json_text(status->user));
    json_object_set_new(object, "state", json_string(mn_job_state_name(status)));
    json_object_set_new(object, "reason", mn_json_text(status->reason));
    json_object_set_new(object, "iteration", json_integer((json_int_t)status->iteration));
    json_object_set_new(object, "max_iteration", json_integer((json_int_t)status->end_iteration));
    json_object_set_new(object, "loss",
                        status->has_loss && isfinite(status->loss) ? json_real(status->loss)
                                                                   : json_null());
    json_object_set_new(object, "samples_per_second", json_real(mn_job_samples_per_second(status)));
    json_object_set_new(object, "workers", json_integer(status->workers));
    json_object_set_new(object, "servers", json_integer(status->servers));
    json_object_set_new(object, "replicas", json_integer(status->copies));
    json_object_set_new(object, "checkpoint",
                        status->has_checkpoint ? json_integer((json_int_t)status->checkpoint)
                                               : json_null());
    json_object_set_new(object, "redone_iterations",
                        json_integer((json_int_t)status->redone_iterations));
    return object;
}

void mn_job_status_print(const Mn__JobStatus *status, bool as_json) {
    if (as_json) {
        mn_print_json(mn_job_status_json(status));
        return;
    }
    mn_print_line("Job %" PRIu64 " (%s), of %s: %s", status->id, status->name, status->user,
                  mn_job_state_name(status));
    if (*status->reason) mn_print_line("Reason:      %s", status->reason);
    if (status->end_iteration)
        mn_print_line("Iteration:   %" PRIu64 " of %" PRIu64 ", at %.0f samples/s",
                      status->iteration, status->end_iteration, mn_job_samples_per_second(status));
    if (status->has_loss) mn_print_line("Loss:        %.5g", status->loss);
    if (status->state == MN__JOB_STATUS__STATE__RUNNING)
        mn_print_line("Runs on:     workers %" PRIu32 ", servers %" PRIu32
                      ", complete replicas %" PRIu32,
                      status->workers, status->servers, status->copies);
    if (status->has_checkpoint)
        mn_print_line("Checkpoint:  iteration %" PRIu64, status->checkpoint);
    if (status->redone_iterations)
        mn_print_line("Redone:      %" PRIu64 " iterations", status->redone_iterations);
}
