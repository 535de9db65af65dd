/* The latest lines of a job's log. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { MN_KEPT_NOTES = 4096 };

/* Starts zeroed. */
struct mn_notes {
    char **lines;   /* a ring */
    uint64_t first; /* the number of the first line that was added here */
    uint64_t count; /* and of the next */
};

/* Keeps a copy, cut to a sensible length. */
void mn_notes_add(struct mn_notes *notes, const char *line);
void mn_notes_release(struct mn_notes *notes);

/* Borrows up to `capacity` lines from number `*seen` on, and moves `*seen` past them. */
size_t mn_notes_read(const struct mn_notes *notes, uint64_t *seen, char **lines, size_t capacity);
