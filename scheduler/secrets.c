#include "scheduler/secrets.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { VERSION = 1, LARGEST_BYTES = 64 << 20 };

struct header {
    char magic[8];
    uint64_t version;
};
static const struct header current = {"MNSECRET", VERSION};

#define FOLDER "%s/secrets"

static struct mn_path path_of(const struct mn_secrets *secrets, uint64_t job) {
    return mn_path(FOLDER "/job-%" PRIu64, secrets->state_folder, job);
}

int mn_secrets_put(struct mn_secrets *secrets, uint64_t job, const uint8_t *spec, size_t bytes,
                   struct mn_error *err) {
    struct mn_path folder = mn_path(FOLDER, secrets->state_folder);
    if (mkdir(folder.text, 0700) == 0) mn_sync_folder_of(folder.text);
    size_t checked = sizeof current + bytes;
    char *contents = mn_alloc(checked + sizeof(uint64_t), 1);
    memcpy(mempcpy(contents, &current, sizeof current), spec, bytes);
    memcpy(contents + checked, &(uint64_t){XXH3_64bits(contents, checked)}, sizeof(uint64_t));
    int code =
        mn_file_write(path_of(secrets, job).text, contents, checked + sizeof(uint64_t), 0600, err);
    free(contents);
    return code;
}

static int check(const char *path, const char *contents, size_t bytes, struct mn_error *err) {
    struct header header;
    uint64_t checksum;
    if (bytes < sizeof header + sizeof checksum)
        return mn_fail(err, MN_EINVAL, "%s is truncated", path);
    memcpy(&header, contents, sizeof header);
    memcpy(&checksum, contents + bytes - sizeof checksum, sizeof checksum);
    if (memcmp(header.magic, current.magic, sizeof header.magic) == 0 && header.version != VERSION)
        return mn_fail(err, MN_EINVAL,
                       "%s has format version %" PRIu64 ", but this monsoon reads version %d", path,
                       header.version, VERSION);
    if (checksum == XXH3_64bits(contents, bytes - sizeof checksum)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s is damaged", path);
}

int mn_secrets_get(struct mn_secrets *secrets, uint64_t job, const uint8_t **spec, size_t *bytes,
                   struct mn_error *err) {
    struct mn_path path = path_of(secrets, job);
    mn_replace_text(&secrets->contents, NULL);
    MN_TRY(mn_file_read(path.text, LARGEST_BYTES, &secrets->contents, bytes, err));
    MN_TRY(check(path.text, secrets->contents, *bytes, err));
    *spec = (const uint8_t *)secrets->contents + sizeof current;
    *bytes -= sizeof current + sizeof(uint64_t);
    return MN_OK;
}

void mn_secrets_remove(const struct mn_secrets *secrets, uint64_t job) {
    unlink(path_of(secrets, job).text);
}

void mn_secrets_sweep(const struct mn_secrets *secrets,
                      bool (*is_open)(void *context, uint64_t job), void *context) {
    DIR *folder = opendir(mn_path(FOLDER, secrets->state_folder).text);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int64_t job;
        bool is_needed = strncmp(entry->d_name, "job-", 4) == 0 &&
                         mn_parse_integer(entry->d_name + 4, &job) &&
                         is_open(context, (uint64_t)job);
        if (!is_needed) unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}
