/* The --state folder of `monsoon run` or `monsoon slurm`, read without starting its cluster. */
#pragma once

#include "cli/jobs/model_export.h"

struct mn_state_folder;

int mn_state_folder_open(const char *path, struct mn_state_folder **out, struct mn_error *err);
void mn_state_folder_close(struct mn_state_folder *folder);

/* NULL, or its cluster file if its scheduler is running. The calls below are then of no use. */
const char *mn_state_folder_live_cluster(const struct mn_state_folder *folder);

/* Of the latest job that has a checkpoint. Both are borrowed. */
int mn_state_folder_find_checkpoint(struct mn_state_folder *folder, const Mn__JobStatus **job,
                                    const Mn__Manifest **manifest, struct mn_error *err);

/* Its context is the folder. */
mn_plane_reader mn_state_folder_read;
