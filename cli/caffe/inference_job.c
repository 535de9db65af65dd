#include "cli/caffe/inference_job.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/net_files.h"

void mn_job_steps_release(struct mn_job_steps *steps) {
    for (size_t i = 0; i < steps->count; i++) mn_message_free(steps->items[i]);
    free(steps->items);
}

/* Data that is not on this machine is left for the tasks to check. */
static int check(struct mn_inference_flags *flags, struct mn_inference_config *config,
                 struct mn_error *err) {
    MN_TRY(mn_net_check_outline(config->spec, err));
    bool is_at_hand = mn_net_is_at_hand(config->spec);
    for (size_t i = 0; i < flags->inputs.count; i++) {
        const char *equals = strchr(flags->inputs.items[i], '=');
        is_at_hand &= !equals || mn_path_is_here(equals + 1);
    }
    if (!is_at_hand) return MN_OK;
    struct mn_inference *inference;
    MN_TRY(mn_inference_open(config, &inference, err));
    bool are_weights_elsewhere = flags->uses_trained_model ||
                                 (flags->weights_paths && !mn_path_is_here(flags->weights_paths));
    int code = are_weights_elsewhere ? MN_OK : mn_inference_check_weights(inference, err);
    mn_inference_free(inference);
    return code;
}

#define ADD_WORD(step, ...) MN_APPEND((step)->command, (step)->n_command, mn_format(__VA_ARGS__))

static int add_net(struct mn_inference_flags *flags, struct mn_job_files *job_files,
                   Mn__FollowUp *step, struct mn_error *err) {
    const char *path = flags->solver_path ? flags->solver_path : flags->net.model;
    if (!path || !mn_job_files_is_task_path(path)) {
        struct mn_inference_config config;
        MN_TRY(mn_inference_flags_read(flags, &config, err));
        MN_TRY(check(flags, &config, err));
        MN_TRY(mn_job_files_add_net(job_files, config.spec, err));
        /* Reading a solver reads all its nets. */
        for (size_t i = 0; flags->solver && i <= mn_solver_spec_test_net_count(flags->solver); i++)
            MN_TRY(mn_job_files_add_net(job_files, mn_solver_spec_net(flags->solver, i), err));
    }
    MN_TRY(mn_job_files_add_file(job_files, path, &path, err));
    ADD_WORD(step, "--%s=%s", flags->solver_path ? "solver" : "model", path);
    for (size_t i = 0; i < flags->overrides.count; i++)
        ADD_WORD(step, "--set=%s", flags->overrides.items[i]);
    for (size_t i = 0; i < flags->net.stages.count; i++)
        ADD_WORD(step, "--stage=%s", flags->net.stages.items[i]);
    if (flags->net.level != MN_NO_LEVEL) ADD_WORD(step, "--level=%" PRId64, flags->net.level);
    return MN_OK;
}

static int add_weights_and_arrays(const struct mn_inference_flags *flags,
                                  struct mn_job_files *job_files, Mn__FollowUp *step,
                                  struct mn_error *err) {
    const char *path;
    if (flags->uses_trained_model) ADD_WORD(step, "--trained-model");
    if (flags->weights_paths) {
        MN_TRY(mn_job_files_add_weights(job_files, flags->weights_paths, &path, err));
        ADD_WORD(step, "--weights=%s", path);
    }
    for (size_t i = 0; i < flags->inputs.count; i++) {
        const char *word = flags->inputs.items[i];
        int name_bytes = (int)strcspn(word, "=");
        MN_TRY(mn_job_files_add_file(job_files, word + name_bytes + 1, &path, err));
        ADD_WORD(step, "--input=%.*s=%s", name_bytes, word, path);
    }
    return MN_OK;
}

static Mn__FollowUp *add_step(struct mn_job_steps *steps, const struct mn_inference_flags *flags,
                              bool joins) {
    const char *kind = mn_inference_kind_names[flags->kind];
    Mn__FollowUp *step = mn_alloc(1, sizeof *step);
    *step = (Mn__FollowUp){MN_MESSAGE(follow_up),
                           .name = mn_format("%s%s", joins ? "joining " : "", kind),
                           .has_workers = true, .workers = joins ? 1 : (uint32_t)flags->workers};
    MN_APPEND(steps->items, steps->count, step);
    ADD_WORD(step, "%s", kind);
    ADD_WORD(step, "--part=%s", joins ? "join" : flags->workers > 1 ? "share" : "all");
    if (flags->as_json) ADD_WORD(step, "--json");
    if (flags->kind == MN_FEATURES) {
        ADD_WORD(step, "--blobs=%s", flags->blob_list);
        ADD_WORD(step, "--format=%s", mn_feature_format_names[flags->format]);
    }
    return step;
}

int mn_inference_job_add(struct mn_inference_flags *flags, uint32_t cores,
                         struct mn_job_files *job_files, struct mn_job_steps *steps,
                         struct mn_error *err) {
    Mn__FollowUp *step = add_step(steps, flags, false);
    ADD_WORD(step, "--workers=%" PRId64 ":%" PRId64, flags->least_workers, flags->workers);
    ADD_WORD(step, "--device=%s", mn_device_kind_names[flags->device]);
    ADD_WORD(step, "--precision=%s", mn_precision_names[flags->precision]);
    ADD_WORD(step, "--default-threads=%" PRIu32, cores);
    if (flags->threads) ADD_WORD(step, "--threads=%" PRId64, flags->threads);
    if (flags->iterations) ADD_WORD(step, "--iterations=%" PRId64, flags->iterations);
    MN_TRY(add_net(flags, job_files, step, err));
    MN_TRY(add_weights_and_arrays(flags, job_files, step, err));
    if (flags->workers > 1) add_step(steps, flags, true);
    return MN_OK;
}
