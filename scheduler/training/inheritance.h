/* The tables that a job takes over from an ended one. Whenever an era begins with no checkpoint of
 * the job's own, its servers copy their rows out of that job's last checkpoint.
 *
 * An inheritance is a Restore with `tables_of` and no sources. Tables are matched by name. */
#pragma once

#include "scheduler/attempt/job_info.h"
#include "scheduler/training/manifest.h"

/* `checkpoint` is the last of the job that the spec names, and holds `model`. Fails if the spec
 * renames a table that is not there. Free the result with mn_message_free. */
int mn_inheritance_new(const Mn__JobSpec *spec, const Mn__Checkpoint *checkpoint,
                       const Mn__Model *model, Mn__Restore **out, struct mn_error *err);

/* For the model that the job has declared: fails unless it has some of the tables, with the same
 * widths. Notes what is and is not taken over. */
int mn_inheritance_check(const Mn__Restore *inheritance, const Mn__Model *model,
                         struct mn_job_info *info, const struct mn_job_context *context,
                         struct mn_error *err);

/* As mn_manifest_locate. */
Mn__Restore *mn_inheritance_locate(const Mn__Restore *inheritance, const struct mn_roster *roster);
