#include "worker/engine/net/evaluation_json.h"

#include <math.h>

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
