/* Sends the files that a task has made in a folder to where they belong. */
#pragma once

#include "lib/control/artifact_client.h"

/* Where the outputs of a task that is being stopped may still go. */
enum mn_route {
    MN_TO_DESTINATION,
    MN_TO_ARTIFACT, /* a later task writes the same names, and only the artifact store tells the two
                       apart */
    MN_ASIDE, /* the scheduler is silent, so to a folder of the task's own at the destination */
};

/* The strings are borrowed. */
struct mn_outputs_config {
    const char *folder;
    struct mn_artifact_place place;
    const char *prefix; /* of each name: "", or a folder and a slash */
    /* A URL or path that gets the files instead; the artifact store lists them. */
    const char *destination;
    bool is_in_place;              /* `folder` is that destination */
    bool is_builtin;               /* so unfinished files can be told, and sent snapshots can go */
    const Mn__JobFiles *job_files; /* whose inputs lie in `folder`; may be NULL */
    const char *apart; /* a folder in `folder` whose files are sent apart; may be NULL */
    uint32_t attempt;
    uint64_t task; /* if no other task makes the same names, but for one that replaces it */

    /* Called before each file. `context` is passed on. */
    enum mn_route (*begin_file)(void *context, uint64_t bytes);
    void *context;
};

struct mn_outputs;

/* What is in the folder now is no output, until it changes. */
struct mn_outputs *mn_outputs_new(const struct mn_outputs_config *config);

enum mn_delivery {
    MN_DELIVER_EVENTS, /* only TensorBoard's files, which grow as the task runs */
    MN_DELIVER_SO_FAR, /* the task may still be changing files */
    MN_DELIVER_SAVE,   /* likewise, but the destination must get them, and what it refused before */
    MN_DELIVER_ALL,
};

/* Starts zeroed, for each delivery. */
struct mn_receipt {
    size_t count;
    size_t left_out; /* of the files beside `apart`, since they were too many */
    /* By the destination; the artifact store then took that file and the rest. */
    struct mn_error refusal;
};

/* Sends what is new or changed since the last call. */
int mn_outputs_deliver(struct mn_outputs *outputs, struct mn_artifact_client *line,
                       enum mn_delivery what, struct mn_receipt *receipt, struct mn_error *err);

/* How many files that would send. */
size_t mn_outputs_count(struct mn_outputs *outputs);

/* Sends the destination what the artifact store has been keeping in its place, by way of the file
 * `scratch`. Of a command that is this task's, and of our own tasks the whole job's. */
int mn_outputs_catch_up(struct mn_outputs *outputs, struct mn_artifact_client *line,
                        const char *scratch, struct mn_receipt *receipt, struct mn_error *err);
