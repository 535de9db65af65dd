/* The artifact store's files. Each is stored under a digest, of its contents if it was shipped and
 * else of its name, so no name from outside ever becomes a path. A stored file is a preamble, the
 * length of the contents in 64 bits, the contents, and a KeptFile record.
 *
 * A job holds its shipped files by hard links. One that no job holds goes after a grace time. */
#pragma once

#include "proto/message.h"
#include "scheduler/artifacts/records.h"

struct mn_shelves;

/* Clears away the transfers that an earlier scheduler left unfinished. */
struct mn_shelves *mn_shelves_new(const struct mn_artifact_disk *disk);
void mn_shelves_free(struct mn_shelves *shelves);

/* These fill `response` with parts from malloc. MN_ETIMEOUT means that the sender should repeat. */
int mn_shelves_put(struct mn_shelves *shelves, uint64_t sender, uint64_t job, const Mn__Put *put,
                   Mn__ArtifactResponse *response, struct mn_error *err);
int mn_shelves_get(struct mn_shelves *shelves, uint64_t job, const Mn__Get *get,
                   Mn__ArtifactResponse *response, struct mn_error *err);
int mn_shelves_list(struct mn_shelves *shelves, uint64_t job, const Mn__List *list,
                    Mn__ArtifactResponse *response, struct mn_error *err);

/* The outputs of earlier attempts, and of earlier tasks. */
void mn_shelves_discard_before(struct mn_shelves *shelves, uint64_t job, uint32_t attempt,
                               uint64_t task);

/* `job_files` may be NULL. */
void mn_shelves_hold(struct mn_shelves *shelves, uint64_t job, const Mn__JobFiles *job_files);
void mn_shelves_end_job(struct mn_shelves *shelves, uint64_t job);
void mn_shelves_forget_job(struct mn_shelves *shelves, uint64_t job);

/* Drops abandoned transfers and files that no job holds. Returns when to call it again. */
int64_t mn_shelves_tidy(struct mn_shelves *shelves);
