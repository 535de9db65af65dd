#include "cli/jobs/fetch.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/commands.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"
#include "lib/storage/store.h"
#include "lib/storage/url.h"

enum { LOOK_MS = 20, COMPLAINT_MS = 3000, QUIET_PATIENCE_MS = 60000 };

struct fetch {
    uint64_t job;
    const char *folder;    /* NULL for the job's relative --output, or else job-ID */
    struct mn_words names; /* patterns or folders; none means all */
    bool only_lists, as_json;
    bool is_quiet; /* nothing goes to standard output */
};

static bool matches(const char *pattern, const char *name) {
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, FNM_LEADING_DIR) == 0;
}

static bool is_wanted(const struct fetch *fetch, const char *name) {
    for (size_t i = 0; i < fetch->names.count; i++)
        if (matches(fetch->names.items[i], name)) return true;
    return fetch->names.count == 0;
}

static bool has_contents(const Mn__KeptFile *file, const char *path) {
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode) || (uint64_t)info.st_size != file->bytes)
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct mn_digest digest;
    bool is_same = fd >= 0 && mn_digest_of_file(fd, &digest, &(uint64_t){0}) &&
                   mn_digest_is(&digest, file->digest);
    if (fd >= 0) close(fd);
    return is_same;
}

static int copy_from_location(const Mn__KeptFile *file, const char *path, struct mn_error *err) {
    struct mn_object object = {0};
    struct mn_output output = {0};
    int code = mn_store_find(file->location, &object, NULL, err);
    if (code == MN_OK) code = mn_output_open(&output, path, file->is_executable ? 0777 : 0666, err);
    if (code == MN_OK) code = mn_store_read(&object, 0, fileno(output.stream), err);
    if (code == MN_OK && !strstr(file->name, "tfevents") &&
        !has_contents(file, output.temporary_path))
        code = mn_fail(err, MN_EINVAL,
                       "%s is not the file that the job wrote there; it has been replaced, or the "
                       "worker has another disk",
                       file->location);
    if (code == MN_OK) code = mn_output_commit(&output, err);
    mn_output_discard(&output);
    mn_object_release(&object);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "%s went straight to --output", file->name);
}

static bool append_rest(const char *path, const char *longer_path) {
    enum { LIMIT_BYTES = 1 << 28 };
    char *start = NULL, *all = NULL;
    size_t start_bytes, bytes;
    struct mn_error ignored;
    bool has_grown = mn_file_read(longer_path, LIMIT_BYTES, &all, &bytes, &ignored) == MN_OK &&
                     mn_file_read(path, bytes, &start, &start_bytes, &ignored) == MN_OK &&
                     memcmp(start, all, start_bytes) == 0;
    FILE *file = has_grown ? fopen(path, "ae") : NULL;
    bool is_done =
        file && fwrite(all + start_bytes, 1, bytes - start_bytes, file) == bytes - start_bytes;
    if (file) is_done &= fclose(file) == 0;
    free(start);
    free(all);
    return is_done;
}

/* A running TensorBoard keeps an event file open, and would not see one that took its place. */
static int grow(struct mn_artifact_client *line, struct mn_artifact_place place,
                const Mn__KeptFile *file, const char *path, struct mn_error *err) {
    char *folder = mn_path_folder(path),
         *fresh = mn_format("%s/.monsoon-%d", folder, (int)getpid());
    int code = mn_artifacts_get(line, place, file, fresh, err);
    if (code == MN_OK && !append_rest(path, fresh) && rename(fresh, path) != 0)
        code = mn_fail_errno(err, "cannot write %s", path);
    unlink(fresh);
    free(fresh);
    free(folder);
    return code;
}

static int bring(struct mn_artifact_client *line, uint64_t job, const Mn__KeptFile *file,
                 const char *path, struct mn_error *err) {
    if (!mn_is_inner_path(file->name))
        return mn_fail(err, MN_EINVAL, "\"%s\" would lie outside the folder", file->name);
    MN_TRY(mn_make_folder_of(path, err));
    if (has_contents(file, path)) return MN_OK;
    if (file->location) return copy_from_location(file, path, err);
    struct mn_artifact_place place = {job, MN__SHELF__OUTPUTS};
    if (strstr(mn_path_name(path), "tfevents")) return grow(line, place, file, path, err);
    return mn_artifacts_get(line, place, file, path, err);
}

