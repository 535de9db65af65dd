#include "scheduler/attempt/job_info.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "lib/base/memory.h"

void mn_job_enter_step(struct mn_job_info *info, uint32_t step) {
    assert(step <= info->spec->n_steps);
    Mn__JobSpec *current = &info->current;
    *current = *info->spec;
    info->step = step;
    if (step == 0) return;
    const Mn__FollowUp *follow_up = info->spec->steps[step - 1];
    current->n_command = follow_up->n_command;
    current->command = follow_up->command;
    current->is_builtin = true;
    if (follow_up->workers) current->workers = follow_up->workers;
    current->min_workers = MN_MIN(current->min_workers, current->workers);
    current->framework = NULL;
    current->n_roles = 0;
    current->are_workers_services = false;
}

void mn_job_explain(struct mn_job_info *info, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(info->reason, sizeof info->reason, format, args);
    va_end(args);
}

void mn_job_note(struct mn_job_info *info, const struct mn_job_context *context, const char *format,
                 ...) {
    char line[MN_REASON_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    mn_notes_add(&info->notes, line);
    mn_news_add(context->news, (struct mn_news){MN_NEWS_NOTE, info->id, .text = line});
    mn_outbox_log(context->outbox, "job %" PRIu64 ": %s", info->id, line);
}
