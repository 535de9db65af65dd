/* The roles of a framework's job, from --role NAME=COUNT[,gpus=G][,cores=C][,memory=SIZE]. */
#pragma once

#include "cli/words.h"
#include "proto/message.h"
#include "worker/runner/frameworks.h"

enum {
    MN_FRAMEWORK_ROLES = sizeof((struct mn_framework *)0)->roles / sizeof(struct mn_framework_role)
};

struct mn_roles {
    const struct mn_framework *framework;
    Mn__Role roles[MN_FRAMEWORK_ROLES], *listed[MN_FRAMEWORK_ROLES];
    Mn__Resources needs[MN_FRAMEWORK_ROLES];
};

/* Starts with the roles of `earlier` (which may be NULL) if it had the same framework, or else the
 * framework's least. A service reserves nothing, and another role what a worker does. */
int mn_roles_start(struct mn_roles *roles, const char *framework, Mn__Resources worker,
                   const Mn__JobSpec *earlier, struct mn_error *err);

/* Takes `*servers` and leaves 0 there, if the framework has parameter servers of its own. Then
 * applies each value of --role. The spec borrows from `roles`. */
int mn_roles_finish(struct mn_roles *roles, int64_t *servers, const struct mn_words *texts,
                    Mn__JobSpec *spec, struct mn_error *err);
