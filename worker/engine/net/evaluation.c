#include "worker/engine/net/evaluation.h"

#include <math.h>
#include <stdlib.h>

#include "lib/base/memory.h"

static int list_scores(const struct mn_net *net, struct mn_evaluation *out, float **values,
                       struct mn_error *err) {
    size_t largest = 1;
    out->scores = mn_alloc(mn_net_blob_count(net), sizeof *out->scores);
    for (size_t i = 0; i < mn_net_blob_count(net); i++) {
        const struct mn_blob_info *blob = mn_net_blob(net, i);
        if (!blob->is_output) continue;
        size_t count = mn_shape_count(&blob->shape);
        double *means = calloc(count, sizeof *means);
        if (!means) return mn_fail(err, MN_ENOMEM, "out of memory for output \"%s\"", blob->name);
        out->scores[out->score_count++] = (struct mn_score){blob->name, count, means};
        largest = MN_MAX(largest, count);
    }
    *values = calloc(largest, sizeof **values);
    return *values ? MN_OK : mn_fail(err, MN_ENOMEM, "out of memory for the net's outputs");
}

static int add_batch(struct mn_net *net, struct mn_pass pass, float *values,
                     struct mn_evaluation *sums, struct mn_error *err) {
    float loss;
    MN_TRY(mn_net_run(net, &pass, &loss, err));
    sums->loss += loss;
    struct mn_score *score = sums->scores;
    for (size_t i = 0; i < mn_net_blob_count(net); i++) {
        if (!mn_net_blob(net, i)->is_output) continue;
        MN_TRY(mn_net_read_blob(net, i, values, err));
        for (size_t j = 0; j < score->count; j++) score->means[j] += values[j];
        score++;
    }
    return MN_OK;
}

int mn_evaluate(struct mn_net *net, uint64_t first_batch, uint64_t batch_count,
                struct mn_evaluation *out, struct mn_error *err) {
    *out = (struct mn_evaluation){0};
    float *values = NULL;
    int code = list_scores(net, out, &values, err);
    for (uint64_t i = 0; code == MN_OK && i < batch_count; i++) {
        if (i == 0) mn_net_prefetch(net, first_batch);
        if (i + 1 < batch_count) mn_net_prefetch(net, first_batch + i + 1);
        struct mn_pass pass = {.batch = first_batch + i, .same_weights = i > 0};
        code = add_batch(net, pass, values, out, err);
    }
    for (size_t i = 0; batch_count && i < out->score_count; i++)
        for (size_t j = 0; j < out->scores[i].count; j++)
            out->scores[i].means[j] /= (double)batch_count;
    if (batch_count) out->loss /= (double)batch_count;
    free(values);
    if (code != MN_OK) mn_evaluation_clear(out);
    return code;
}

void mn_evaluation_clear(struct mn_evaluation *evaluation) {
    for (size_t i = 0; i < evaluation->score_count; i++) free(evaluation->scores[i].means);
    free(evaluation->scores);
    *evaluation = (struct mn_evaluation){0};
}

static json_t *number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *mn_evaluation_json(const struct mn_evaluation *evaluation) {
    json_t *scores = json_object();
    for (size_t i = 0; i < evaluation->score_count; i++) {
        const struct mn_score *score = &evaluation->scores[i];
        json_t *value = score->count == 1 ? number(score->means[0]) : json_array();
        for (size_t j = 0; score->count > 1 && j < score->count; j++)
            json_array_append_new(value, number(score->means[j]));
        json_object_set_new(scores, score->name, value);
    }
    return scores;
}
