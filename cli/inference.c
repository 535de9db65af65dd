#include "cli/inference.h"

#include <stdlib.h>

#include "base/log.h"
#include "base/memory.h"
#include "worker/caffe/model_file.h"

const char *const mn_phase_names[] = {"train", "test", NULL};

int mn_net_choice_read(const struct mn_net_choice *choice, struct mn_net_spec **out,
                       struct mn_error *err) {
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = (Caffe__Phase)choice->phase;
    state.has_level = choice->level != MN_NO_LEVEL;
    state.level = state.has_level ? (int32_t)choice->level : 0;
    state.n_stage = choice->stages.count;
    state.stage = (char **)choice->stages.items;
    return mn_net_spec_read(choice->model, &state, out, err);
}

int mn_inference_plan(struct mn_inference *inference, const struct mn_net_config *config,
                      struct mn_error *err) {
    mn_net_free(inference->net);
    inference->net = NULL;
    if (!inference->spec) MN_TRY(mn_net_choice_read(&inference->choice, &inference->spec, err));
    return mn_net_plan(inference->spec, config, &inference->net, err);
}

static int load_weights(struct mn_inference *inference, struct mn_error *err) {
    const struct mn_param_table *table = mn_net_params(inference->net);
    if (!inference->weights_path && table->param_count)
        return mn_fail(err, MN_EUSAGE, "--weights is required, since the net has parameters");
    MN_TRY(mn_weights_init(&inference->weights, table, err));
    if (!inference->weights_path) return MN_OK;
    bool *loaded = mn_alloc(table->param_count, sizeof *loaded);
    float **missing = mn_alloc(table->param_count, sizeof *missing);
    int code =
        mn_model_load(inference->weights_path, table, inference->weights.values, loaded, err);
    bool is_complete = true;
    for (size_t i = 0; i < table->param_count; i++) {
        if (!loaded[i]) missing[i] = inference->weights.values[i];
        is_complete &= loaded[i];
    }
    char *report = NULL;
    if (code == MN_OK && !is_complete) {
        mn_net_fill(inference->net, missing);
        code = mn_model_survey(inference->weights_path, table, &report, err);
    }
    if (report) mn_log("%s", report);
    free(report);
    free(missing);
    free(loaded);
    return code;
}

int mn_inference_prepare(struct mn_inference *inference, struct mn_error *err) {
    if (!inference->device) {
        struct mn_device_config config = {.kind = (enum mn_device_kind)inference->device_kind,
                                          .precision = (enum mn_precision)inference->precision,
                                          .threads = (int)inference->threads,
                                          .deterministic = true};
        MN_TRY(mn_device_open(&config, &inference->device, err));
        MN_TRY(load_weights(inference, err));
        const char *why = mn_device_why_no_gpu(inference->device);
        mn_log("computing on %s%s%s", mn_device_description(inference->device), why ? "; " : "",
               why ? why : "");
        if (config.precision != MN_PRECISION_F32 && !mn_device_is_gpu(inference->device))
            mn_log("--precision %s is for a GPU; the CPU computes in f32",
                   mn_precision_names[config.precision]);
    }
    return mn_net_prepare(inference->net, inference->device, inference->weights.values, NULL, err);
}

void mn_inference_clear(struct mn_inference *inference) {
    mn_net_free(inference->net);
    mn_weights_clear(&inference->weights);
    mn_device_close(inference->device);
    mn_net_spec_free(inference->spec);
    free(inference->choice.stages.items);
}
