/* The dashboard's pages, scripts and styles, which are part of the program. They hold no data. */
#pragma once

#include <stddef.h>

struct mn_asset {
    const char *path, *type;
    const char *start, *end;
};

/* NULL if there is none. The page itself is at "/". */
const struct mn_asset *mn_asset_at(const char *path);
