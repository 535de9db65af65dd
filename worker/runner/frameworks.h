/* What other frameworks' programs need in order to find one another: roles and variables. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"
#include "proto/wire.pb-c.h"

/* A kind of task beside the workers. */
struct mn_framework_role {
    const char *name;
    uint32_t least, most; /* `least` is also the default */
    bool is_service;      /* it may never end, so the job does not wait for it */
};

struct mn_team;

struct mn_framework {
    const char *name;
    struct mn_framework_role roles[3];
    size_t role_count;
    int (*set_up)(struct mn_team *team, struct mn_error *err); /* for mn_framework_set_up */
};

/* The error lists the names that are known. */
int mn_framework_find(const char *name, const struct mn_framework **framework,
                      struct mn_error *err);

/* Both lists end with NULL. */
struct mn_framework_setup {
    char **variables; /* NAME=VALUE */
    char **command;   /* the job's, unless the role has a program of its own */
};

/* For the task that `order` names, whose spec and addresses must be there. It may write a file in
 * `folder`. A job with no framework gets MONSOON_ROLE alone. Release it after a failure too. */
int mn_framework_set_up(const Mn__TaskOrder *order, const char *folder,
                        struct mn_framework_setup *setup, struct mn_error *err);
void mn_framework_setup_release(struct mn_framework_setup *setup);
