#include "lib/model/table_file.h"

#include <assert.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/npy_header.h"
#include "lib/base/text.h"

enum array { IDS, VALUES, STATE, ARRAYS };

enum { HEADER_BYTES = 128, PAGE_BYTES = 4 << 20 };

static struct mn_path path_of(const char *prefix, enum array array) {
    static const char *const names[] = {[IDS] = "ids", [VALUES] = "values", [STATE] = "state"};
    assert(array < ARRAYS);
    return mn_path("%s.%s.npy", prefix, names[array]);
}

static uint32_t columns_of(const Mn__Table *table, enum array array) {
    return array == VALUES ? table->width : mn_table_row_values(table) - table->width;
}

struct mn_table_writer {
    const Mn__Table *table;
    struct mn_output outputs[ARRAYS];
    size_t array_count;
    struct mn_path state_path;
    uint64_t row_count;
};

static void write_header(const struct mn_table_writer *writer, enum array array) {
    struct mn_shape row = {array != IDS, {columns_of(writer->table, array)}};
    mn_npy_header_write(writer->outputs[array].stream, HEADER_BYTES, array == IDS ? "<u8" : "<f4",
                        writer->row_count, &row);
}

int mn_table_writer_open(const char *prefix, const Mn__Table *table, bool with_state,
                         struct mn_table_writer **out, struct mn_error *err) {
    struct mn_table_writer *writer = mn_alloc(1, sizeof *writer);
    writer->table = table;
    writer->array_count = with_state && columns_of(table, STATE) > 0 ? ARRAYS : STATE;
    writer->state_path = path_of(prefix, STATE);
    int code = mn_make_folder_of(writer->state_path.text, err);
    for (enum array array = IDS; code == MN_OK && array < writer->array_count; array++) {
        code = mn_output_open(&writer->outputs[array], path_of(prefix, array).text, 0666, err);
        if (code == MN_OK) write_header(writer, array);
    }
    if (code != MN_OK) mn_table_writer_free(writer);
    *out = code == MN_OK ? writer : NULL;
    return code;
}

int mn_table_writer_append(struct mn_table_writer *writer, const struct mn_segment *rows,
                           struct mn_error *err) {
    uint32_t width = writer->table->width;
    if (rows->count == 0) return MN_OK;
    if (rows->row_values !=
        (writer->array_count > STATE ? mn_table_row_values(writer->table) : width))
        return mn_fail(err, MN_EINVAL, "rows of %" PRIu32 " values do not fit table %s",
                       rows->row_values, writer->table->name);
    for (enum array array = IDS; array < writer->array_count; array++) {
        FILE *stream = writer->outputs[array].stream;
        if (array == IDS) fwrite(rows->ids, sizeof *rows->ids, rows->count, stream);
        for (size_t i = 0; array != IDS && i < rows->count; i++)
            fwrite(rows->values + i * rows->row_values + (array == STATE ? width : 0),
                   sizeof(float), columns_of(writer->table, array), stream);
        if (ferror(stream))
            return mn_fail_errno(err, "cannot write %s", writer->outputs[array].path);
    }
    writer->row_count += rows->count;
    return MN_OK;
}

static int remove_file(const char *path, struct mn_error *err) {
    return unlink(path) == 0 || errno == ENOENT ? MN_OK
                                                : mn_fail_errno(err, "cannot replace %s", path);
}

int mn_table_files_remove(const char *prefix, struct mn_error *err) {
    for (enum array array = IDS; array < ARRAYS; array++)
        MN_TRY(remove_file(path_of(prefix, array).text, err));
    return MN_OK;
}

int mn_table_writer_flush(struct mn_table_writer *writer, struct mn_error *err) {
    for (enum array array = IDS; array < writer->array_count; array++) {
        FILE *stream = writer->outputs[array].stream;
        bool is_at_start = fseek(stream, 0, SEEK_SET) == 0;
        if (is_at_start) write_header(writer, array);
        if (!is_at_start || fflush(stream) != 0 || ferror(stream) || fsync(fileno(stream)) != 0)
            return mn_fail_errno(err, "cannot write %s", writer->outputs[array].path);
    }
    return MN_OK;
}

int mn_table_writer_commit(struct mn_table_writer *writer, struct mn_error *err) {
    MN_TRY(mn_table_writer_flush(writer, err));
    MN_TRY(remove_file(writer->outputs[IDS].path, err));
    MN_TRY(remove_file(writer->state_path.text, err));
    for (size_t array = writer->array_count; array-- > 0;)
        MN_TRY(mn_output_commit(&writer->outputs[array], err));
    return MN_OK;
}

void mn_table_writer_free(struct mn_table_writer *writer) {
    if (!writer) return;
    for (enum array array = IDS; array < ARRAYS; array++)
        mn_output_discard(&writer->outputs[array]);
    free(writer);
}

struct input {
    char *path;
    FILE *stream; /* NULL for a state that is not there */
    struct mn_npy_header header;
};

struct mn_table_reader {
    const Mn__Table *table;
    struct input inputs[ARRAYS];
    uint64_t rows_left;
    uint32_t page_rows, row_values;
    uint64_t *ids;
    float *values;
};

static size_t id_bytes(const struct input *ids) {
    bool is_integer =
        ids->header.type[0] == '<' && (ids->header.type[1] == 'u' || ids->header.type[1] == 'i');
    return is_integer && (ids->header.type[2] == '4' || ids->header.type[2] == '8')
               ? ids->header.type[2] - '0'
               : 0;
}

