/* CIFAR's binary batches: each record is one label byte (CIFAR-10) or a coarse and a fine one
 * (CIFAR-100), then red, green and blue planes. The planes keep that order, as in Caffe's tool. */
#include "cli/convert/convert.h"
#include "lib/base/memory.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/caffe/mapped_file.h"

enum { SIDE = 32, IMAGE_BYTES = 3 * SIDE * SIDE, PICKLE_PROTOCOL = 0x80 };

struct batch {
    struct mn_mapped_file file;
    size_t label_bytes, record_count;
};

static bool fits(struct mn_bytes file, size_t label_bytes) {
    size_t record_bytes = label_bytes + IMAGE_BYTES;
    if (!file.size || file.size % record_bytes) return false;
    for (const uint8_t *at = file.data; at < file.data + file.size; at += record_bytes)
        if (label_bytes == 1 ? at[0] >= 10 : at[0] >= 20 || at[1] >= 100) return false;
    return true;
}

static int open_batch(const char *path, struct batch *batch, struct mn_error *err) {
    MN_TRY(mn_mapped_file_open(path, &batch->file, err));
    struct mn_bytes file = batch->file.bytes;
    batch->label_bytes = fits(file, 1) ? 1 : 2;
    batch->record_count = file.size / (batch->label_bytes + IMAGE_BYTES);
    if (fits(file, batch->label_bytes)) return MN_OK;
    if (file.size && file.data[0] == PICKLE_PROTOCOL)
        return mn_fail(err, MN_EINVAL, "%s is from CIFAR's Python version; use the binary one",
                       path);
    return mn_fail(err, MN_EINVAL, "%s is truncated, damaged or not a binary batch of CIFAR", path);
}

static int copy_batch(const struct batch *batch, bool is_coarse, struct mn_convert_output *output,
                      struct mn_error *err) {
    for (size_t i = 0; i < batch->record_count; i++) {
        const uint8_t *record = batch->file.bytes.data + i * (batch->label_bytes + IMAGE_BYTES);
        struct mn_sample sample = {{3, {3, SIDE, SIDE}}, true, record + batch->label_bytes};
        struct mn_datum datum = {.sample = &sample,
                                 .label = record[is_coarse ? 0 : batch->label_bytes - 1]};
        MN_TRY(mn_convert_add(output, &datum, NULL, err));
    }
    return MN_OK;
}

static int copy_batches(const char *const *paths, struct batch *batches, size_t count,
                        bool is_coarse, struct mn_convert_output *output, struct mn_error *err) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (open_batch(paths[i], &batches[i], err) != MN_OK)
            return mn_file_kind_explain(paths[i], MN_FILE_CIFAR, err);
        if (batches[i].label_bytes != batches[0].label_bytes)
            return mn_fail(err, MN_EINVAL, "of %s and %s, one is CIFAR-10 and one CIFAR-100",
                           paths[0], paths[i]);
        total += batches[i].record_count;
    }
    if (is_coarse && batches[0].label_bytes == 1)
        return mn_fail(err, MN_EINVAL, "%s is CIFAR-10, which has no coarse labels", paths[0]);
    MN_TRY(mn_convert_begin(output, paths[count], total, err));
    for (size_t i = 0; i < count; i++) MN_TRY(copy_batch(&batches[i], is_coarse, output, err));
    return MN_OK;
}

static int convert(const char *const *paths, size_t count, const void *is_coarse,
                   struct mn_error *err) {
    struct batch *batches = mn_alloc(count - 1, sizeof *batches);
    struct mn_convert_output output = {0};
    int code = copy_batches(paths, batches, count - 1, *(const bool *)is_coarse, &output, err);
    for (size_t i = 0; i < count - 1; i++) mn_mapped_file_close(&batches[i].file);
    free(batches);
    return mn_convert_end(&output, code, err);
}

int mn_convert_cifar(int argc, char **argv, struct mn_error *err) {
    bool is_coarse = false;
    const struct mn_flag flags[] = {
        {"coarse", NULL, "Use CIFAR-100's 20 coarse classes", .present = &is_coarse},
        {0},
    };
    struct mn_usage usage = {
        .command = "convert cifar",
        .synopsis = "FILE... OUT",
        .about = "Writes binary batches of CIFAR-10 or CIFAR-100 as a new Caffe LMDB.",
        .example = "monsoon convert cifar cifar-10-batches-bin/data_batch_*.bin cifar10_train_lmdb",
        .flags = flags,
    };
    return mn_convert_run(usage, argc, argv, 2, SIZE_MAX, convert, &is_coarse, err);
}
