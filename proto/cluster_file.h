/* The cluster file: the scheduler's address and the keys. Holding it is membership. */
#pragma once

#include "base/error.h"
#include "proto/address.h"

/* CURVE keys, in Z85. */
struct mn_key_pair {
    char public_key[41];
    char secret_key[41];
};

struct mn_cluster {
    struct mn_address scheduler_address;
    struct mn_key_pair scheduler; /* the secret is known only to the scheduler */
    struct mn_key_pair member;
    /* On a trusted network servers take this in the clear, in place of CURVE. Otherwise empty. */
    char tensor_token[41];
};

int mn_cluster_make_keys(struct mn_cluster *cluster, struct mn_error *err);

int mn_cluster_make_token(struct mn_cluster *cluster, struct mn_error *err);

/* Picks the path from the flag (which may be NULL), MONSOON_CLUSTER, or monsoon/cluster.json in
 * the XDG configuration folder. Free it. */
int mn_cluster_locate(const char *flag, char **path, struct mn_error *err);

int mn_cluster_read(const char *path, struct mn_cluster *out, struct mn_error *err);

/* Mode 0600. Leaves out the scheduler's secret if it is empty. */
int mn_cluster_write(const char *path, const struct mn_cluster *cluster, struct mn_error *err);
