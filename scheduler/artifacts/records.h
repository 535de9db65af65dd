/* What the artifact store's files are made of. Each begins with eight letters and a version. A
 * record is a protobuf message after its length and checksum. Numbers are 32 bits, little-endian.
 */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <stdint.h>

#include "lib/base/file.h"

enum { MN_ARTIFACT_VERSION = 1, MN_PREAMBLE_BYTES = 12, MN_RECORD_HEAD_BYTES = 8 };

/* Where the artifact store lies. */
struct mn_artifact_disk {
    char *folder;
    bool is_durable;
};

int mn_write_at(int fd, const void *data, size_t bytes, uint64_t offset, const char *path,
                struct mn_error *err);
bool mn_read_at(int fd, void *data, size_t bytes, uint64_t offset);

int mn_preamble_write(int fd, const char letters[8], const char *path, struct mn_error *err);
/* MN_EINVAL for a newer version, and MN_EIO for damage. */
int mn_preamble_check(int fd, const char letters[8], const char *path, struct mn_error *err);

/* Both move `*offset` past the record, if they succeed. A record that is cut short or damaged reads
 * as NULL. Release others with mn_message_free. */
int mn_record_write(int fd, const void *message, uint64_t *offset, const char *path,
                    struct mn_error *err);
void *mn_record_read(int fd, const ProtobufCMessageDescriptor *type, uint64_t *offset);

/* Fails unless `bytes` more would still leave room for the scheduler's own store: with
 * MN_ENOMEM if an emptier disk would do. */
int mn_artifacts_check_room(const struct mn_artifact_disk *disk, uint64_t bytes,
                            struct mn_error *err);

/* The path of `name` in a job's folder. */
struct mn_path mn_artifacts_job_path(const struct mn_artifact_disk *disk, uint64_t job,
                                     const char *name);

/* Makes the folders that lead to `path`, which lies in the artifact store. */
void mn_artifacts_make_way(const struct mn_artifact_disk *disk, const char *path);

int64_t mn_wall_clock_ms(void);
