#include "scheduler/attempt/notes.h"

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
