/* What the commands that talk to a standing cluster share. */
#pragma once

#include "cli/flags.h"
#include "lib/control/control.h"
#include "lib/control/job_json.h"

struct mn_remote {
    const char *cluster_path;
    int64_t timeout_s; /* 0: none was given */
    bool as_json;
    struct mn_words words; /* the positional arguments */
    uint64_t job;          /* the one that the command is about */

    int64_t deadline_ms; /* for the whole command */
    struct mn_cluster cluster;
    struct mn_control *control;
};

/* clang-format off */
#define MN_REMOTE_FLAGS(remote)                                                                    \
    {"cluster", "FILE", "The scheduler's cluster.json (or MONSOON_CLUSTER)",                       \
     .text = &(remote).cluster_path},                                                              \
    {"timeout", "SECONDS", "Give up waiting after this long; it never ends a job",                    \
     .integer = &(remote).timeout_s, .rounds_up = true, .min = 1, .max = INT32_MAX}
#define MN_JSON_FLAG(remote) {"json", NULL, "Print JSON", .present = &(remote).as_json}
/* clang-format on */

/* Reads the cluster file. `flag` is the value of --cluster, or NULL. */
int mn_cluster_load(const char *flag, struct mn_cluster *cluster, struct mn_error *err);

/* Close `remote` whatever this returns. */
int mn_remote_open(struct mn_remote *remote, struct mn_error *err);
void mn_remote_close(struct mn_remote *remote);

/* The one positional argument that a command requires. */
enum mn_takes { MN_TAKES_NOTHING, MN_TAKES_WORD, MN_TAKES_JOB };

/* Parses the command line, and then opens `remote`. */
int mn_remote_start(struct mn_remote *remote, struct mn_usage usage, enum mn_takes takes, int argc,
                    char **argv, struct mn_error *err);

/* All of a command that has no flags but those above: it starts, acts and closes. */
typedef int mn_remote_action(struct mn_remote *remote, struct mn_error *err);
int mn_remote_run(struct mn_usage usage, enum mn_takes takes, mn_remote_action *act, int argc,
                  char **argv, struct mn_error *err);

/* Says every few seconds that it is waiting, and gives up after ten unless told otherwise. */
int mn_remote_ask(struct mn_remote *remote, Mn__Request *request, const Mn__Response **response,
                  struct mn_error *err);

/* The status of `remote->job`, with its tasks and, for its owner, its spec. */
int mn_remote_ask_details(struct mn_remote *remote, const Mn__Response **response,
                          struct mn_error *err);

/* Asks for the job's status until `is_reached`, beginning with the one in `*response`. `purpose`
 * completes "waiting for job 7 to ...". */
int mn_remote_await(struct mn_remote *remote, bool (*is_reached)(const Mn__JobStatus *),
                    const char *purpose, const Mn__Response **response, struct mn_error *err);

/* "7" as a job's id. */
int mn_parse_job(const char *word, uint64_t *job, struct mn_error *err);

/* Takes over the value. */
void mn_print_json(json_t *value);

/* Prints a line to standard output with its control characters replaced. */
void mn_print_line(const char *format, ...) MN_PRINTF(1, 2);
