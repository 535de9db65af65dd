#include "worker/engine/trainer/test_net.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/caffe/model_file.h"

#define UNSHARED SIZE_MAX

static int share_layer(struct mn_tester *test_net, const struct mn_param_owner *layer,
                       const struct mn_param_owner *trained, const struct mn_param *trained_params,
                       struct mn_error *err) {
    const struct mn_param *own_params = mn_net_params(test_net->net)->params;
    if (layer->blob_count != trained->blob_count)
        return mn_fail(err, MN_EINVAL, "has %zu blobs in the TEST net and %zu in the TRAIN net",
                       layer->blob_count, trained->blob_count);
    for (size_t i = 0; i < layer->blob_count; i++) {
        if (!mn_shape_equal(&layer->shapes[i], &trained->shapes[i]))
            return mn_fail(err, MN_EINVAL, "blob %zu is %s in the TEST net and %s in the TRAIN net",
                           i, mn_shape_text(&layer->shapes[i]).text,
                           mn_shape_text(&trained->shapes[i]).text);
        if (own_params[layer->params[i]].is_table != trained_params[trained->params[i]].is_table)
            return mn_fail(err, MN_EINVAL,
                           "blob %zu is a table in only one of the TRAIN and TEST nets", i);
        test_net->trained_params[layer->params[i]] = trained->params[i];
    }
    return MN_OK;
}

static int share_layers(struct mn_tester *test_net, const struct mn_net_spec *spec,
                        const struct mn_param_table *trained, struct mn_error *err) {
    const struct mn_param_table *own = mn_net_params(test_net->net);
    test_net->trained_params = mn_alloc(own->param_count, sizeof *test_net->trained_params);
    for (size_t i = 0; i < own->param_count; i++) test_net->trained_params[i] = UNSHARED;
    for (size_t i = 0; i < own->owner_count; i++) {
        const struct mn_param_owner *layer = &own->owners[i];
        for (size_t j = 0; layer->blob_count > 0 && j < trained->owner_count; j++) {
            const struct mn_param_owner *other = &trained->owners[j];
            if (other->blob_count == 0 || strcmp(layer->layer->name, other->layer->name) != 0)
                continue;
            if (share_layer(test_net, layer, other, trained->params, err) != MN_OK)
                return mn_net_spec_blame(spec, layer->layer, err);
            break;
        }
    }
    return MN_OK;
}

int mn_tester_plan(const struct mn_net_spec *spec, uint64_t seed,
                   const struct mn_param_table *trained, struct mn_tester *test_net,
                   struct mn_error *err) {
    const char **tables = mn_alloc(trained->owner_count, sizeof *tables);
    struct mn_net_config config = {.seed = seed, .tables = tables};
    for (size_t i = 0; i < trained->owner_count; i++) {
        const struct mn_param_owner *owner = &trained->owners[i];
        if (owner->blob_count && trained->params[owner->params[0]].is_table)
            tables[config.table_count++] = owner->layer->name;
    }
    int code = mn_net_plan(spec, &config, &test_net->net, err);
    free(tables);
    return code == MN_OK ? share_layers(test_net, spec, trained, err) : code;
}

void mn_tester_release(struct mn_tester *test_net) {
    mn_net_free(test_net->net);
    mn_pages_free(test_net->own_weights, test_net->own_bytes);
    free(test_net->trained_params);
}

/* Gives every parameter first weights of its own, since a model file is loaded whole. */
static int make_own_weights(struct mn_tester *test_net, const char *weights_paths, float **weights,
                            struct mn_error *err) {
    enum { ALIGNMENT_VALUES = 16 };
    const struct mn_param_table *own = mn_net_params(test_net->net);
    for (size_t i = 0; i < own->param_count; i++)
        test_net->own_bytes +=
            mn_round_up(mn_shape_count(&own->params[i].shape), ALIGNMENT_VALUES) * sizeof(float);
    float *next = test_net->own_weights = mn_pages_new(test_net->own_bytes, "a test net", err);
    if (!next) return MN_ENOMEM;
    for (size_t i = 0; i < own->param_count; i++) {
        weights[i] = next;
        next += mn_round_up(mn_shape_count(&own->params[i].shape), ALIGNMENT_VALUES);
    }
    mn_net_fill(test_net->net, weights);
    return weights_paths ? mn_model_load(weights_paths, own, weights, NULL, err) : MN_OK;
}

int mn_tester_prepare(struct mn_tester *test_net, struct mn_device *device,
                      float *const *trained_weights, const char *weights_paths,
                      struct mn_error *err) {
    size_t count = mn_net_params(test_net->net)->param_count;
    float **weights = mn_alloc(count, sizeof *weights);
    bool has_own = false;
    for (size_t i = 0; i < count; i++) has_own |= test_net->trained_params[i] == UNSHARED;
    int code = has_own ? make_own_weights(test_net, weights_paths, weights, err) : MN_OK;
    for (size_t i = 0; i < count; i++)
        if (test_net->trained_params[i] != UNSHARED)
            weights[i] = trained_weights[test_net->trained_params[i]];
    if (code == MN_OK) code = mn_net_prepare(test_net->net, device, weights, NULL, err);
    free(weights);
    return code;
}
