/* The cluster file: the scheduler's address and the keys. The scheduler's makes its holder a
 * member; tasks and people have files with keys that allow less. */
#pragma once

#include <limits.h>

#include "lib/base/error.h"
#include "lib/transport/address.h"
#include "proto/message.h"

/* CURVE keys, in Z85. */
struct mn_key_pair {
    char public_key[41];
    char secret_key[41];
};

struct mn_cluster {
    struct mn_address scheduler_address;
    struct mn_key_pair scheduler; /* the secret is known only to the scheduler */
    struct mn_key_pair member;    /* servers listen with it; only members know the secret */
    /* On a trusted network servers take this in the clear, in place of CURVE. Otherwise empty. */
    char tensor_token[41];
    enum mn_rights rights;
    uint64_t job;           /* a task's; otherwise 0 */
    struct mn_key_pair own; /* what the holder dials with: a member's is `member` */
    char path[PATH_MAX];    /* absolute, if it was read from a file */
};

int mn_cluster_make_keys(struct mn_cluster *cluster, struct mn_error *err);

int mn_cluster_make_token(struct mn_cluster *cluster, struct mn_error *err);

bool mn_is_key(const char *text);

/* From a member's file. A job's key and token are one-way functions of the members' and of its
 * id, so every node can make and check them, and they tell nothing of any other. */
struct mn_cluster mn_cluster_for_job(const struct mn_cluster *cluster, uint64_t job);
int mn_cluster_for_person(const struct mn_cluster *cluster, struct mn_cluster *out,
                          struct mn_error *err);

/* A number that only the holders of this file's secret key know. */
uint64_t mn_cluster_secret_number(const struct mn_cluster *cluster);

/* Picks the path from the flag (which may be NULL), MONSOON_CLUSTER, or monsoon/cluster.json in
 * the XDG configuration folder. A folder stands for its cluster.json. Free it. */
int mn_cluster_locate(const char *flag, char **path, struct mn_error *err);

int mn_cluster_read(const char *path, struct mn_cluster *out, struct mn_error *err);

/* Takes the scheduler's address from the file again, if that still has the same scheduler's key.
 * Returns whether the address has changed. */
bool mn_cluster_follow(struct mn_cluster *cluster);

/* Writes a document with mode 0600, as a cluster file has. Takes over `root`. */
struct json_t;
int mn_private_json_write(const char *path, struct json_t *root, struct mn_error *err);

/* Mode 0600. Leaves out the scheduler's secret if it is empty. */
int mn_cluster_write(const char *path, const struct mn_cluster *cluster, struct mn_error *err);
