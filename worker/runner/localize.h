/* Fills a task's private folder with the job's shipped files, archives and inputs. */
#pragma once

#include "lib/control/artifact_client.h"
#include "worker/runner/inputs.h"

/* The working directory is the task's, and absolute in `folder`. */
int mn_localize(const Mn__TaskOrder *order, const char *folder, struct mn_artifact_client *line,
                struct mn_staged_inputs *staging, struct mn_error *err);

/* Brings all that the job's earlier steps left into `folder`. */
int mn_localize_handoff(const Mn__TaskOrder *order, const char *folder,
                        struct mn_artifact_client *line, struct mn_error *err);
