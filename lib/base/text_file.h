/* Text files as editors save them: with or without a byte-order mark, in UTF-8 or UTF-16. */
#pragma once

#include <stddef.h>

#include "lib/base/error.h"

enum { MN_TEXT_LIMIT_BYTES = 64 << 20 };

/* `*text` is UTF-8 without a mark, holds no NUL but the one that ends it, and is the caller's to
 * free. A binary file is an error. */
int mn_text_file_read(const char *path, size_t limit_bytes, char **text, struct mn_error *err);

/* The same for contents that are in memory already; `name` is for errors. */
int mn_text_decode(const char *name, const void *data, size_t bytes, char **text,
                   struct mn_error *err);
