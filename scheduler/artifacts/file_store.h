/* The artifact store's files. Each is stored under a digest, of its contents if it was shipped and
 * else of its name, so no name from outside ever becomes a path. A stored file is a preamble, the
 * length of the contents in 64 bits, the contents, and a KeptFile record.
 *
 * A job holds its shipped files by hard links. One that no job holds goes after a grace time. */
#pragma once

#include "proto/message.h"
#include "scheduler/artifacts/records.h"

struct mn_file_store;

/* Clears away the transfers that an earlier scheduler left unfinished. */
struct mn_file_store *mn_file_store_new(const struct mn_artifact_disk *disk);
void mn_file_store_free(struct mn_file_store *store);

/* These fill `response` with parts from malloc. MN_ETIMEOUT means that the sender should repeat. */
int mn_file_store_put(struct mn_file_store *store, uint64_t sender, uint64_t job,
                      const Mn__Put *put, Mn__ArtifactResponse *response, struct mn_error *err);
int mn_file_store_get(struct mn_file_store *store, uint64_t job, const Mn__Get *get,
                      Mn__ArtifactResponse *response, struct mn_error *err);
int mn_file_store_list(struct mn_file_store *store, uint64_t job, const Mn__List *list,
                       Mn__ArtifactResponse *response, struct mn_error *err);

/* The outputs of earlier attempts, and of earlier tasks. */
void mn_file_store_discard_before(struct mn_file_store *store, uint64_t job, uint32_t attempt,
                                  uint64_t task);

/* `job_files` may be NULL. */
void mn_file_store_hold(struct mn_file_store *store, uint64_t job, const Mn__JobFiles *job_files);
void mn_file_store_end_job(struct mn_file_store *store, uint64_t job);
void mn_file_store_forget_job(struct mn_file_store *store, uint64_t job);

/* Drops abandoned transfers and files that no job holds. Returns when to call it again. */
int64_t mn_file_store_tidy(struct mn_file_store *store);
