/* The command lines of `test` and `features`, alone or inside another command's. */
#pragma once

#include "cli/caffe/net_choice.h"
#include "worker/engine/caffe/solver_spec.h"
#include "worker/engine/inference/collector.h"
#include "worker/engine/inference/inference.h"

enum mn_inference_kind { MN_TEST, MN_FEATURES };
extern const char *const mn_inference_kind_names[];

/* What one process does of a run. */
enum mn_inference_part {
    MN_PART_ALL,   /* with children of its own, for several workers */
    MN_PART_SHARE, /* every Nth batch, by its rank, for the one that joins them */
    MN_PART_JOIN,
};

struct mn_inference_flags {
    enum mn_inference_kind kind;
    struct mn_net_choice net;
    const char *solver_path, *weights_paths, *blob_list, *output_folder;
    struct mn_words overrides, inputs;
    int64_t iterations, workers, least_workers, threads;
    int device, precision, format;
    bool as_json;

    /* For the processes that we start ourselves. */
    int part;
    bool uses_trained_model; /* of the job that this is a step of */
    int64_t default_threads, relay_fd, first_batch;

    struct mn_words words; /* that gave the above */
    char *blob_text;
    struct mn_words blobs;
    struct mn_solver_spec *solver;
    struct mn_net_spec *spec;
};

/* `usage` may have flags of its own. Release `flags` whatever this returns. */
int mn_inference_flags_parse(enum mn_inference_kind kind, const struct mn_usage *usage, int argc,
                             char **argv, struct mn_inference_flags *flags, struct mn_error *err);
void mn_inference_flags_release(struct mn_inference_flags *flags);

/* Fills `blobs` from `blob_list`, as parsing does. */
int mn_inference_flags_split_blobs(struct mn_inference_flags *flags, struct mn_error *err);

/* Reads the net. `*config` borrows from `flags`. */
int mn_inference_flags_read(struct mn_inference_flags *flags, struct mn_inference_config *config,
                            struct mn_error *err);
