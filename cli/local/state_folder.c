#include "cli/local/state_folder.h"

#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/checkpoint_chain.h"
#include "scheduler/core.h"
#include "scheduler/store.h"
#include "server/checkpoints/part_file.h"

struct mn_state_folder {
    char *path;             /* has the servers' folders */
    char *scheduler_folder; /* that, or one in it */
    char *cluster_path;
    Mn__JobRecord *record;
    Mn__Manifest manifest;
    Mn__Restore restore; /* each source's address is the path of a file */
    struct mn_part_reader **readers;
};

/* `folder` is taken as it is, and `pattern` as glob takes it. */
static glob_t find(const char *folder, const char *pattern) {
    char *whole = mn_alloc(2 * strlen(folder) + strlen(pattern) + 2, 1), *at = whole;
    for (const char *c = folder; *c; *at++ = *c++)
        if (strchr("\\*?[", *c)) *at++ = '\\';
    stpcpy(stpcpy(at, "/"), pattern);
    glob_t found = {0};
    glob(whole, 0, NULL, &found);
    free(whole);
    return found;
}

static int find_scheduler(const char *path, struct mn_state_folder *folder, struct mn_error *err) {
    /* As `run` lays it out; as `slurm` does; and the folder that was given to `slurm`. */
    static const char *const places[] = {"jobs.mdb", "scheduler/jobs.mdb",
                                         "monsoon-*/scheduler/jobs.mdb"};
    for (size_t i = 0; i < MN_COUNT(places) && !folder->path; i++) {
        glob_t found = find(path, places[i]);
        size_t count = found.gl_pathc;
        if (count == 1) {
            folder->scheduler_folder = mn_path_folder(found.gl_pathv[0]);
            folder->path = i ? mn_path_folder(folder->scheduler_folder) : mn_copy_text(path);
        }
        globfree(&found);
        if (count > 1)
            return mn_fail(err, MN_EINVAL, "%s has the states of %zu jobs; name one of its folders",
                           path, count);
    }
    if (folder->path) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s is not the --state folder of a run", path);
}

int mn_state_folder_open(const char *path, struct mn_state_folder **out, struct mn_error *err) {
    struct mn_state_folder *folder = *out = mn_alloc(1, sizeof *folder);
    MN_TRY(find_scheduler(path, folder, err));
    if (mn_folder_is_locked(folder->scheduler_folder))
        folder->cluster_path = mn_format("%s/cluster.json", folder->scheduler_folder);
    return MN_OK;
}

void mn_state_folder_close(struct mn_state_folder *folder) {
    if (!folder) return;
    for (size_t i = 0; i < folder->restore.n_sources; i++) {
        mn_part_reader_free(folder->readers[i]);
        mn_message_free(folder->restore.sources[i]);
    }
    mn_message_free(folder->record);
    free(folder->restore.sources);
    free(folder->readers);
    free(folder->cluster_path);
    free(folder->scheduler_folder);
    free(folder->path);
    free(folder);
}

const char *mn_state_folder_live_cluster(const struct mn_state_folder *folder) {
    return folder->cluster_path;
}

static int keep_if_checkpointed(void *context, uint64_t key, const uint8_t *packed, size_t bytes,
                                struct mn_error *err) {
    struct mn_state_folder *folder = context;
    if (key == MN_REGISTRY_KEY) return MN_OK;
    Mn__JobRecord *record = mn__job_record__unpack(NULL, bytes, packed);
    if (!record) return mn_fail(err, MN_EINVAL, "it cannot be read");
    bool has_checkpoint = record->n_checkpoints > 0 && (record->model || record->checkpoint_model);
    mn_message_free(has_checkpoint ? folder->record : record);
    if (has_checkpoint) folder->record = record;
    return MN_OK;
}

static void add_sources(struct mn_state_folder *folder, uint64_t owner, uint64_t checkpoint) {
    char *pattern = mn_format(
        "server-*/checkpoints-*/job-%" PRIu64 "-checkpoint-%" PRIu64 "-part-*", owner, checkpoint);
    glob_t found = find(folder->path, pattern);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        int64_t part;
        if (!mn_parse_integer(strrchr(found.gl_pathv[i], '-') + 1, &part)) continue;
        Mn__ServerAddress file = {MN_MESSAGE(server_address), .address = found.gl_pathv[i]};
        Mn__PartSource source = {MN_MESSAGE(part_source), .part = (uint32_t)part, .server = &file,
                                 .has_checkpoint = true, .checkpoint = checkpoint};
        MN_APPEND(folder->restore.sources, folder->restore.n_sources, mn_message_copy(&source));
    }
    globfree(&found);
    free(pattern);
}

int mn_state_folder_find_checkpoint(struct mn_state_folder *folder, const Mn__JobStatus **job,
                                    const Mn__Manifest **manifest, struct mn_error *err) {
    MN_TRY(mn_store_read_folder(folder->scheduler_folder, keep_if_checkpointed, folder, err));
    const Mn__JobRecord *record = folder->record;
    if (!record) return mn_fail(err, MN_EINVAL, "%s has no checkpoint", folder->path);
    Mn__Checkpoint *checkpoint = record->checkpoints[record->n_checkpoints - 1];
    folder->restore = (Mn__Restore){MN_MESSAGE(restore), .checkpoint = checkpoint};
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        add_sources(folder, mn_checkpoint_owner(checkpoint, record->status->id),
                    mn_checkpoint_link(checkpoint, i)->id);
    folder->readers = mn_alloc(folder->restore.n_sources, sizeof *folder->readers);
    folder->manifest =
        (Mn__Manifest){MN_MESSAGE(manifest), .restore = &folder->restore,
                       .model = record->model ? record->model : record->checkpoint_model};
    *job = record->status;
    *manifest = &folder->manifest;
    return MN_OK;
}

int mn_state_folder_read(void *context, size_t source, const Mn__Fetch *fetch, void **data,
                         size_t *bytes, struct mn_error *err) {
    struct mn_state_folder *folder = context;
    struct mn_part_name name = {fetch->key->job, fetch->key->checkpoint, fetch->key->part};
    if (!folder->readers[source])
        MN_TRY(mn_part_reader_open(folder->restore.sources[source]->server->address, name,
                                   fetch->iteration, &folder->readers[source], err));
    return mn_part_reader_read(folder->readers[source], fetch->chunk, fetch->plane, data, bytes,
                               err);
}
