#include "kernels/cuda/tuning.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/text.h"

enum { NONE = -1, TIMED_REPEATS = 2, LARGEST_RECORD_BYTES = 1 << 14 };

/* A record is a file: the choice on the first line, then the key, whose hash names the file. */
struct record {
    char *key;
    char *path; /* NULL if the user has no cache folder */
};

static struct record record_of(const struct mn_gpu *gpu, const char *problem) {
    struct record record = {
        .key = mn_format("monsoon " MN_VERSION ", %s, %d SMs, cuDNN %zu, %s\n%s\n",
                         gpu->properties.name, gpu->properties.multiProcessorCount,
                         cudnnGetVersion(), mn_precision_names[gpu->config.precision], problem)};
    uint64_t hash = 0;
    for (const char *at = record.key; *at; at++) hash = mn_random_bits(hash, (uint8_t)*at);
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (cache && *cache)
        record.path = mn_format("%s/monsoon/plans/%016" PRIx64, cache, hash);
    else if (home && *home)
        record.path = mn_format("%s/.cache/monsoon/plans/%016" PRIx64, home, hash);
    return record;
}

static int recall(const struct record *record, int candidate_count) {
    struct mn_error unused;
    char *text = NULL, *rest;
    size_t bytes;
    if (!record->path || mn_file_read(record->path, LARGEST_RECORD_BYTES, &text, &bytes, &unused))
        return NONE;
    long choice = strtol(text, &rest, 10);
    bool is_sound = rest != text && *rest == '\n' && strcmp(rest + 1, record->key) == 0 &&
                    choice >= 0 && choice < candidate_count;
    free(text);
    return is_sound ? (int)choice : NONE;
}

/* A cache that cannot be written only costs the next start some time. */
static void remember(const struct record *record, int choice) {
    if (!record->path) return;
    struct mn_error unused;
    char *folder = mn_path_folder(record->path), *text = mn_format("%d\n%s", choice, record->key);
    if (mn_make_writable_folder(folder, &unused) == MN_OK)
        mn_file_write(record->path, text, strlen(text), 0644, &unused);
    free(text);
    free(folder);
}

/* A candidate's failure is forgotten, unless it broke the GPU. */
static bool survived(struct mn_gpu *gpu) {
    bool ran = !mn_gpu_failed(gpu);
    gpu->error.code = MN_OK;
    return MN_CUDA(gpu, cudaStreamSynchronize(gpu->compute)) && ran;
}

static bool start(const struct mn_contest *contest, int candidate) {
    bool is_selected = contest->select(contest->context, candidate);
    if (is_selected) contest->queue(contest->context);
    return is_selected;
}

static bool try_out(struct mn_gpu *gpu, const struct mn_contest *contest, int candidate) {
    bool is_started = start(contest, candidate);
    return survived(gpu) && is_started;
}

/* Lack of memory is final here, so the choice does not depend on what else the GPU holds. */
static bool take_first(struct mn_gpu *gpu, const struct mn_contest *contest) {
    for (int i = 0; i < contest->candidate_count && !mn_gpu_failed(gpu); i++) {
        bool is_started = start(contest, i);
        if (gpu->error.code != MN_ENOMEM && survived(gpu) && is_started) return true;
    }
    return false;
}

static void queue_repeats(void *context) {
    const struct mn_contest *contest = context;
    for (int i = 0; i < TIMED_REPEATS; i++) contest->queue(contest->context);
}

/* As a graph, which is how it will run: for a small op, the library's own time on the host would
 * otherwise drown the kernel's. */
static double time_selected(struct mn_gpu *gpu, struct mn_contest contest) {
    double best = mn_gpu_time_as_graph(gpu, queue_repeats, &contest);
    return survived(gpu) ? best : INFINITY;
}

static int find_fastest(struct mn_gpu *gpu, const struct mn_contest *contest) {
    int fastest = NONE;
    double least = INFINITY;
    for (int i = 0; i < contest->candidate_count && !mn_gpu_failed(gpu); i++) {
        double seconds = try_out(gpu, contest, i) ? time_selected(gpu, *contest) : INFINITY;
        if (seconds < least) least = seconds, fastest = i;
    }
    return mn_gpu_failed(gpu) ? NONE : fastest;
}

bool mn_tune(struct mn_gpu *gpu, const struct mn_contest *contest) {
    if (gpu->config.deterministic) return take_first(gpu, contest);
    if (mn_gpu_failed(gpu)) return false;
    struct record record = record_of(gpu, contest->problem);
    int choice = recall(&record, contest->candidate_count);
    bool is_chosen = choice != NONE && try_out(gpu, contest, choice);
    if (!is_chosen) {
        choice = find_fastest(gpu, contest);
        is_chosen = choice != NONE && try_out(gpu, contest, choice);
        if (is_chosen) remember(&record, choice);
    }
    free(record.key);
    free(record.path);
    /* If it was for lack of memory that none ran, this reports it. */
    return is_chosen || take_first(gpu, contest);
}
