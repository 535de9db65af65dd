/* monsoon features: runs a net's TEST phase and writes blobs as arrays. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/inference.h"
#include "worker/data/npy.h"

struct array_input {
    const char *path;
    struct mn_npy *array;
    size_t row_size;
    int64_t batch_rows; /* as the net declares it */
    float *batch;
};

struct feature {
    char *path;
    struct mn_npy_writer *writer;
    struct mn_shape row;
    size_t blob;
    float *values;
    uint64_t rows_written;
};

struct job {
    struct mn_inference inference;
    const char *blob_list, *folder;
    struct mn_words input_words;
    int64_t iterations; /* 0 means one pass */

    char *blob_text;
    struct mn_words blob_names, input_names;
    struct feature *features;
    struct array_input *inputs;
};

static bool contains(const struct mn_words *words, const char *word) {
    for (size_t i = 0; i < words->count; i++)
        if (strcmp(words->items[i], word) == 0) return true;
    return false;
}

static int name_features(struct job *job, struct mn_error *err) {
    char *rest = job->blob_text = mn_copy_text(job->blob_list);
    for (const char *name; (name = strsep(&rest, ","));)
        if (*name && !contains(&job->blob_names, name)) mn_words_add(&job->blob_names, name);
    if (!job->blob_names.count) return mn_fail(err, MN_EUSAGE, "--blobs names no blob");
    job->features = mn_alloc(job->blob_names.count, sizeof *job->features);
    for (size_t i = 0; i < job->blob_names.count; i++) {
        char *path = mn_format("%s/%s.npy", job->folder, job->blob_names.items[i]);
        job->features[i].path = path;
        for (char *slash = path + strlen(job->folder) + 1; (slash = strchr(slash, '/'));)
            *slash = '_';
        for (size_t j = 0; j < i; j++)
            if (strcmp(job->features[j].path, path) == 0)
                return mn_fail(err, MN_EINVAL,
                               "blobs \"%s\" and \"%s\" would both be written to %s",
                               job->blob_names.items[j], job->blob_names.items[i], path);
    }
    return MN_OK;
}

static int name_inputs(struct job *job, struct mn_error *err) {
    job->inputs = mn_alloc(job->input_words.count, sizeof *job->inputs);
    for (size_t i = 0; i < job->input_words.count; i++) {
        const char *word = job->input_words.items[i], *equals = strchr(word, '=');
        if (!equals)
            return mn_fail(err, MN_EUSAGE, "--input takes NAME=FILE.npy, not \"%s\"", word);
        char *name = mn_format("%.*s", (int)(equals - word), word);
        bool is_repeated = contains(&job->input_names, name);
        mn_words_add(&job->input_names, name);
        job->inputs[i].path = equals + 1;
        if (is_repeated) return mn_fail(err, MN_EUSAGE, "--input %s is given twice", name);
    }
    return MN_OK;
}

/* `rows` is the inputs' batch size, or 0 for the one that the net declares. */
static int plan(struct job *job, int64_t rows, struct mn_error *err) {
    struct mn_net_config config = {.kept_blobs = job->blob_names.items,
                                   .kept_blob_count = job->blob_names.count,
                                   .input_rows = rows,
                                   .resized_inputs = job->input_names.items,
                                   .resized_input_count = job->input_names.count};
    return mn_inference_plan(&job->inference, &config, err);
}

static struct mn_shape row_of(const struct mn_shape *shape) {
    struct mn_shape row = {.rank = MN_MAX(shape->rank - 1, 0)};
    memcpy(row.dims, shape->dims + 1, (size_t)row.rank * sizeof *row.dims);
    return row;
}

/* Inputs may differ in their first axis, as a recurrent net's steps and static input do. A short
 * batch then has no meaning. */
static int check_row_counts(const struct array_input *a, const struct array_input *b,
                            struct mn_error *err) {
    int64_t a_rows = mn_npy_shape(a->array)->dims[0], b_rows = mn_npy_shape(b->array)->dims[0];
    if (a->batch_rows == b->batch_rows) {
        if (a_rows == b_rows) return MN_OK;
        return mn_fail(err, MN_EINVAL, "%s and %s must have as many rows", a->path, b->path);
    }
    if (a_rows % a->batch_rows == 0 && b_rows % b->batch_rows == 0 &&
        a_rows / a->batch_rows == b_rows / b->batch_rows)
        return MN_OK;
    return mn_fail(err, MN_EINVAL,
                   "%s and %s must hold as many whole batches, of %" PRId64 " and %" PRId64 " rows",
                   a->path, b->path, a->batch_rows, b->batch_rows);
}

