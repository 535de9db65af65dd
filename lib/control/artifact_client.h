/* A line to the scheduler's artifact store, which keeps jobs' shipped files, outputs and logs.
 * Calls block, repeat what is lost, and outlast a restart of the scheduler. One thread at a time
 * may use one. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "lib/transport/digest.h"
#include "proto/message.h"

struct mn_artifact_client;

/* A call gives MN_ETIMEOUT after `patience_ms` (or MN_NEVER) with no answer, and says on standard
 * error every few seconds before that what it is waiting for. A refusal is MN_ECLUSTER. */
int mn_artifacts_dial(const struct mn_cluster *cluster, int64_t patience_ms,
                      struct mn_artifact_client **out, struct mn_error *err);
void mn_artifacts_hang_up(struct mn_artifact_client *line);

/* Has `moved` called after each chunk of a file, with that chunk's end; NULL turns it off. */
void mn_artifacts_watch(struct mn_artifact_client *line,
                        void (*moved)(void *context, uint64_t offset), void *context);

/* One exchange. The response lasts until the next call on this line. */
int mn_artifacts_ask(struct mn_artifact_client *line, Mn__ArtifactRequest *request,
                     const Mn__ArtifactResponse **response, struct mn_error *err);

/* A pointer to a request, good until the end of the block. */
#define MN_ARTIFACT_REQUEST(job_id, CASE, field, body)                                             \
    (&(Mn__ArtifactRequest){MN_MESSAGE(artifact_request), .has_job = true, .job = (job_id),        \
                            .body_case = MN__ARTIFACT_REQUEST__BODY_##CASE, .field = (body)})

struct mn_artifact_place {
    uint64_t job; /* 0 for the shipped shelf */
    Mn__Shelf shelf;
};

/* Sends `file->bytes` from the start of `fd`, and returns once they are safe. A shipped file needs
 * its digest, and is not sent if the artifact store has it. An entry with a location takes no `fd`.
 */
int mn_artifacts_put(struct mn_artifact_client *line, struct mn_artifact_place place,
                     const Mn__KeptFile *file, int fd, struct mn_error *err);

/* Writes the file to `path` if its digest is right, and else leaves `path` as it was. */
int mn_artifacts_get(struct mn_artifact_client *line, struct mn_artifact_place place,
                     const Mn__KeptFile *file, const char *path, struct mn_error *err);

/* A file being read a chunk at a time. Set `place` and `file`; the rest starts as zeros. */
struct mn_artifacts_download {
    struct mn_artifact_place place;
    const Mn__KeptFile *file; /* its name is enough, or a shipped file's digest */
    uint64_t offset, bytes;   /* `bytes` is the whole file's, from the first chunk on */
    bool is_done;

    struct mn_digest expected;
    struct mn_digester digester;
};

/* The chunk lasts until the next call on this line. The last one is given only if the digest is
 * right. MN_EWITHDRAWN means that the file was replaced meanwhile. */
int mn_artifacts_read(struct mn_artifact_client *line, struct mn_artifacts_download *download,
                      ProtobufCBinaryData *chunk, struct mn_error *err);

struct mn_artifact_listing {
    Mn__KeptFile **files; /* sorted by name */
    size_t count;
    char *output_folder;  /* of the job's JobFiles, or NULL */
    bool has_destination; /* so a file with no location did not get there */
};

/* Release the listing after a failure too. */
int mn_artifacts_list(struct mn_artifact_client *line, struct mn_artifact_place place,
                      struct mn_artifact_listing *listing, struct mn_error *err);
void mn_artifact_listing_release(struct mn_artifact_listing *listing);

/* A place in a job's log. Set `job`; with `cursor` 0, `tail_bytes` skips to near the end. */
struct mn_log_reader {
    uint64_t job, cursor, tail_bytes;
    bool is_at_end;   /* for now */
    bool is_complete; /* and for good */
    bool is_ending;   /* the job has ended, so it will be within a few seconds */
};

struct mn_log_line {
    int64_t time_ms;  /* since 1970 */
    int64_t rank;     /* -1 for the job's own notes */
    const char *text; /* no newline, and no control character but tabs; not always UTF-8 */
};
typedef void mn_log_visitor(void *context, const struct mn_log_line *line);

/* Visits the next lines, a few hundred kilobytes at most, and moves the reader past them. */
int mn_artifacts_read_log(struct mn_artifact_client *line, struct mn_log_reader *reader,
                          mn_log_visitor *visit, void *context, struct mn_error *err);
