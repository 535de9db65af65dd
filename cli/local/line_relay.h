/* Copies a pipe a line at a time, so that the lines of several do not run into one another. Output
 * that nobody reads any more is dropped, and the writers go on. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct mn_line_relay {
    int from, to; /* the first does not block, and belongs to the relay */
    char *line;
    size_t bytes;
};

struct mn_line_relay mn_line_relay_open(int from, int to);

/* Returns whether there was anything to read. */
bool mn_line_relay_read(struct mn_line_relay *relay);

/* Copies what is left, and ends its last line. */
void mn_line_relay_finish(struct mn_line_relay *relay);

void mn_line_relay_release(struct mn_line_relay *relay);