static int open_input(struct job *job, size_t index, struct mn_error *err) {
    struct array_input *input = &job->inputs[index];
    const char *name = job->input_names.items[index];
    const struct mn_shape *declared = mn_net_input_shape(job->inference.net, name);
    if (!declared)
        return mn_fail(err, MN_EINVAL, "%s has no Input blob \"%s\"", job->inference.choice.model,
                       name);
    MN_TRY(mn_npy_open(input->path, &input->array, err));
    const struct mn_shape *shape = mn_npy_shape(input->array);
    struct mn_shape row = row_of(shape), declared_row = row_of(declared);
    if (!shape->rank || !declared->rank || !shape->dims[0] || !mn_shape_equal(&row, &declared_row))
        return mn_fail(err, MN_EINVAL,
                       "%s has shape %s, but input \"%s\" is %s; only the first axis may differ",
                       input->path, mn_shape_text(shape).text, name, mn_shape_text(declared).text);
    input->row_size = mn_shape_count(&row);
    input->batch_rows = declared->dims[0];
    return check_row_counts(&job->inputs[0], input, err);
}

/* An input that nobody sets would be zeros, and the features meaningless. */
static int expect_all_inputs(const struct job *job, struct mn_error *err) {
    const struct mn_net *net = job->inference.net;
    for (size_t i = 0; i < mn_net_blob_count(net); i++) {
        const char *name = mn_net_blob(net, i)->name;
        if (mn_net_input_shape(net, name) && !contains(&job->input_names, name))
            return mn_fail(err, MN_EINVAL, "%s has an input \"%s\"; give --input %s=FILE.npy",
                           job->inference.choice.model, name, name);
    }
    return MN_OK;
}

static int resize(float **values, size_t count, struct mn_error *err) {
    free(*values);
    *values = calloc(count, sizeof **values);
    return *values ? MN_OK : mn_fail(err, MN_ENOMEM, "out of memory for %zu values", count);
}

static int bind_feature(struct job *job, size_t index, struct mn_error *err) {
    struct feature *feature = &job->features[index];
    const char *name = job->blob_names.items[index];
    const struct mn_net *net = job->inference.net;
    for (feature->blob = 0; strcmp(mn_net_blob(net, feature->blob)->name, name) != 0;)
        feature->blob++;
    const struct mn_shape *shape = &mn_net_blob(net, feature->blob)->shape;
    struct mn_shape row = row_of(shape);
    if (!feature->writer) {
        feature->row = row;
        MN_TRY(mn_npy_writer_new(feature->path, &row, &feature->writer, err));
    }
    if (!mn_shape_equal(&row, &feature->row))
        return mn_fail(err, MN_EINVAL,
                       "blob \"%s\" changes shape with the batch size, so the inputs' rows must "
                       "be a multiple of it",
                       name);
    return resize(&feature->values, mn_shape_count(shape), err);
}

static int prepare(struct job *job, struct mn_error *err) {
    MN_TRY(mn_inference_prepare(&job->inference, err));
    MN_TRY(mn_make_writable_folder(job->folder, err));
    for (size_t i = 0; i < job->blob_names.count; i++) MN_TRY(bind_feature(job, i, err));
    for (size_t i = 0; i < job->input_names.count; i++) {
        const char *name = job->input_names.items[i];
        const struct mn_shape *shape = mn_net_input_shape(job->inference.net, name);
        MN_TRY(resize(&job->inputs[i].batch, mn_shape_count(shape), err));
        mn_net_set_input(job->inference.net, name, job->inputs[i].batch);
    }
    return MN_OK;
}

/* Of a blob that has a row for each sample, only the first `samples` are written. */
static int run_batch(struct job *job, uint64_t batch, size_t samples, struct mn_error *err) {
    struct mn_net *net = job->inference.net;
    float loss;
    MN_TRY(mn_net_run(net, &(struct mn_pass){.batch = batch, .same_weights = true}, &loss, err));
    for (size_t i = 0; i < job->blob_names.count; i++) {
        struct feature *feature = &job->features[i];
        const struct mn_shape *shape = &mn_net_blob(net, feature->blob)->shape;
        size_t rows = shape->rank ? (size_t)shape->dims[0] : 1;
        if (rows == mn_net_batch_size(net)) rows = MN_MIN(rows, samples);
        MN_TRY(mn_net_read_blob(net, feature->blob, feature->values, err));
        MN_TRY(mn_npy_writer_append(feature->writer, feature->values, rows, err));
        feature->rows_written += rows;
    }
    return MN_OK;
}

