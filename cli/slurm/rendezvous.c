#include "cli/slurm/rendezvous.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

enum { LIMIT_BYTES = 256, PATIENCE_TIMEOUTS = 6 };

static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text ? text : "0";
}

/* A batch script may run several jobs, and each must find its own state again. */
static uint32_t digest_of(const struct mn_rendezvous *rendezvous, const char *folder) {
    uint64_t digest = XXH3_64bits(folder, strlen(folder));
    for (int i = 0; i < rendezvous->argc; i++)
        digest = XXH3_64bits_withSeed(rendezvous->argv[i], strlen(rendezvous->argv[i]), digest);
    return (uint32_t)digest;
}

int mn_rendezvous_locate(struct mn_rendezvous *rendezvous, const char *parent,
                         struct mn_error *err) {
    char *here = getcwd(NULL, 0);
    if (!here) return mn_fail_errno(err, "cannot find the working directory");
    uint32_t digest = digest_of(rendezvous, here);
    char *name =
        parent ? mn_format("%s/monsoon-%08" PRIx32, parent, digest)
               : mn_format("monsoon-%" PRId64 "-%08" PRIx32, rendezvous->allocation.job, digest);
    rendezvous->state = mn_path_absolute(name, here);
    rendezvous->is_state_named = parent != NULL;
    free(name);
    free(here);
    rendezvous->cluster_path = mn_format("%s/scheduler/cluster.json", rendezvous->state);
    /* srun's port tells runs apart even if Slurm's numbers have started again. */
    const char *launch = getenv("MONSOON_SLURM_LAUNCH");
    rendezvous->run = launch
                          ? mn_format("%s/run-%s", rendezvous->state, launch)
                          : mn_format("%s/run-%" PRId64 ".%s.%s.%s", rendezvous->state,
                                      rendezvous->allocation.job, variable("SLURM_RESTART_COUNT"),
                                      variable("SLURM_STEP_ID"), variable("SLURM_SRUN_COMM_PORT"));
    return MN_OK;
}

void mn_rendezvous_release(struct mn_rendezvous *rendezvous) {
    free(rendezvous->state);
    free(rendezvous->run);
    free(rendezvous->cluster_path);
}

int64_t mn_rendezvous_patience_ms(const struct mn_rendezvous *rendezvous) {
    return rendezvous->timeout_s * 1000 * PATIENCE_TIMEOUTS;
}

struct mn_rendezvous_path mn_rendezvous_path(const struct mn_rendezvous *rendezvous,
                                             const char *format, ...) {
    char name[128];
    va_list args;
    va_start(args, format);
    vsnprintf(name, sizeof name, format, args);
    va_end(args);
    struct mn_rendezvous_path path;
    snprintf(path.text, sizeof path.text, "%s/%s", rendezvous->run, name);
    return path;
}

bool mn_rendezvous_mark(struct mn_rendezvous_path path) {
    int fd = open(path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0) close(fd);
    return fd >= 0;
}

bool mn_rendezvous_has(struct mn_rendezvous_path path) {
    mn_refresh_folder_of(path.text);
    return access(path.text, F_OK) == 0;
}

static struct mn_rendezvous_path job_mark(const struct mn_rendezvous *rendezvous) {
    struct mn_rendezvous_path path;
    snprintf(path.text, sizeof path.text, "%s/submitted", rendezvous->state);
    return path;
}

bool mn_rendezvous_has_job(const struct mn_rendezvous *rendezvous) {
    return mn_rendezvous_has(job_mark(rendezvous));
}

int mn_rendezvous_note_job(const struct mn_rendezvous *rendezvous, struct mn_error *err) {
    return mn_file_write(job_mark(rendezvous).text, "", 0, 0600, err);
}

uint32_t mn_rendezvous_count_servers(const struct mn_rendezvous *rendezvous) {
    uint32_t count = 0;
    DIR *listing = opendir(rendezvous->state);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        count += strncmp(entry->d_name, "server-", strlen("server-")) == 0;
    if (listing) closedir(listing);
    return count;
}

int mn_rendezvous_write_plan(const struct mn_rendezvous *rendezvous, uint32_t servers,
                             struct mn_error *err) {
    char text[LIMIT_BYTES];
    int bytes = snprintf(text, sizeof text, "%" PRIu32 " %s", servers, MN_VERSION);
    return mn_file_write(mn_rendezvous_path(rendezvous, "plan").text, text, (size_t)bytes, 0600,
                         err);
}

int mn_rendezvous_read_plan(const struct mn_rendezvous *rendezvous, uint32_t *servers,
                            struct mn_error *err) {
    struct mn_rendezvous_path path = mn_rendezvous_path(rendezvous, "plan");
    if (!mn_rendezvous_has(path)) return MN_OK;
    char *text, *release;
    size_t bytes;
    MN_TRY(mn_file_read(path.text, LIMIT_BYTES, &text, &bytes, err));
    long count = strtol(text, &release, 10);
    release += *release == ' ';
    int code = MN_OK;
    if (strcmp(release, MN_VERSION) == 0)
        *servers = (uint32_t)count;
    else
        code = mn_fail(
            err, MN_EINVAL,
            "the scheduler's rank runs monsoon %s, but rank %" PRIu32 " on %s runs monsoon %s; "
            "install the same version everywhere",
            release, rendezvous->allocation.rank, variable("SLURMD_NODENAME"), MN_VERSION);
    free(text);
    return code;
}

void mn_rendezvous_end(const struct mn_rendezvous *rendezvous, struct mn_verdict verdict,
                       const char *last_words) {
    struct mn_rendezvous_path ending = mn_rendezvous_path(rendezvous, "ending");
    if (!mn_rendezvous_mark(ending) && mn_rendezvous_has(ending)) return;
    if (last_words) mn_log("monsoon: %s", last_words);
    /* A link appears whole, and needs no block of a full disk, which may be why the run ends. */
    char text[32];
    snprintf(text, sizeof text, "%d %s", verdict.status, verdict.keeps_state ? "keep" : "clear");
    struct mn_error err;
    if (symlink(text, mn_rendezvous_path(rendezvous, "verdict").text) == 0) return;
    mn_error_set_errno(&err, "cannot tell the other ranks, through %s", rendezvous->run);
    mn_log("monsoon: %s", err.text);
}

void mn_rendezvous_fail(const struct mn_rendezvous *rendezvous, const struct mn_error *err) {
    mn_rendezvous_end(
        rendezvous,
        (struct mn_verdict){err->code == MN_EUSAGE ? 2 : 1, mn_rendezvous_has_job(rendezvous)},
        err->text);
}

bool mn_rendezvous_read_verdict(const struct mn_rendezvous *rendezvous, struct mn_verdict *out) {
    struct mn_rendezvous_path path = mn_rendezvous_path(rendezvous, "verdict");
    char text[32] = "", *rest;
    mn_refresh_folder_of(path.text);
    if (readlink(path.text, text, sizeof text - 1) <= 0) return false;
    out->status = (int)strtol(text, &rest, 10);
    out->keeps_state = strcmp(rest, " clear") != 0;
    return true;
}

void mn_rendezvous_clear(const struct mn_rendezvous *rendezvous, struct mn_verdict verdict) {
    mn_remove_tree(verdict.keeps_state ? rendezvous->run : rendezvous->state);
}
