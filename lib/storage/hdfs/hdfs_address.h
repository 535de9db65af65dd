/* Where a cluster's WebHDFS is: in a (s)webhdfs: URL itself, or for hdfs: in MONSOON_WEBHDFS. */
#pragma once

#include <stddef.h>

#include "lib/base/error.h"

struct mn_hdfs_address {
    char **origins; /* http(s)://HOST:PORT of each NameNode */
    size_t node_count;
    char *path; /* what a gateway puts before /webhdfs/v1, or "" */
};

/* Release it after a failure too. */
int mn_hdfs_address_find(const char *location, struct mn_hdfs_address *address,
                         struct mn_error *err);
void mn_hdfs_address_release(struct mn_hdfs_address *address);
