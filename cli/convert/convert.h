/* The kinds of `monsoon convert`, one file each, and the database that most of them write. */
#pragma once

#include "cli/commands.h"
#include "cli/flags.h"
#include "cli/progress.h"
#include "worker/engine/data/datum.h"
#include "worker/engine/data/lmdb_writer.h"

mn_command mn_convert_idx, mn_convert_cifar, mn_convert_images, mn_convert_mean;

/* Parses the command line, checks that it has from `least` to `most` paths, and calls `run`. */
typedef int mn_conversion(const char *const *paths, size_t count, const void *options,
                          struct mn_error *err);
int mn_convert_run(struct mn_usage usage, int argc, char **argv, size_t least, size_t most,
                   mn_conversion *run, const void *options, struct mn_error *err);

/* Numbers the records, shows progress, and stops cleanly at Ctrl-C. Starts zeroed. */
struct mn_convert_output {
    const char *path;
    struct mn_lmdb_writer *writer;
    struct mn_progress *progress;
    struct mn_scratch record;
    uint64_t count;
    int key_digits;
};

int mn_convert_begin(struct mn_convert_output *output, const char *path, uint64_t total,
                     struct mn_error *err);

/* `name`, if not NULL, follows the number in the record's key. */
int mn_convert_add(struct mn_convert_output *output, const struct mn_datum *datum, const char *name,
                   struct mn_error *err);

/* Commits if `code` is MN_OK, releases the output in any case, and returns the outcome. */
int mn_convert_end(struct mn_convert_output *output, int code, struct mn_error *err);
