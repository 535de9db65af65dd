#include "scheduler/attempt/job_info.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

void mn_notes_add(struct mn_notes *notes, const char *line) {
    uint64_t added = notes->count++ - notes->first;
    if (added < MN_KEPT_NOTES)
        notes->lines = mn_resize(notes->lines, added + 1, sizeof *notes->lines);
    else
        free(notes->lines[added % MN_KEPT_NOTES]);
    notes->lines[added % MN_KEPT_NOTES] = mn_format("%.2000s", line);
}

static uint64_t kept_count(const struct mn_notes *notes) {
    return MN_MIN(notes->count - notes->first, MN_KEPT_NOTES);
}

void mn_notes_release(struct mn_notes *notes) {
    for (size_t i = 0; i < kept_count(notes); i++) free(notes->lines[i]);
    free(notes->lines);
    *notes = (struct mn_notes){0};
}

size_t mn_notes_read(const struct mn_notes *notes, uint64_t *seen, char **lines, size_t capacity) {
    /* A reader can be ahead, if a restart lost lines that it had seen. */
    *seen = MN_MIN(MN_MAX(*seen, notes->count - kept_count(notes)), notes->count);
    size_t count = 0;
    while (*seen < notes->count && count < capacity)
        lines[count++] = notes->lines[((*seen)++ - notes->first) % MN_KEPT_NOTES];
    return count;
}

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
    MN_FORMAT_REASON(reason, format);
    strcpy(info->reason, reason);
}

void mn_job_note(struct mn_job_info *info, const struct mn_job_context *context, const char *format,
                 ...) {
    MN_FORMAT_REASON(line, format);
    mn_notes_add(&info->notes, line);
    mn_news_add(context->news, (struct mn_news){MN_NEWS_NOTE, info->id, .text = line});
    mn_outbox_log(context->outbox, "job %" PRIu64 ": %s", info->id, line);
}
