#include "worker/engine/net/weights.h"

#include <stdlib.h>

#include "lib/base/memory.h"

static size_t padded_bytes(const struct mn_param *param) {
    return mn_round_up(mn_shape_count(&param->shape) * sizeof(float), 64);
}

int mn_weights_init(struct mn_weights *weights, const struct mn_param_table *table,
                    struct mn_error *err) {
    *weights = (struct mn_weights){0};
    for (size_t i = 0; i < table->param_count; i++)
        weights->bytes += padded_bytes(&table->params[i]);
    char *next = weights->pages = mn_pages_new(weights->bytes, "the net's parameters", err);
    if (!next) return MN_ENOMEM;
    weights->values = mn_alloc(table->param_count, sizeof *weights->values);
    for (size_t i = 0; i < table->param_count; i++) {
        weights->values[i] = (float *)next;
        next += padded_bytes(&table->params[i]);
    }
    return MN_OK;
}

void mn_weights_clear(struct mn_weights *weights) {
    mn_pages_free(weights->pages, weights->bytes);
    free(weights->values);
    *weights = (struct mn_weights){0};
}
