/* The HDF5Data layer: the rows of the files in a list, one data set for each top. Rows are read in
 * blocks when they are wanted in order and singly when not, so memory does not follow file size. */
#include <inttypes.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/redact.h"
#include "worker/engine/caffe/hdf5_file.h"
#include "worker/engine/data/source.h"

enum { OPEN_FILES = 16, BLOCK_BYTES = 256 << 10 };

struct part {
    char *location, *path; /* the second has no credentials */
    struct mn_sighting sighting;
    struct mn_cached cached;
    uint64_t first_record, row_count;
    struct mn_hdf5_file *file; /* NULL while closed */
};

struct column {
    struct mn_shape row;
    struct mn_scratch block;
};

struct table {
    struct mn_data_source source;
    struct part *parts;
    size_t part_count;
    struct part *open_parts[OPEN_FILES];
    struct column *columns; /* one for each top */
    uint64_t block_first, block_count, most_block_rows;
};

static int open_part(struct table *table, struct part *part, struct mn_error *err) {
    if (part->file) return MN_OK;
    struct part **seat = &table->open_parts[(size_t)(part - table->parts) % OPEN_FILES];
    if (*seat) {
        mn_hdf5_free((*seat)->file);
        (*seat)->file = NULL;
        mn_cached_release(&(*seat)->cached);
    }
    *seat = part;
    MN_TRY(mn_cache_visit(part->location, &part->sighting, &part->cached, err));
    int code = mn_hdf5_open(part->cached.path, &part->file, err);
    if (code != MN_OK) mn_cached_explain(&part->cached, part->location, err);
    return code;
}

static int measure_column(struct table *table, struct part *part, size_t top,
                          struct mn_error *err) {
    const char *name = table->source.layer->top[top];
    struct mn_shape shape, *known = &table->columns[top].row;
    MN_TRY(mn_hdf5_shape(part->file, name, &shape, err));
    if (shape.rank == 0) return mn_fail(err, MN_EINVAL, "data set \"%s\" has no rows", name);
    struct mn_shape row = mn_shape_row(&shape);
    if (!mn_shape_count(&row) || mn_shape_count(&row) > INT32_MAX)
        return mn_fail(err, MN_EINVAL,
                       "the rows of \"%s\" are %s; they must hold from 1 to 2^31 "
                       "values",
                       name, mn_shape_text(&row).text);
    if (part == table->parts) *known = row;
    if (top == 0) part->row_count = (uint64_t)shape.dims[0];
    if (!mn_shape_equal(&row, known))
        return mn_fail(err, MN_EINVAL, "the rows of \"%s\" are %s, but in the first file %s", name,
                       mn_shape_text(&row).text, mn_shape_text(known).text);
    if ((uint64_t)shape.dims[0] != part->row_count)
        return mn_fail(err, MN_EINVAL, "\"%s\" has %" PRId64 " rows, but \"%s\" has %" PRIu64, name,
                       shape.dims[0], table->source.layer->top[0], part->row_count);
    return MN_OK;
}

static int measure_parts(struct table *table, const struct mn_list *list, struct mn_error *err) {
    struct mn_data_source *source = &table->source;
    table->parts = mn_alloc(list->count, sizeof *table->parts);
    for (size_t i = 0; i < list->count; i++) {
        struct part *part = &table->parts[table->part_count++];
        part->location = mn_source_resolve_listed(source, list->entries[i].path);
        part->path = mn_redact(part->location);
        part->first_record = source->record_count;
        int code = open_part(table, part, err);
        for (size_t top = 0; top < source->layer->n_top && code == MN_OK; top++)
            code = measure_column(table, part, top, err);
        if (code != MN_OK)
            return mn_error_prefix(err, "%s:%u: %s", source->path, list->entries[i].line,
                                   part->path);
        source->record_count += part->row_count;
    }
    if (source->record_count) return MN_OK;
    return mn_fail(err, MN_EINVAL, "the files listed in %s hold no rows", source->path);
}

static int find_file(const void *source, const char *name, bool *exists, struct mn_error *err) {
    return mn_source_find_listed(mn_source_resolve_listed(source, name), exists, err);
}

