/* `monsoon convert` picks one of its kinds. */
#include "cli/convert/convert.h"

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