static int run_on_records(struct job *job, struct mn_error *err) {
    MN_TRY(prepare(job, err));
    struct mn_net *net = job->inference.net;
    uint64_t size = mn_net_batch_size(net), total = (uint64_t)job->iterations * size;
    if (!total) total = mn_net_record_count(net) ? mn_net_record_count(net) : size;
    mn_net_prefetch(net, 0);
    for (uint64_t batch = 0; batch * size < total; batch++) {
        if ((batch + 1) * size < total) mn_net_prefetch(net, batch + 1);
        MN_TRY(run_batch(job, batch, total - batch * size, err));
    }
    return MN_OK;
}

/* In batches of the size that the first input declares. A shorter last one gets a net of its own,
 * unless that would lose recurrent state: then the steps left over from the batch before fill it.
 */
static int run_on_arrays(struct job *job, struct mn_error *err) {
    int64_t size = job->inputs[0].batch_rows, total = mn_npy_shape(job->inputs[0].array)->dims[0];
    if (job->iterations) total = MN_MIN(total, job->iterations * size);
    for (int64_t batch = 0; batch * size < total; batch++) {
        int64_t rows = MN_MIN(size, total - batch * size);
        bool is_padded = rows < size && batch > 0 && mn_net_carries_state(job->inference.net);
        bool is_resized = rows < size && !is_padded;
        if (is_resized && plan(job, rows, err) != MN_OK)
            return mn_error_prefix(err, "with a batch of %" PRId64 " rows", rows);
        if (is_resized || batch == 0) MN_TRY(prepare(job, err));
        for (size_t i = 0; i < job->input_names.count; i++) {
            const struct array_input *input = &job->inputs[i];
            mn_npy_read(input->array, (size_t)(batch * input->batch_rows) * input->row_size,
                        (size_t)(rows < size ? rows : input->batch_rows) * input->row_size,
                        input->batch);
        }
        MN_TRY(run_batch(job, (uint64_t)batch, is_padded ? (size_t)rows : SIZE_MAX, err));
    }
    return MN_OK;
}

static int extract(struct job *job, struct mn_error *err) {
    MN_TRY(name_features(job, err));
    MN_TRY(name_inputs(job, err));
    MN_TRY(plan(job, 0, err));
    for (size_t i = 0; i < job->input_names.count; i++) MN_TRY(open_input(job, i, err));
    MN_TRY(expect_all_inputs(job, err));
    MN_TRY(job->input_names.count ? run_on_arrays(job, err) : run_on_records(job, err));
    for (size_t i = 0; i < job->blob_names.count; i++) {
        const struct feature *feature = &job->features[i];
        MN_TRY(mn_npy_writer_commit(feature->writer, err));
        mn_log("wrote %s: %" PRIu64 " rows, each %s", feature->path, feature->rows_written,
               mn_shape_text(&feature->row).text);
    }
    return MN_OK;
}

static void clear(struct job *job) {
    mn_inference_clear(&job->inference);
    for (size_t i = 0; i < job->blob_names.count; i++) {
        mn_npy_writer_free(job->features[i].writer);
        free(job->features[i].path);
        free(job->features[i].values);
    }
    for (size_t i = 0; i < job->input_names.count; i++) {
        mn_npy_free(job->inputs[i].array);
        free(job->inputs[i].batch);
        free((char *)job->input_names.items[i]);
    }
    free(job->features);
    free(job->inputs);
    free(job->blob_text);
    free(job->blob_names.items);
    free(job->input_names.items);
    free(job->input_words.items);
}

int mn_command_features(int argc, char **argv, struct mn_error *err) {
    static const char *const formats[] = {"npy", NULL};
    struct job job = {.inference = MN_INFERENCE_DEFAULTS};
    int format = 0;
    const struct mn_flag flags[] = {
        MN_INFERENCE_FLAGS(job.inference),
        {"blobs", "A,B", "the blobs to write", .required = true, .text = &job.blob_list},
        {"output", "DIR", "the folder for the files", .required = true, .text = &job.folder},
        {"iterations", "K", "batches to run; 0 means one pass over the data",
         .integer = &job.iterations, .max = INT32_MAX},
        {"input", "NAME=FILE.npy", "an array for an input of a deploy net; may be repeated",
         .repeated = &job.input_words},
        {"format", "FORMAT", "of the files", .choice = &format, .choices = formats},
        {0},
    };
    const struct mn_usage usage = {
        .command = "features",
        .synopsis = "--model NET --weights FILE --blobs A,B --output DIR [FLAGS]",
        .about = "Runs a net's TEST phase, and writes each blob to DIR/<blob>.npy.",
        .example = "monsoon features --model lenet.prototxt --weights lenet_iter_4000.caffemodel "
                   "--blobs f1,label --output features",
        .flags = flags,
    };
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = extract(&job, err);
    clear(&job);
    return code;
}
