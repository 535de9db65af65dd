#include "scheduler/file_sizes.h"

#include <dirent.h>
#include <fts.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { SETTLE_MS = 500 /* for the files to be written */, TURN_MS = 10 };

struct mn_file_sizes {
    struct mn_path folder;
    struct due {
        uint64_t job;
        int64_t at_ms;
    } * due;
    size_t due_count;
    int64_t next_ms;
};

struct mn_file_sizes *mn_file_sizes_new(const char *state_folder) {
    struct mn_file_sizes *sizes = mn_alloc(1, sizeof *sizes);
    sizes->folder = mn_path("%s/vault/jobs", state_folder);
    DIR *listing = opendir(sizes->folder.text);
    int64_t job;
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (mn_parse_integer(entry->d_name, &job))
            MN_APPEND(sizes->due, sizes->due_count, (struct due){.job = (uint64_t)job});
    if (listing) closedir(listing);
    return sizes;
}

void mn_file_sizes_free(struct mn_file_sizes *sizes) {
    free(sizes->due);
    free(sizes);
}

static void postpone(struct mn_file_sizes *sizes, uint64_t job, int64_t now_ms) {
    size_t at = 0;
    while (at < sizes->due_count && sizes->due[at].job != job) at++;
    if (at == sizes->due_count) MN_APPEND(sizes->due, sizes->due_count, (struct due){.job = job});
    sizes->due[at].at_ms = now_ms + SETTLE_MS;
    sizes->next_ms = MN_MIN(sizes->next_ms, now_ms + SETTLE_MS);
}

void mn_file_sizes_observe(struct mn_file_sizes *sizes, const struct mn_event *event) {
    if (!event->message || event->message->body_case != MN__ENVELOPE__BODY_ARTIFACT_REQUEST) return;
    const Mn__ArtifactRequest *request = event->message->artifact_request;
    if (request->job && (request->body_case == MN__ARTIFACT_REQUEST__BODY_PUT ||
                         request->body_case == MN__ARTIFACT_REQUEST__BODY_APPEND))
        postpone(sizes, request->job, event->now_ms);
}

void mn_file_sizes_hear(struct mn_file_sizes *sizes, const struct mn_news *news, int64_t now_ms) {
    if (news->kind == MN_NEWS_ENDED) postpone(sizes, news->job, now_ms);
}

/* A file that was sent with several jobs has a link from each, and one more. They share its size.
 */
static uint64_t measure(const struct mn_file_sizes *sizes, uint64_t job) {
    struct mn_path path = mn_path("%s/%" PRIu64, sizes->folder.text, job);
    FTS *walk = fts_open((char *[]){path.text, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    uint64_t bytes = 0;
    for (const FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F)
            bytes +=
                (uint64_t)entry->fts_statp->st_size / MN_MAX(entry->fts_statp->st_nlink - 1, 1);
    if (walk) fts_close(walk);
    return bytes;
}

void mn_file_sizes_tend(struct mn_file_sizes *sizes, struct mn_scheduler *scheduler,
                        int64_t now_ms) {
    if (now_ms < sizes->next_ms) return;
    int64_t end_ms = mn_now_ms() + TURN_MS;
    sizes->next_ms = MN_NEVER;
    for (size_t i = sizes->due_count; i-- > 0;) {
        struct due due = sizes->due[i];
        if (due.at_ms > now_ms || mn_now_ms() >= end_ms) {
            sizes->next_ms = MN_MIN(sizes->next_ms, MN_MAX(due.at_ms, end_ms + 9 * TURN_MS));
            continue;
        }
        if (mn_scheduler_has_retired(scheduler, due.job))
            mn_scheduler_count_files(scheduler, due.job, measure(sizes, due.job));
        sizes->due[i] = sizes->due[--sizes->due_count];
    }
}
