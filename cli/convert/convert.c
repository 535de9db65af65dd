#include "cli/convert/convert.h"

#include <inttypes.h>

#include "cli/interrupt.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"

enum { LEAST_KEY_DIGITS = 8, KEY_BYTES = 512 };

int mn_convert_run(struct mn_usage usage, int argc, char **argv, size_t least, size_t most,
                   mn_conversion *run, const void *options, struct mn_error *err) {
    struct mn_words paths = {0};
    usage.positional = &paths;
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK && (paths.count < least || paths.count > most))
        code = mn_fail(err, MN_EUSAGE, "%s takes %s, but got %zu path(s)", usage.command,
                       usage.synopsis, paths.count);
    if (code == MN_OK) code = run(paths.items, paths.count, options, err);
    free(paths.items);
    return code;
}

int mn_convert_begin(struct mn_convert_output *output, const char *path, uint64_t total,
                     struct mn_error *err) {
    mn_catch_interrupts();
    output->path = path;
    output->key_digits = MN_MAX(snprintf(NULL, 0, "%" PRIu64, total - 1), LEAST_KEY_DIGITS);
    MN_TRY(mn_lmdb_writer_new(path, &output->writer, err));
    output->progress = mn_progress_new("record", 0, total);
    return MN_OK;
}

int mn_convert_add(struct mn_convert_output *output, const struct mn_datum *datum, const char *name,
                   struct mn_error *err) {
    if (mn_was_interrupted()) return mn_fail(err, MN_EIO, "interrupted");
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%0*" PRIu64 "%s%s", output->key_digits, output->count,
             name ? "_" : "", name ? name : "");
    struct mn_bytes record;
    MN_TRY(mn_datum_pack(datum, &output->record, &record, err));
    MN_TRY(mn_lmdb_writer_put(output->writer, key, record, err));
    mn_progress_update(output->progress, ++output->count);
    return MN_OK;
}

int mn_convert_end(struct mn_convert_output *output, int code, struct mn_error *err) {
    if (mn_was_interrupted())
        code = mn_fail(err, MN_EIO, "interrupted; %s was not written", output->path);
    if (code == MN_OK) code = mn_lmdb_writer_commit(output->writer, err);
    mn_progress_free(output->progress);
    if (code == MN_OK) mn_log("wrote %" PRIu64 " records to %s", output->count, output->path);
    mn_lmdb_writer_free(output->writer);
    free(output->record.data);
    return code;
}

/* `monsoon convert` picks one of its kinds. */

static const struct mn_subcommand kinds[] = {
    {"idx", mn_convert_idx, "MNIST-style files to an LMDB", "IMAGES LABELS OUT"},
    {"cifar", mn_convert_cifar, "CIFAR-10 or CIFAR-100 batches to an LMDB", "FILE... OUT"},
    {"images", mn_convert_images, "Image files to an LMDB", "ROOT [LIST] OUT"},
    {"mean", mn_convert_mean, "an LMDB's mean image, for mean_file", "DB OUT"},
    {0},
};

int mn_command_convert(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "convert",
        .synopsis = "KIND ...",
        .about = "`monsoon convert KIND --help` says more.",
        .example =
            "monsoon convert idx train-images-idx3-ubyte.gz train-labels-idx1-ubyte.gz train_lmdb",
        .subcommands = kinds};
    const struct mn_subcommand *kind = mn_subcommand_take(&usage, argc, argv);
    if (kind) return kind->run(argc - 1, argv + 1, err);
    const char *word = argc ? argv[0] : "", *nearest = mn_subcommand_suggest(&usage, word);
    if (mn_word_asks_for_help(word)) return mn_help_show(&usage);
    if (nearest)
        return mn_fail(err, MN_EUSAGE, "cannot convert \"%s\"; did you mean %s?", word, nearest);
    return mn_fail(err, MN_EUSAGE, "convert needs a kind: idx, cifar, images or mean");
}
