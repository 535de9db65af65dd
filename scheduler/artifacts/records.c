#include "scheduler/artifacts/records.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { MAX_RECORD_BYTES = 1 << 20, RESERVE_BYTES = 64 << 20 };

struct preamble {
    char letters[8];
    uint32_t version;
};

int mn_write_at(int fd, const void *data, size_t bytes, uint64_t offset, const char *path,
                struct mn_error *err) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = pwrite(fd, (const char *)data + done, bytes - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR) return mn_fail_errno(err, "cannot write %s", path);
        if (put > 0) done += (size_t)put;
    }
    return MN_OK;
}

bool mn_read_at(int fd, void *data, size_t bytes, uint64_t offset) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(fd, (char *)data + done, bytes - done, (off_t)(offset + done));
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        if (got > 0) done += (size_t)got;
    }
    return true;
}

int mn_preamble_write(int fd, const char letters[8], const char *path, struct mn_error *err) {
    struct preamble preamble = {.version = htole32(MN_ARTIFACT_VERSION)};
    memcpy(preamble.letters, letters, sizeof preamble.letters);
    return mn_write_at(fd, &preamble, MN_PREAMBLE_BYTES, 0, path, err);
}

int mn_preamble_check(int fd, const char letters[8], const char *path, struct mn_error *err) {
    struct preamble preamble;
    if (!mn_read_at(fd, &preamble, MN_PREAMBLE_BYTES, 0) ||
        memcmp(preamble.letters, letters, sizeof preamble.letters) != 0)
        return mn_fail(err, MN_EIO, "%s is damaged", path);
    if (le32toh(preamble.version) <= MN_ARTIFACT_VERSION) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s has format version %" PRIu32 ", and this monsoon reads %d",
                   path, le32toh(preamble.version), MN_ARTIFACT_VERSION);
}

int mn_record_write(int fd, const void *message, uint64_t *offset, const char *path,
                    struct mn_error *err) {
    size_t bytes = protobuf_c_message_get_packed_size(message);
    uint8_t *record = mn_alloc(MN_RECORD_HEAD_BYTES + bytes, 1);
    protobuf_c_message_pack(message, record + MN_RECORD_HEAD_BYTES);
    uint32_t head[] = {htole32((uint32_t)bytes),
                       htole32(XXH32(record + MN_RECORD_HEAD_BYTES, bytes, 0))};
    memcpy(record, head, sizeof head);
    int code = mn_write_at(fd, record, sizeof head + bytes, *offset, path, err);
    if (code == MN_OK) *offset += sizeof head + bytes;
    free(record);
    return code;
}

void *mn_record_read(int fd, const ProtobufCMessageDescriptor *type, uint64_t *offset) {
    uint32_t head[2];
    if (!mn_read_at(fd, head, sizeof head, *offset)) return NULL;
    size_t bytes = le32toh(head[0]);
    if (bytes > MAX_RECORD_BYTES) return NULL;
    uint8_t *packed = mn_alloc(bytes + 1, 1);
    bool is_whole = mn_read_at(fd, packed, bytes, *offset + sizeof head) &&
                    XXH32(packed, bytes, 0) == le32toh(head[1]);
    void *message = is_whole ? protobuf_c_message_unpack(type, NULL, bytes, packed) : NULL;
    if (message) *offset += sizeof head + bytes;
    free(packed);
    return message;
}

int mn_artifacts_check_room(const struct mn_artifact_disk *disk, uint64_t bytes,
                            struct mn_error *err) {
    struct statvfs info;
    if (statvfs(disk->folder, &info) != 0 || info.f_blocks == 0) return MN_OK;
    uint64_t room = (uint64_t)info.f_bavail * info.f_frsize;
    uint64_t reserve = MN_MIN(RESERVE_BYTES, (uint64_t)info.f_blocks * info.f_frsize / 8);
    if (room >= reserve && room - reserve >= bytes) return MN_OK;
    return mn_fail(
        err, bytes <= (uint64_t)info.f_blocks * info.f_frsize - reserve ? MN_ENOMEM : MN_EIO,
        "the scheduler's disk has no room for %" PRIu64
        " bytes more in %s; remove the folders of ended jobs under jobs/ there, or lower --history",
        bytes, disk->folder);
}

struct mn_path mn_artifacts_job_path(const struct mn_artifact_disk *disk, uint64_t job,
                                     const char *name) {
    return mn_path("%s/jobs/%" PRIu64 "%s%s", disk->folder, job, *name ? "/" : "", name);
}

void mn_artifacts_make_way(const struct mn_artifact_disk *disk, const char *path) {
    char *way = mn_copy_text(path);
    for (char *slash = way + strlen(disk->folder); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(way, 0700) == 0 && disk->is_durable) mn_sync_folder_of(way);
        *slash = '/';
    }
    free(way);
}

int64_t mn_wall_clock_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}
