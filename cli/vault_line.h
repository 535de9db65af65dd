/* What the commands that use the scheduler's vault share. */
#pragma once

#include "cli/remote.h"
#include "client/vault.h"

/* `cluster_path` is the flag's value, or NULL. */
int mn_dial_vault(const char *cluster_path, int64_t patience_ms, struct mn_vault_line **line,
                  struct mn_error *err);

/* How long to wait for each answer, given --timeout. */
int64_t mn_vault_patience_ms(const struct mn_remote *remote);

/* A line of a job's log as people see it, after its task's rank. Free it. */
char *mn_log_line_text(const struct mn_log_line *line);
