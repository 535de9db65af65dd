/* Writes files one after another to a command's standard input. */
#pragma once

#include "lib/storage/store.h"

/* Set `fd`, a blocking pipe; the rest starts as zeros. */
struct mn_stream {
    int fd;
    bool is_within_line; /* the file before was text, and had no newline at its end */
};

/* A newline goes between two files only in that case and if the next is text too, so that two lines
 * never become one and binary records stay as they are. Text is whatever has no control character
 * but white space. */
int mn_stream_add(struct mn_stream *stream, const struct mn_object *object, struct mn_error *err);
