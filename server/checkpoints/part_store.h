/* The folder of checkpoint parts, and the thread that does a core's disk requests on it. */
#pragma once

#include "server/checkpoints/disk.h"

struct mn_part_store;

/* Clears away half-written parts, and lists the whole ones. Free `*found`. */
int mn_part_store_open(const char *folder, struct mn_part_store **out, struct mn_part_name **found,
                       size_t *found_count, struct mn_error *err);

/* Drops the requests that have not begun. */
void mn_part_store_close(struct mn_part_store *store);

void mn_part_store_submit(struct mn_part_store *store, struct mn_disk_request *request);

/* The descriptor is readable while this may return a finished request, rather than NULL. */
int mn_part_store_fd(const struct mn_part_store *store);
struct mn_disk_request *mn_part_store_collect(struct mn_part_store *store);