static int open_table(struct mn_data_source *source, struct mn_error *err) {
    struct table *table = (struct table *)source;
    const Caffe__HDF5DataParameter *param = source->layer->hdf5_data_param;
    table->columns = mn_alloc(source->layer->n_top, sizeof *table->columns);
    if (source->layer->transform_param)
        return mn_fail(err, MN_EINVAL,
                       "an HDF5Data layer takes no transform_param; follow it with "
                       "a Power or Crop layer");
    MN_TRY(mn_source_locate(source, "hdf5_data_param", param ? param->source : NULL, err));
    source->batch_size = param->batch_size;
    source->shuffles |= param->shuffle != 0;

    struct mn_list list;
    int code =
        mn_source_read_list(source, &(struct mn_list_rules){false, find_file, source}, &list, err);
    if (code == MN_OK) code = measure_parts(table, &list, err);
    mn_list_release(&list);
    size_t row_bytes = 1;
    for (size_t top = 0; top < source->layer->n_top; top++)
        row_bytes += mn_shape_count(&table->columns[top].row) * sizeof(float);
    table->most_block_rows = source->shuffles ? 1 : 1 + BLOCK_BYTES / row_bytes;
    return code;
}

/* The last part that starts at or before the record; empty ones are thereby passed over. */
static struct part *part_of(const struct table *table, uint64_t index) {
    size_t low = 0, high = table->part_count;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(table->parts[middle].first_record <= index ? &low : &high) = middle;
    }
    return &table->parts[low];
}

static int read_block(struct table *table, struct part *part, uint64_t index,
                      struct mn_error *err) {
    uint64_t first_row = index - part->first_record;
    uint64_t count = MN_MIN(table->most_block_rows, part->row_count - first_row);
    table->block_count = 0;
    MN_TRY(open_part(table, part, err));
    for (size_t top = 0; top < table->source.layer->n_top; top++) {
        struct column *column = &table->columns[top];
        struct mn_shape shape;
        const char *name = table->source.layer->top[top];
        MN_TRY(mn_hdf5_shape(part->file, name, &shape, err));
        if (mn_shape_span(&shape, 1, shape.rank) != mn_shape_count(&column->row))
            return mn_fail(err, MN_EINVAL, "it changed while it was in use");
        MN_TRY(mn_scratch_reserve(&column->block,
                                  count * mn_shape_count(&column->row) * sizeof(float), err));
        MN_TRY(mn_hdf5_read(part->file, name, first_row, count, (float *)column->block.data, err));
    }
    table->block_first = index;
    table->block_count = count;
    return MN_OK;
}

static int read_row(struct mn_data_source *source, uint64_t index, struct mn_sample *samples,
                    struct mn_error *err) {
    struct table *table = (struct table *)source;
    if (index < table->block_first || index >= table->block_first + table->block_count) {
        struct part *part = part_of(table, index);
        if (read_block(table, part, index, err)) return mn_error_prefix(err, "%s", part->path);
    }
    for (size_t top = 0; top < source->layer->n_top; top++) {
        const struct column *column = &table->columns[top];
        size_t offset = (index - table->block_first) * mn_shape_count(&column->row) * sizeof(float);
        samples[top] =
            (struct mn_sample){.shape = column->row, .values = column->block.data + offset};
    }
    return MN_OK;
}

static int name_row(struct mn_data_source *source, uint64_t index, char **key,
                    struct mn_error *err) {
    (void)err;
    const struct part *part = part_of((struct table *)source, index);
    *key = mn_format("%s:%" PRIu64, mn_path_name(part->path), index - part->first_record);
    return MN_OK;
}

static void close_table(struct mn_data_source *source) {
    struct table *table = (struct table *)source;
    for (size_t i = 0; i < table->part_count; i++) {
        mn_hdf5_free(table->parts[i].file);
        mn_cached_release(&table->parts[i].cached);
        free(table->parts[i].sighting.version);
        free(table->parts[i].location);
        free(table->parts[i].path);
    }
    for (size_t top = 0; table->columns && top < source->layer->n_top; top++)
        free(table->columns[top].block.data);
    free(table->parts);
    free(table->columns);
}

const struct mn_source_type mn_source_hdf5_data = {
    "HDF5Data", sizeof(struct table), open_table, read_row, name_row, close_table,
};
