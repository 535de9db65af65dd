#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/inference/collector.h"
#include "worker/engine/net/evaluation.h"

struct scores {
    struct mn_collector collector;
    bool as_json;
    char *path;
    struct mn_evaluation sums; /* owns its names */
    uint64_t batch_count;
};

static int add(struct mn_collector *collector, const Mn__BatchResult *result,
               struct mn_error *err) {
    struct scores *scores = (struct scores *)collector;
    struct mn_evaluation *sums = &scores->sums;
    scores->batch_count++;
    for (size_t i = 0; i < result->n_blobs; i++) {
        const Mn__BlobValues *blob = result->blobs[i];
        size_t count = blob->values.len / sizeof(float);
        if (i == sums->score_count)
            MN_APPEND(
                sums->scores, sums->score_count,
                (struct mn_score){mn_copy_text(blob->name), count, calloc(count, sizeof(double))});
        struct mn_score *score = &sums->scores[i];
        if (!score->means)
            return mn_fail(err, MN_ENOMEM, "out of memory for output \"%s\"", blob->name);
        if (count != score->count)
            return mn_fail(err, MN_EINVAL, "output \"%s\" changes its size", blob->name);
        for (size_t j = 0; j < count; j++) score->means[j] += ((const float *)blob->values.data)[j];
    }
    return MN_OK;
}

static void write_json(const struct scores *scores, FILE *stream) {
    json_t *result = json_pack("{s:I, s:o}", "iterations", (json_int_t)scores->batch_count, "test",
                               mn_evaluation_json(&scores->sums));
    json_dumpf(result, stream, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    fputc('\n', stream);
    json_decref(result);
}

static int finish(struct mn_collector *collector, struct mn_error *err) {
    struct scores *scores = (struct scores *)collector;
    for (size_t i = 0; i < scores->sums.score_count; i++) {
        struct mn_score *score = &scores->sums.scores[i];
        for (size_t j = 0; j < score->count; j++) score->means[j] /= (double)scores->batch_count;
        if (scores->as_json) continue;
        printf("%s =", score->name);
        for (size_t j = 0; j < score->count; j++) printf(" %.6g", score->means[j]);
        putchar('\n');
    }
    if (scores->as_json) write_json(scores, stdout);
    if (!scores->path) return MN_OK;
    struct mn_output output;
    MN_TRY(mn_output_open(&output, scores->path, 0666, err));
    write_json(scores, output.stream);
    return mn_output_commit(&output, err);
}

static void free_scores(struct mn_collector *collector) {
    struct scores *scores = (struct scores *)collector;
    for (size_t i = 0; i < scores->sums.score_count; i++) free((char *)scores->sums.scores[i].name);
    mn_evaluation_clear(&scores->sums);
    free(scores->path);
    free(scores);
}

int mn_score_collector_new(bool as_json, const char *folder, struct mn_collector **out,
                           struct mn_error *err) {
    if (folder) MN_TRY(mn_make_writable_folder(folder, err));
    struct scores *scores = mn_alloc(1, sizeof *scores);
    *scores = (struct scores){{add, finish, free_scores},
                              as_json,
                              .path = folder ? mn_format("%s/test.json", folder) : NULL};
    *out = &scores->collector;
    return MN_OK;
}