static int check_array(const struct mn_table_reader *reader, enum array array,
                       struct mn_error *err) {
    const struct input *input = &reader->inputs[array], *ids = &reader->inputs[IDS];
    uint32_t columns = columns_of(reader->table, array);
    if (input->header.is_fortran && input->header.shape.rank > 1)
        return mn_fail(err, MN_EINVAL, "%s is in Fortran order; save numpy.ascontiguousarray of it",
                       input->path);
    if (array == IDS && (input->header.shape.rank != 1 || !id_bytes(input)))
        return mn_fail(err, MN_EINVAL, "%s must be a vector of 64-bit integers", input->path);
    if (array != IDS && strcmp(input->header.type, "<f4") != 0)
        return mn_fail(err, MN_EINVAL, "%s must hold float32", input->path);
    if (array != IDS && (input->header.shape.rank != 2 || input->header.shape.dims[1] != columns))
        return mn_fail(err, MN_EINVAL, "%s must have the shape (n, %" PRIu32 ") for table %s%s",
                       input->path, columns, reader->table->name,
                       array == STATE ? "; remove it if it is another optimizer's" : "");
    if (input->header.shape.dims[0] != ids->header.shape.dims[0])
        return mn_fail(err, MN_EINVAL, "%s has %" PRId64 " rows, but %s has %" PRId64, input->path,
                       input->header.shape.dims[0], ids->path, ids->header.shape.dims[0]);
    struct stat info;
    size_t row_bytes = array == IDS ? id_bytes(input) : columns * sizeof(float);
    if (fstat(fileno(input->stream), &info) == 0 && S_ISREG(info.st_mode) && row_bytes &&
        (uint64_t)(info.st_size - ftello(input->stream)) / row_bytes <
            (uint64_t)input->header.shape.dims[0])
        return mn_fail(err, MN_EINVAL, "%s is truncated", input->path);
    return MN_OK;
}

static int open_inputs(struct mn_table_reader *reader, const char *prefix, struct mn_error *err) {
    for (enum array array = IDS; array < ARRAYS; array++) {
        struct input *input = &reader->inputs[array];
        input->path = mn_copy_text(path_of(prefix, array).text);
        input->stream = fopen(input->path, "rbe");
        if (!input->stream && array == STATE && errno == ENOENT) break;
        if (!input->stream) return mn_fail_errno(err, "cannot open %s", input->path);
        MN_TRY(mn_npy_header_read(input->stream, input->path, &input->header, err));
        MN_TRY(check_array(reader, array, err));
    }
    return MN_OK;
}

int mn_table_reader_open(const char *prefix, const Mn__Table *table, struct mn_table_reader **out,
                         struct mn_error *err) {
    struct mn_table_reader *reader = mn_alloc(1, sizeof *reader);
    reader->table = table;
    *out = NULL;
    int code = open_inputs(reader, prefix, err);
    if (code != MN_OK) {
        mn_table_reader_free(reader);
        return code;
    }
    reader->rows_left = (uint64_t)reader->inputs[IDS].header.shape.dims[0];
    reader->row_values = reader->inputs[STATE].stream ? mn_table_row_values(table) : table->width;
    reader->page_rows = (uint32_t)(PAGE_BYTES / mn_segment_bytes(1, reader->row_values));
    reader->ids = mn_alloc(reader->page_rows, sizeof *reader->ids);
    reader->values = mn_alloc(reader->page_rows, reader->row_values * sizeof(float));
    *out = reader;
    return MN_OK;
}

void mn_table_reader_free(struct mn_table_reader *reader) {
    if (!reader) return;
    for (enum array array = IDS; array < ARRAYS; array++) {
        if (reader->inputs[array].stream) fclose(reader->inputs[array].stream);
        free(reader->inputs[array].path);
    }
    free(reader->ids);
    free(reader->values);
    free(reader);
}

static int read_item(const struct input *input, void *item, size_t bytes, struct mn_error *err) {
    if (fread(item, 1, bytes, input->stream) == bytes) return MN_OK;
    return ferror(input->stream) ? mn_fail_errno(err, "cannot read %s", input->path)
                                 : mn_fail(err, MN_EINVAL, "%s is truncated", input->path);
}

int mn_table_reader_next(struct mn_table_reader *reader, struct mn_segment *rows,
                         struct mn_error *err) {
    const struct input *inputs = reader->inputs;
    uint32_t count = (uint32_t)MN_MIN(reader->rows_left, reader->page_rows);
    size_t width = reader->table->width;
    for (size_t i = 0; i < count; i++) {
        uint64_t id = 0;
        float *row = reader->values + i * reader->row_values;
        MN_TRY(read_item(&inputs[IDS], &id, id_bytes(&inputs[IDS]), err));
        reader->ids[i] = strcmp(inputs[IDS].header.type, "<i4") == 0 ? (uint64_t)(int32_t)id : id;
        MN_TRY(read_item(&inputs[VALUES], row, width * sizeof *row, err));
        if (inputs[STATE].stream)
            MN_TRY(read_item(&inputs[STATE], row + width,
                             (reader->row_values - width) * sizeof *row, err));
    }
    reader->rows_left -= count;
    *rows = (struct mn_segment){0, count, reader->row_values, reader->ids, reader->values};
    return MN_OK;
}
