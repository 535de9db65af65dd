#include "cli/caffe/inference_flags.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "proto/message.h"

enum { TEST_BATCHES = 50 /* as `caffe test` */ };

const char *const mn_inference_kind_names[] = {"test", "features", NULL};
static const char *const part_names[] = {"all", "share", "join", NULL};

int mn_inference_flags_split_blobs(struct mn_inference_flags *flags, struct mn_error *err) {
    char *rest = flags->blob_text = mn_copy_text(flags->blob_list);
    for (const char *name; (name = strsep(&rest, ","));) {
        bool is_new = *name;
        for (size_t i = 0; i < flags->blobs.count; i++)
            is_new &= strcmp(flags->blobs.items[i], name) != 0;
        if (is_new) mn_words_add(&flags->blobs, name);
    }
    if (!flags->blobs.count) return mn_fail(err, MN_EUSAGE, "--blobs names no blob");
    return mn_feature_check_names(flags->blobs.items, flags->blobs.count, err);
}

int mn_inference_flags_parse(enum mn_inference_kind kind, const struct mn_usage *usage, int argc,
                             char **argv, struct mn_inference_flags *flags, struct mn_error *err) {
    *flags = (struct mn_inference_flags){kind,
                                         {.phase = CAFFE__PHASE__TEST, .level = MN_NO_LEVEL},
                                         .workers = 1,
                                         .least_workers = 1,
                                         .relay_fd = -1};
    const struct mn_flag common[] = {
        {"model", "NET", "The net's prototxt file", .text = &flags->net.model},
        MN_NET_RULE_FLAGS(flags->net),
        {"solver", "FILE", "Instead of those: take this solver's first test net",
         .text = &flags->solver_path},
        {"set", "FIELD=VALUE", "Replaces a field of that solver", .repeated = &flags->overrides},
        {"weights", "FILE", "A .caffemodel, or several with commas between",
         .text = &flags->weights_paths},
        {"workers", "N", "Processes that share the batches (default 1)", .integer = &flags->workers,
         .least = &flags->least_workers, .min = 1, .max = MN_MAX_WORKERS},
        {"device", NULL, "Where to compute (default auto)", .choice = &flags->device,
         .choices = mn_device_kind_names},
        {"precision", NULL, "Of a GPU's convolutions and products (default f32)",
         .choice = &flags->precision, .choices = mn_precision_names},
        {"threads", "T", "For each process (default: the cores, shared out)",
         .integer = &flags->threads, .max = 1024},
        {"part", .choice = &flags->part, .choices = part_names},
        {"trained-model", .present = &flags->uses_trained_model},
        {"default-threads", .integer = &flags->default_threads, .max = INT32_MAX},
        {"relay-fd", .integer = &flags->relay_fd, .max = INT32_MAX},
        {"first-batch", .integer = &flags->first_batch, .max = INT64_MAX},
        {0},
    };
    const struct mn_flag of_test[] = {
        {"iterations", "K", "Batches to run (default 50, or the solver's test_iter)",
         .integer = &flags->iterations, .min = 1, .max = INT32_MAX},
        {"json", NULL, "Print JSON", .present = &flags->as_json},
        {"output", "DIR", "Also write DIR/test.json", .text = &flags->output_folder},
        {0},
    };
    const struct mn_flag of_features[] = {
        {"blobs", "A,B", "The blobs to write", .required = true, .text = &flags->blob_list},
        {"output", "DIR", "The folder for the files", .text = &flags->output_folder},
        {"format", NULL, "Of the files (default npy)", .choice = &flags->format,
         .choices = mn_feature_format_names},
        {"iterations", "K", "Batches to run (default: one pass over the data)",
         .integer = &flags->iterations, .max = INT32_MAX},
        {"input", "NAME=FILE.npy", "An array for an input of a deploy net; may be repeated",
         .repeated = &flags->inputs},
        {0},
    };
    struct mn_flag *all = mn_flags_join(common, kind == MN_TEST ? of_test : of_features);
    int code = mn_flags_parse_shared(usage, all, &flags->words, argc, argv, err);
    free(all);
    MN_TRY(code);
    return kind == MN_FEATURES ? mn_inference_flags_split_blobs(flags, err) : MN_OK;
}

void mn_inference_flags_release(struct mn_inference_flags *flags) {
    mn_net_spec_free(flags->spec);
    mn_solver_spec_free(flags->solver);
    free(flags->net.stages.items);
    free(flags->overrides.items);
    free(flags->inputs.items);
    free(flags->words.items);
    free(flags->blobs.items);
    free(flags->blob_text);
}

static int read_test_net(struct mn_inference_flags *flags, struct mn_inference_config *config,
                         struct mn_error *err) {
    if (flags->net.model || flags->net.stages.count || flags->net.level != MN_NO_LEVEL)
        return mn_fail(err, MN_EUSAGE, "--solver stands for --model, --stage and --level");
    MN_TRY(mn_solver_spec_read(flags->solver_path, flags->overrides.items, flags->overrides.count,
                               &flags->solver, err));
    if (!mn_solver_spec_test_net_count(flags->solver))
        return mn_fail(err, MN_EINVAL, "%s has no test net; give --model", flags->solver_path);
    config->spec = mn_solver_spec_test_net(flags->solver, 0);
    if (flags->kind == MN_TEST && !flags->iterations)
        config->batch_count = (uint64_t)mn_solver_spec_settings(flags->solver)->test_iter[0];
    return MN_OK;
}

int mn_inference_flags_read(struct mn_inference_flags *flags, struct mn_inference_config *config,
                            struct mn_error *err) {
    int64_t threads = flags->threads ? flags->threads : MN_MIN(flags->default_threads, 1024);
    if (!threads) threads = mn_core_count() / flags->workers;
    *config =
        (struct mn_inference_config){.weights_paths = flags->weights_paths,
                                     .device = {.kind = (enum mn_device_kind)flags->device,
                                                .precision = (enum mn_precision)flags->precision,
                                                .threads = (int)MN_MAX(threads, 1),
                                                .deterministic = true},
                                     .blobs = flags->blobs.items,
                                     .blob_count = flags->blobs.count,
                                     .inputs = flags->inputs.items,
                                     .input_count = flags->inputs.count,
                                     .batch_count = (uint64_t)flags->iterations};
    if (flags->solver_path) return read_test_net(flags, config, err);
    if (!flags->net.model)
        return mn_fail(err, MN_EUSAGE, "%s needs --model NET",
                       mn_inference_kind_names[flags->kind]);
    if (flags->overrides.count) return mn_fail(err, MN_EUSAGE, "--set goes with --solver");
    if (flags->kind == MN_TEST && !flags->iterations) config->batch_count = TEST_BATCHES;
    MN_TRY(mn_net_choice_read(&flags->net, &flags->spec, err));
    config->spec = flags->spec;
    return MN_OK;
}
