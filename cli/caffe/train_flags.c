#include "cli/caffe/train_flags.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/process.h"

static const char *const consistencies[] = {"async", "sync", NULL};
static const char *const transports[] = {"auto", "tcp", NULL};
static const char *const codecs[] = {
    [MONSOON_F32] = "f32", [MONSOON_BF16] = "bf16", [MONSOON_INT8] = "int8", NULL};

int mn_train_flags_parse(const struct mn_usage *usage, int argc, char **argv,
                         struct mn_train_flags *flags, struct mn_error *err) {
    *flags = (struct mn_train_flags){0};
    struct mn_net_training_options *training = &flags->training;
    int64_t max_iter = -1, workers = 1, servers = 1, replicas = 1, staleness = -1, threads = 0,
            seed = 0;
    int64_t least_workers = 1, least_servers = 0, checkpoint_s = 60;
    int is_sync = 0, is_tcp = 0, codec = 0, device = 0, precision = 0;
    bool is_plain = false;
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
        {"workers", "N", "Tasks that compute gradients (default 1)", .integer = &workers,
         .least = &least_workers, .min = 1, .max = MN_MAX_WORKERS},
        {"servers", "M", "Servers that hold the weights (default 1)", .integer = &servers,
         .least = &least_servers, .min = 1, .max = MN_MAX_SERVERS},
        {"replicas", "R", "2 keeps a copy of each shard on another server (default 1)",
         .integer = &replicas, .min = 1, .max = 2},
        {"checkpoint-interval", "SECONDS", "Between periodic checkpoints; 0 for none (default 60)",
         .integer = &checkpoint_s, .max = INT32_MAX},
        {"consistency", NULL, "sync averages a batch from each worker (default async)",
         .choice = &is_sync, .choices = consistencies},
        {"staleness", "K", "Redo a gradient that is more updates late (default 8 N)",
         .integer = &staleness, .max = INT32_MAX},
        {"plain-async", NULL, "No momentum per worker, warm-up or clipping", .present = &is_plain},
        {"device", NULL, "Where to compute (default auto)", .choice = &device,
         .choices = mn_device_kind_names},
        {"precision", NULL, "Of a GPU's convolutions and products (default f32)",
         .choice = &precision, .choices = mn_precision_names},
        {"threads", "T", "For each task (default: the cores, shared out)", .integer = &threads,
         .min = 1, .max = 1024},
        {"transport", NULL, "auto uses shared memory on one host", .choice = &is_tcp,
         .choices = transports},
        {"codec", NULL, "How gradients travel (default f32)", .choice = &codec, .choices = codecs},
        {"default-seed", .integer = &seed, .max = INT64_MAX},
        {0},
    };
    MN_TRY(mn_flags_parse_shared(usage, (struct mn_shared_flags){list, &flags->words}, argc, argv,
                                 err));
    if (training->weights_paths && training->snapshot_path)
        return mn_fail(err, MN_EUSAGE,
                       "give --weights to fine-tune or --snapshot to resume, not both");
    if (is_sync && (staleness >= 0 || is_plain))
        return mn_fail(err, MN_EUSAGE, "--%s is for async training, not --consistency sync",
                       is_plain ? "plain-async" : "staleness");
    if (least_servers == 0) least_servers = servers = replicas;
    if (least_servers < replicas)
        return mn_fail(err, MN_EUSAGE, "--replicas 2 needs at least two --servers");

    if (max_iter >= 0) {
        snprintf(flags->max_iter_override, sizeof flags->max_iter_override, "max_iter=%" PRId64,
                 max_iter);
        mn_words_add(&flags->overrides, flags->max_iter_override);
    }
    training->overrides = flags->overrides.items;
    training->override_count = flags->overrides.count;
    training->tables = flags->tables.items;
    training->table_count = flags->tables.count;
    training->default_seed = (uint64_t)seed;
    flags->threads = threads;
    training->is_sync = is_sync;
    training->codec = (enum monsoon_codec)codec;
    training->device = (struct mn_device_config){
        .kind = (enum mn_device_kind)device,
        .precision = (enum mn_precision)precision,
        .threads = (int)(threads ? threads : MN_MAX(mn_core_count() / workers, 1)),
        /* Otherwise the order of arrival decides the result anyway. */
        .deterministic = is_sync};
    flags->job = (Mn__JobSpec){MN_MESSAGE(job_spec),
                               .is_builtin = true,
                               .workers = (uint32_t)workers,
                               .servers = (uint32_t)servers,
                               .is_sync = is_sync,
                               .has_staleness_bound = staleness >= 0,
                               .staleness_bound = (uint64_t)staleness,
                               .is_plain_async = is_plain,
                               .allow_shared_memory = !is_tcp,
                               .min_workers = (uint32_t)least_workers,
                               .min_servers = (uint32_t)least_servers,
                               .replicas = (uint32_t)replicas,
                               .checkpoint_period_ms = 1000 * (uint64_t)checkpoint_s};
    return MN_OK;
}

void mn_train_flags_release(struct mn_train_flags *flags) {
    free(flags->overrides.items);
    free(flags->tables.items);
    free(flags->words.items);
}
