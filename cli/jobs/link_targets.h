/* Whether a symbolic link would carry off a file that is not sent under its own name. */
#pragma once

#include "cli/jobs/git_ignores.h"
#include "cli/words.h"

/* Starts zeroed, but for the first two. */
struct mn_link_targets {
    const char *top; /* the folder that was named, and so counts as wanted though git ignores it */
    bool is_data;    /* only the likes of .env stay behind */
    struct mn_git_ignores ignores; /* by real paths */
    struct mn_words asked;         /* the folders that those are of */
};

/* `path` is a link, or lies behind one. Every name on its way to the file counts. */
int mn_link_leads_to_ignored(struct mn_link_targets *targets, const char *path, bool *is_ignored,
                             struct mn_error *err);
void mn_link_targets_release(struct mn_link_targets *targets);