/* Someone else's job must not choose where our files go. */
static char *choose_folder(const struct fetch *fetch, const char *jobs_own) {
    if (fetch->folder) return mn_copy_text(fetch->folder);
    if (jobs_own && mn_is_inner_path(jobs_own) && jobs_own[0] != '.') return mn_copy_text(jobs_own);
    return mn_format("job-%" PRIu64, fetch->job);
}

static json_t *describe(const Mn__KeptFile *file, const char *path) {
    json_t *entry =
        json_pack("{so sI}", "name", mn_json_text(file->name), "bytes", (json_int_t)file->bytes);
    if (file->location) json_object_set_new(entry, "location", mn_json_text(file->location));
    if (path) json_object_set_new(entry, "path", mn_json_text(path));
    return entry;
}

static void show(const struct fetch *fetch, json_t *all, const char *folder) {
    size_t count = json_array_size(all);
    if (fetch->is_quiet && count)
        mn_log("Fetched %zu file%s to %s", count, count == 1 ? "" : "s", folder);
    if (fetch->as_json) mn_print_json(json_incref(all));
    for (size_t i = 0; !fetch->is_quiet && !fetch->as_json && i < count; i++) {
        const char *name = NULL, *location = NULL, *path = NULL;
        json_int_t bytes = 0;
        json_unpack(json_array_get(all, i), "{ss sI s?s s?s}", "name", &name, "bytes", &bytes,
                    "location", &location, "path", &path);
        if (path)
            mn_print_line("%s", path);
        else
            mn_print_line("%12lld  %s", bytes, location ? location : name);
    }
}

static int check_names(const struct fetch *fetch, const struct mn_artifact_listing *listing,
                       struct mn_error *err) {
    for (size_t i = 0; i < fetch->names.count; i++) {
        size_t j = 0;
        while (j < listing->count && !matches(fetch->names.items[i], listing->files[j]->name)) j++;
        if (j == listing->count)
            return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no output \"%s\"; see --list",
                           fetch->job, fetch->names.items[i]);
    }
    return MN_OK;
}

/* One file's failure does not keep the others back. The last failure is the result. */
static int bring_all(struct mn_artifact_client *line, const struct fetch *fetch,
                     const struct mn_artifact_listing *listing, struct mn_error *err) {
    char *folder = choose_folder(fetch, listing->output_folder);
    json_t *all = json_array();
    int result =
        listing->count && !fetch->only_lists ? mn_make_writable_folder(folder, err) : MN_OK;
    bool can_go_on = result == MN_OK;
    uint64_t bytes = 0;
    for (size_t i = 0; i < listing->count; i++)
        if (is_wanted(fetch, listing->files[i]->name)) bytes += listing->files[i]->bytes;
    struct mn_transfer transfer;
    mn_transfer_begin(&transfer, line, "MB fetched", bytes);
    for (size_t i = 0; can_go_on && i < listing->count; i++) {
        const Mn__KeptFile *file = listing->files[i];
        if (!is_wanted(fetch, file->name)) continue;
        char *path = mn_format("%s/%s", folder, file->name);
        struct mn_error failure;
        int code = fetch->only_lists ? MN_OK : bring(line, fetch->job, file, path, &failure);
        if (code == MN_OK)
            json_array_append_new(all, describe(file, fetch->only_lists ? NULL : path));
        if (code == MN_OK) mn_transfer_count_file(&transfer, file->bytes);
        if (code != MN_OK && result != MN_OK) mn_progress_log(transfer.progress, "%s", err->text);
        if (code != MN_OK) *err = failure, result = code;
        can_go_on = code != MN_ETIMEOUT;
        free(path);
    }
    mn_transfer_end(&transfer);
    show(fetch, all, folder);
    json_decref(all);
    free(folder);
    return result;
}

