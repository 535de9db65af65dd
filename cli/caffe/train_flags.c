#include "cli/caffe/train_flags.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/jobs/job_options.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"

const char *const mn_codec_names[] = {[MONSOON_F32] = "f32",
                                      [MONSOON_BF16] = "bf16",
                                      [MONSOON_INT8] = "int8",
                                      [MONSOON_INT4] = "int4",
                                      NULL};

enum { MOST_LOCAL_STEPS = 1 << 20 };

static int take_local_steps(const char *text, struct mn_net_training_options *training,
                            struct mn_error *err) {
    int64_t steps = 0;
    if (strcmp(text, "auto") != 0 &&
        !(mn_parse_integer(text, &steps) && steps >= 1 && steps < MOST_LOCAL_STEPS))
        return mn_fail(err, MN_EUSAGE,
                       "--local-steps takes a whole number from 1, or auto, not \"%s\"", text);
    training->has_local_steps = steps != 1;
    training->local_steps = (uint32_t)steps;
    if (training->codec == MONSOON_INT4 && !training->has_local_steps)
        return mn_fail(err, MN_EUSAGE, "--codec int4 needs --local-steps; without them, use int8");
    return MN_OK;
}

int mn_train_flags_parse(const struct mn_usage *usage, int argc, char **argv,
                         struct mn_train_flags *flags, struct mn_error *err) {
    *flags = (struct mn_train_flags){0};
    struct mn_net_training_options *training = &flags->training;
    struct mn_job_options job = mn_job_options_of(NULL);
    int64_t max_iter = -1, seed = 0;
    const char *local_steps = NULL;
    int codec = 0, device = 0, precision = 0;
    const struct mn_flag list[] = {
        {"solver", "FILE", "A Caffe solver", .required = true, .text = &training->solver_path},
        {"weights", "FILE", "A .caffemodel to fine-tune", .text = &training->weights_paths},
        {"snapshot", "FILE", "A .solverstate to resume from", .text = &training->snapshot_path},
        {"output", "DIR",
         "For snapshots and summary.json (default: snapshot_prefix's; for a submitted job, "
         "`fetch`)",
         .text = &training->output_folder},
        {"max-iter", "K", "Replaces the solver's max_iter", .integer = &max_iter, .max = INT32_MAX},
        {"set", "FIELD=VALUE", "Replaces any field of the solver; may be repeated",
         .repeated = &flags->overrides},
        {"shuffle", NULL, "Read the records in a new order each epoch",
         .present = &training->shuffle},
        {"table", "LAYER", "Keep an Embed layer's weights in a sparse table; may be repeated",
         .repeated = &flags->tables},
        {"workers", "N", "Tasks that compute gradients (default 1)", .integer = &job.workers,
         .least = &job.least_workers, .min = 1, .max = MN_MAX_WORKERS},
        {"servers", "M", "Servers that hold the weights (default 1)", .integer = &job.servers,
         .least = &job.least_servers, .min = 1, .max = MN_MAX_SERVERS},
        {"replicas", "R", "2 keeps a copy of each shard on another server (default 1)",
         .integer = &job.replicas, .min = 1, .max = 2},
        {"checkpoint-interval", "SECONDS", "Between periodic checkpoints; 0 for none (default 60)",
         .integer = &job.checkpoint_s, .max = INT32_MAX},
        {"consistency", NULL, "sync averages a batch from each worker (default async)",
         .choice = &job.is_sync, .choices = mn_consistency_names},
        {"staleness", "K", "Redo a gradient that is more updates late (default 8 N)",
         .integer = &job.staleness, .max = INT32_MAX},
        {"plain-async", NULL, "No momentum per worker, warm-up or clipping",
         .present = &job.is_plain},
        {"device", NULL, "Where to compute (default auto)", .choice = &device,
         .choices = mn_device_kind_names},
        {"precision", NULL, "Of a GPU's convolutions and products (default f32)",
         .choice = &precision, .choices = mn_precision_names},
        {"threads", "T", "For each task (default: the cores, shared out)",
         .integer = &flags->threads, .min = 1, .max = 1024},
        {"transport", NULL, "auto uses shared memory on one host", .choice = &job.is_tcp,
         .choices = mn_transport_names},
        {"codec", NULL, "How gradients travel (default f32)", .choice = &codec,
         .choices = mn_codec_names},
        {"local-steps", "H|auto", "For slow links: each worker's steps between exchanges",
         .text = &local_steps},
        {"default-seed", .integer = &seed, .max = INT64_MAX},
        {0},
    };
    MN_TRY(mn_flags_parse_shared(usage, list, &flags->words, argc, argv, err));
    if (training->weights_paths && training->snapshot_path)
        return mn_fail(err, MN_EUSAGE,
                       "give --weights to fine-tune or --snapshot to resume, not both");
    MN_TRY(mn_job_options_check(&job, err));

    if (max_iter >= 0) mn_words_format(&flags->overrides, "max_iter=%" PRId64, max_iter);
    training->overrides = flags->overrides.items;
    training->override_count = flags->overrides.count;
    training->tables = flags->tables.items;
    training->table_count = flags->tables.count;
    training->default_seed = (uint64_t)seed;
    training->codec = (enum monsoon_codec)codec;
    MN_TRY(take_local_steps(local_steps ? local_steps : "1", training, err));
    job.is_sync &= !training->has_local_steps;
    training->is_sync = job.is_sync;
    training->device = (struct mn_device_config){
        .kind = (enum mn_device_kind)device,
        .precision = (enum mn_precision)precision,
        .threads =
            (int)(flags->threads ? flags->threads : MN_MAX(mn_core_count() / job.workers, 1)),
        /* Otherwise the order of arrival decides the result anyway. */
        .deterministic = job.is_sync};
    flags->job = mn_job_options_spec(&job);
    flags->job.is_builtin = true;
    return MN_OK;
}

void mn_train_flags_release(struct mn_train_flags *flags) {
    mn_words_release(&flags->overrides);
    free(flags->tables.items);
    mn_words_release(&flags->words);
}
