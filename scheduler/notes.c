#include "scheduler/notes.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/text.h"

void mn_notes_add(struct mn_notes *notes, const char *line) {
    size_t at = notes->count % MN_KEPT_NOTES;
    if (notes->count++ < MN_KEPT_NOTES)
        notes->lines = mn_resize(notes->lines, notes->count, sizeof *notes->lines);
    else
        free(notes->lines[at]);
    notes->lines[at] = mn_format("%.2000s", line);
}

void mn_notes_release(struct mn_notes *notes) {
    for (size_t i = 0; i < MN_MIN(notes->count, MN_KEPT_NOTES); i++) free(notes->lines[i]);
    free(notes->lines);
    *notes = (struct mn_notes){0};
}

size_t mn_notes_read(const struct mn_notes *notes, uint64_t *seen, char **lines, size_t capacity) {
    if (notes->count > MN_KEPT_NOTES) *seen = MN_MAX(*seen, notes->count - MN_KEPT_NOTES);
    size_t count = 0;
    while (*seen < notes->count && count < capacity)
        lines[count++] = notes->lines[(*seen)++ % MN_KEPT_NOTES];
    return count;
}
