/* The files of this machine that a job ships, until the artifact store has them. */
#pragma once

#include "cli/jobs/artifacts.h"

struct mn_bundle {
    Mn__JobFiles *job_files; /* whose list of files grows */
    const char *folder;      /* the working directory */

    struct mn_bundle_item *items;
    size_t count;
};

enum mn_ship {
    MN_SHIP_FILE,
    MN_SHIP_TREE, /* a file or a folder */
    MN_SHIP_DATA, /* likewise, with a limit on its size */
};

/* Of a folder it leaves out .git, and what git ignores.
 * MN_ENOMEM means that it is over a limit, and nothing was added. */
int mn_bundle_add(struct mn_bundle *bundle, const char *path, enum mn_ship what,
                  struct mn_error *err);

/* Gives the job's new files their digests, and sends those that the artifact store lacks. */
int mn_bundle_send(struct mn_bundle *bundle, struct mn_artifact_client *line, struct mn_error *err);

void mn_bundle_release(struct mn_bundle *bundle);