static int fetch_outputs(struct mn_artifact_client *line, const struct fetch *fetch,
                         struct mn_error *err) {
    struct mn_artifact_listing listing;
    int code = mn_artifacts_list(line, (struct mn_artifact_place){fetch->job, MN__SHELF__OUTPUTS},
                                 &listing, err);
    if (code == MN_OK) code = check_names(fetch, &listing, err);
    if (code == MN_OK && listing.count == 0) mn_log("Job %" PRIu64 " has no outputs", fetch->job);
    if (code == MN_OK) code = bring_all(line, fetch, &listing, err);
    mn_artifact_listing_release(&listing);
    return code;
}

int mn_fetch_quietly(const char *cluster_path, uint64_t job, const char *folder,
                     struct mn_error *err) {
    struct mn_artifact_client *line;
    MN_TRY(mn_dial_artifacts(cluster_path, QUIET_PATIENCE_MS, &line, err));
    int code = fetch_outputs(line, &(struct fetch){job, folder, .is_quiet = true}, err);
    mn_artifacts_hang_up(line);
    return code;
}

static void skip_line(void *context, const struct mn_log_line *line) {
    (void)context, (void)line;
}

/* A job ends before its stopped tasks do. Each ends its log only once it has delivered its outputs.
 */
static int await_stopped_tasks(struct mn_artifact_client *line, uint64_t job, int64_t timeout_s,
                               struct mn_error *err) {
    struct mn_log_reader log = {.job = job, .tail_bytes = 1};
    int64_t start_ms = mn_now_ms();
    for (int64_t complaint_ms = start_ms + COMPLAINT_MS;; usleep(1000 * LOOK_MS)) {
        MN_TRY(mn_artifacts_read_log(line, &log, skip_line, NULL, err));
        if (!log.is_ending) return MN_OK;
        if (timeout_s && mn_now_ms() >= start_ms + 1000 * timeout_s)
            return mn_fail(err, MN_ETIMEOUT,
                           "timed out waiting for the outputs of job %" PRIu64 "'s stopped tasks",
                           job);
        if (mn_now_ms() < complaint_ms) continue;
        mn_log("Still waiting for the outputs of job %" PRIu64 "'s stopped tasks", job);
        complaint_ms += COMPLAINT_MS;
    }
}

static int read_arguments(const struct mn_words *words, struct fetch *fetch, struct mn_error *err) {
    if (words->count == 0 || words->count > (fetch->folder ? 1 : 2))
        return mn_fail(err, MN_EUSAGE, "usage: monsoon fetch ID [DIR] [FLAGS]");
    MN_TRY(mn_parse_job(words->items[0], &fetch->job, err));
    if (words->count == 2) fetch->folder = words->items[1];
    return MN_OK;
}

int mn_command_fetch(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    struct fetch fetch = {0};
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(remote),
        MN_JSON_FLAG(remote),
        {"output", "DIR", "Where to put them (default: the job's relative --output, or job-ID)",
         .text = &fetch.folder},
        {"only", "PATTERN", "Only the outputs that match, such as '*.caffemodel'; may be repeated",
         .repeated = &fetch.names},
        {"list", NULL, "List them with their sizes instead", .present = &fetch.only_lists},
        {0}};
    const struct mn_usage usage = {
        .command = "fetch",
        .synopsis = "ID [DIR] [FLAGS]",
        .about = "Brings the outputs that a job has so far, and prints their paths.",
        .example = "monsoon fetch 7 --output trained --cluster cluster.json",
        .flags = flags,
        .positional = &remote.words};
    struct mn_artifact_client *line = NULL;
    int code = mn_flags_parse(&usage, argc, argv, err);
    fetch.as_json = remote.as_json;
    if (code == MN_OK) code = read_arguments(&remote.words, &fetch, err);
    if (code == MN_OK)
        code =
            mn_dial_artifacts(remote.cluster_path, mn_artifacts_patience_ms(&remote), &line, err);
    if (code == MN_OK) code = await_stopped_tasks(line, fetch.job, remote.timeout_s, err);
    if (code == MN_OK) code = fetch_outputs(line, &fetch, err);
    mn_artifacts_hang_up(line);
    free(fetch.names.items);
    mn_remote_close(&remote);
    return code;
}
