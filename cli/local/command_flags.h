/* The flags of a job that runs a user's command, for those that host a cluster for it. */
#pragma once

#include "cli/flags.h"
#include "proto/message.h"

/* Parses FLAGS -- COMMAND..., where `usage` has the caller's own flags. The spec borrows from
 * `argv`, and has no JobFiles and no folder; its command is empty if none was given. */
int mn_command_flags_parse(const struct mn_usage *usage, int argc, char **argv, Mn__JobSpec *spec,
                           struct mn_error *err);
