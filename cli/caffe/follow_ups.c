#include "cli/caffe/follow_ups.h"

#include <inttypes.h>

#include "cli/caffe/train_flags.h"

static int add(enum mn_inference_kind kind, const struct mn_follow_ups *ups,
               const struct mn_train_flags *training, uint32_t cores,
               struct mn_job_files *job_files, struct mn_job_steps *steps, struct mn_error *err) {
    const struct mn_net_training_options *options = &training->training;
    struct mn_inference_flags flags = {kind,
                                       {ups->model, CAFFE__PHASE__TEST, .level = MN_NO_LEVEL},
                                       .solver_path = ups->model ? NULL : options->solver_path,
                                       .blob_list = ups->blob_list,
                                       .iterations = ups->iterations,
                                       .workers = training->job.workers,
                                       .least_workers = training->job.min_workers,
                                       .threads = training->threads,
                                       .device = options->device.kind,
                                       .precision = options->device.precision,
                                       .format = ups->format,
                                       .uses_trained_model = true};
    for (size_t i = 0; !ups->model && i < options->override_count; i++)
        mn_words_add(&flags.overrides, options->overrides[i]);
    int code = kind == MN_FEATURES ? mn_inference_flags_split_blobs(&flags, err) : MN_OK;
    if (code == MN_OK) code = mn_inference_job_add(&flags, cores, job_files, steps, err);
    mn_inference_flags_release(&flags);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "--then-%s", mn_inference_kind_names[kind]);
}

int mn_follow_ups_add(struct mn_follow_ups *ups, struct mn_train_flags *training, uint32_t cores,
                      struct mn_job_files *job_files, struct mn_job_steps *steps,
                      struct mn_error *err) {
    if (!ups->tests && !ups->blob_list && (ups->model || ups->iterations || ups->format))
        return mn_fail(err, MN_EUSAGE,
                       "the other --then flags need --then-test or --then-features");
    if (ups->tests) MN_TRY(add(MN_TEST, ups, training, cores, job_files, steps, err));
    if (ups->blob_list) MN_TRY(add(MN_FEATURES, ups, training, cores, job_files, steps, err));

    const char *model = NULL;
    if (ups->model) MN_TRY(mn_job_files_add_file(job_files, ups->model, &model, err));
    struct mn_words *words = &training->words;
    if (ups->tests) mn_words_add(words, "--then-test");
    mn_words_add_flag(words, "--then-features", ups->blob_list);
    mn_words_add_flag(words, "--then-model", model);
    if (ups->iterations) mn_words_add(words, "--then-iterations");
    if (ups->iterations) mn_words_format(words, "%" PRId64, ups->iterations);
    mn_words_add_flag(words, "--then-format",
                      ups->format ? mn_feature_format_names[ups->format] : NULL);
    return MN_OK;
}
