#include "cli/jobs/model_export.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/control/job_json.h"
#include "lib/model/checkpoint_chain.h"
#include "lib/model/entries.h"
#include "lib/model/table_file.h"
#include "server/rows/row_chunk.h"

#define MN_MODEL_FILE "model.safetensors"
#define MN_TABLES_KEY "tables" /* in its metadata: the tables' prefixes, between slashes */

struct reading {
    const struct mn_model_export *export;
    const Mn__Checkpoint *checkpoint;
    struct mn_layout *layout;
    char *table_names; /* see MN_TABLES_KEY */
};

/* Does something with one chunk, from one source. */
typedef int chunk_taker(const struct reading *reading, size_t source, Mn__Fetch fetch, void *target,
                        struct mn_error *err);

static int take_from_any(const struct reading *reading, const Mn__Checkpoint *link, uint32_t chunk,
                         chunk_taker *take, void *target, struct mn_error *err) {
    const Mn__Restore *restore = reading->export->manifest->restore;
    Mn__PartKey key = {MN_MESSAGE(part_key),
                       .job = mn_checkpoint_owner(reading->checkpoint, reading->export->job),
                       .checkpoint = link->id, .part = link->parts[chunk]};
    Mn__Fetch fetch = {MN_MESSAGE(fetch), .key = &key, .chunk = chunk,
                       .iteration = link->iteration};
    int code = mn_fail(err, MN_EINVAL, "part %" PRIu32 " of the checkpoint is missing", key.part);
    for (size_t i = 0; i < restore->n_sources && code != MN_OK && code != MN_ETIMEOUT; i++) {
        const Mn__PartSource *source = restore->sources[i];
        if (source->part == key.part &&
            link->id == (source->has_checkpoint ? source->checkpoint : reading->checkpoint->id))
            code = take(reading, i, fetch, target, err);
    }
    return code;
}

/* Names are only for messages in monsoon.h, so two may be the same. `taken` is a JSON object. */
static char *unique_name(json_t *taken, const char *name) {
    json_t *text = mn_json_text(name);
    char *unique = mn_copy_text(json_string_value(text));
    for (int copy = 2; json_object_get(taken, unique); copy++) {
        free(unique);
        unique = mn_format("%s#%d", json_string_value(text), copy);
    }
    json_decref(text);
    return unique;
}

struct contents {
    struct mn_placed_entry *entries;
    size_t count;
};

static void write_header(const struct reading *reading, struct contents all, FILE *stream) {
    json_t *header =
        json_pack("{s:{s:s, s:o, s:s*}}", "__metadata__", "format", "pt", "iteration",
                  json_sprintf("%" PRIu64, mn_checkpoint_shown_iteration(reading->checkpoint)),
                  MN_TABLES_KEY, reading->table_names);
    json_int_t offset = 0;
    for (size_t i = 0; i < all.count; i++) {
        const Mn__Entry *entry = &all.entries[i].entry;
        json_t *shape = json_array();
        for (size_t j = 0; j < entry->n_shape; j++)
            json_array_append_new(shape, json_integer((json_int_t)entry->shape[j]));
        json_int_t end = offset + (json_int_t)mn_entry_bytes(entry);
        char *name = unique_name(header, entry->name);
        json_object_set_new(header, name,
                            json_pack("{s:s, s:o, s:[I, I]}", "dtype", entry->type, "shape", shape,
                                      "data_offsets", offset, end));
        free(name);
        offset = end;
    }
    char *text = json_dumps(header, JSON_COMPACT);
    size_t bytes = mn_round_up(strlen(text), sizeof(uint64_t));
    fwrite(&(uint64_t){htole64(bytes)}, sizeof(uint64_t), 1, stream);
    fprintf(stream, "%-*s", (int)bytes, text);
    free(text);
    json_decref(header);
}

/* The weights of the chunk that was read last, which most often has the next entry too. */
struct held_chunk {
    uint32_t index;
    void *values;
};

static int take_weights(const struct reading *reading, size_t source, Mn__Fetch fetch, void *target,
                        struct mn_error *err) {
    struct held_chunk *held = target;
    void *values;
    size_t bytes;
    MN_TRY(reading->export->read(reading->export->context, source, &fetch, &values, &bytes, err));
    if (bytes != mn_layout_chunk_values(reading->layout, fetch.chunk) * sizeof(float)) {
        free(values);
        return mn_fail(err, MN_EINVAL, "chunk %" PRIu32 " has the wrong size", fetch.chunk);
    }
    free(held->values);
    *held = (struct held_chunk){fetch.chunk, values};
    return MN_OK;
}

static int write_entry(const struct reading *reading, const struct mn_placed_entry *placed,
                       struct held_chunk *held, FILE *stream, struct mn_error *err) {
    uint64_t chunk_bytes = reading->layout->chunk_values * sizeof(float);
    for (uint64_t at = placed->start, end = at + mn_entry_bytes(&placed->entry); at < end;) {
        uint32_t chunk = (uint32_t)(at / chunk_bytes);
        if (!held->values || held->index != chunk)
            MN_TRY(take_from_any(reading, reading->checkpoint, chunk, take_weights, held, err));
        uint64_t bytes = MN_MIN(end - at, chunk_bytes - at % chunk_bytes);
        fwrite((char *)held->values + at % chunk_bytes, 1, bytes, stream);
        at += bytes;
    }
    return MN_OK;
}

static int write_tensors(const struct reading *reading, FILE *stream, struct mn_error *err) {
    struct contents all;
    all.entries = mn_layout_entries(reading->layout, &all.count);
    struct held_chunk held = {0};
    write_header(reading, all, stream);
    int code = MN_OK;
    for (size_t i = 0; i < all.count && code == MN_OK; i++)
        code = write_entry(reading, &all.entries[i], &held, stream, err);
    free(held.values);
    free(all.entries);
    return code;
}

/* The latest of each row is kept, so pages from a copy that then failed do no harm. */
static int take_pages(const struct reading *reading, size_t source, Mn__Fetch fetch, void *rows,
                      struct mn_error *err) {
    int code = MN_OK;
    for (struct mn_row_cursor next = {0}; code == MN_OK && next.store != MN_NO_MORE_PAGES;
         fetch.plane++) {
        void *page;
        size_t bytes;
        MN_TRY(reading->export->read(reading->export->context, source, &fetch, &page, &bytes, err));
        code = mn_row_page_next(page, bytes, &next, err);
        if (code == MN_OK)
            code = mn_row_chunk_load_page(rows, page, bytes,
                                          fetch.key->checkpoint != reading->checkpoint->id, err);
        free(page);
    }
    return code;
}

static int append_rows(struct mn_row_chunk *rows, uint32_t table, struct mn_table_writer *writer,
                       struct mn_error *err) {
    void *page = mn_resize(NULL, MN_BATCH_BYTES, 1);
    uint64_t cursor = 0;
    int code = MN_OK;
    do {
        size_t bytes = mn_row_chunk_scan(rows, false, table, true, &cursor, page), offset = 0;
        struct mn_segment segment;
        if (mn_segment_next(page, bytes, &offset, &segment))
            code = mn_table_writer_append(writer, &segment, err);
    } while (code == MN_OK && cursor != 0);
    free(page);
    return code;
}

/* A chunk is restored as a server would do it, which leaves out the rows that have expired. */
static int write_row_chunk(const struct reading *reading, uint32_t chunk,
                           struct mn_table_writer **writers, struct mn_error *err) {
    const Mn__Checkpoint *checkpoint = reading->checkpoint;
    const Mn__ChunkVersion *version =
        checkpoint->versions ? mn_chunk_versions_at(checkpoint->versions, chunk) : NULL;
    struct mn_job_rules rules = {reading->layout, &(Mn__Policy){MN_MESSAGE(policy), .workers = 1}};
    struct mn_row_pool *pool = mn_row_pool_new();
    mn_row_pool_set_limit(pool, SIZE_MAX);
    struct mn_row_chunk *rows =
        mn_row_chunk_new(&rules, pool, chunk - reading->layout->dense_chunk_count,
                         version ? version->iteration : checkpoint->iteration);
    int code = MN_OK;
    for (size_t i = 0; i <= checkpoint->n_bases && code == MN_OK; i++)
        code =
            take_from_any(reading, mn_checkpoint_link(checkpoint, i), chunk, take_pages, rows, err);
    for (uint32_t table = 0; table < reading->layout->model->n_tables && code == MN_OK; table++)
        code = append_rows(rows, table, writers[table], err);
    mn_row_chunk_free(rows);
    mn_row_pool_free(pool);
    return code;
}

/* Their files' prefixes, between slashes; NULL if there are none. Free it. */
static char *name_tables(const Mn__Model *model) {
    json_t *taken = json_object();
    char *names = NULL;
    for (size_t i = 0; i < model->n_tables; i++) {
        char *flat = mn_copy_text(model->tables[i]->name);
        for (char *slash = flat; (slash = strchr(slash, '/'));) *slash = '_';
        char *name = unique_name(taken, flat);
        json_object_set_new(taken, name, json_true());
        char *longer = names ? mn_format("%s/%s", names, name) : mn_copy_text(name);
        free(names);
        names = longer;
        free(name);
        free(flat);
    }
    json_decref(taken);
    return names;
}

static int write_tables(const struct reading *reading, struct mn_table_writer **writers,
                        struct mn_error *err) {
    const struct mn_layout *layout = reading->layout;
    const char *name = reading->table_names;
    for (size_t i = 0; i < layout->model->n_tables; i++) {
        int bytes = (int)strcspn(name, "/");
        char *prefix = mn_format("%s/%.*s", reading->export->folder, bytes, name);
        int code = mn_table_writer_open(prefix, layout->model->tables[i], true, &writers[i], err);
        free(prefix);
        MN_TRY(code);
        name += bytes + 1;
    }
    for (uint32_t chunk = layout->dense_chunk_count; chunk < layout->chunk_count; chunk++)
        MN_TRY(write_row_chunk(reading, chunk, writers, err));
    return MN_OK;
}

enum { MAX_HEADER_BYTES = 100 << 20 /* the format's own limit */ };

/* NULL if there is no such file, or it is of another format. */
static json_t *read_header(const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) return NULL;
    uint64_t bytes;
    json_t *header = NULL;
    if (fread(&bytes, sizeof bytes, 1, file) == 1 && (bytes = le64toh(bytes)) <= MAX_HEADER_BYTES) {
        char *text = mn_alloc(bytes, 1);
        if (fread(text, 1, bytes, file) == bytes) header = json_loadb(text, bytes, 0, NULL);
        free(text);
    }
    fclose(file);
    return header;
}

/* Clears a folder of the model that was exported there before. That model's file names its tables,
 * so no other file is touched. */
static int remove_earlier(const char *folder, struct mn_error *err) {
    char *path = mn_format("%s/" MN_MODEL_FILE, folder);
    json_t *header = read_header(path);
    char *names = mn_copy_text(
        json_string_value(json_object_get(json_object_get(header, "__metadata__"), MN_TABLES_KEY)));
    int code = MN_OK;
    for (char *rest = names, *name; code == MN_OK && (name = strsep(&rest, "/"));) {
        char *prefix = mn_format("%s/%s", folder, name);
        code = mn_table_files_remove(prefix, err);
        free(prefix);
    }
    if (code == MN_OK && unlink(path) != 0 && errno != ENOENT)
        code = mn_fail_errno(err, "cannot replace %s", path);
    free(names);
    json_decref(header);
    free(path);
    return code;
}

/* An earlier model goes only once all of this one is on the disk, and before any of it shows. So
 * the folder never has files of both. */
static int write_files(const struct reading *reading, struct mn_output *output,
                       struct mn_table_writer **writers, struct mn_error *err) {
    size_t count = reading->layout->model->n_tables;
    MN_TRY(write_tensors(reading, output->stream, err));
    MN_TRY(write_tables(reading, writers, err));
    if (fflush(output->stream) != 0 || ferror(output->stream) || fsync(fileno(output->stream)) != 0)
        return mn_fail_errno(err, "cannot write %s", output->path);
    for (size_t i = 0; i < count; i++) MN_TRY(mn_table_writer_flush(writers[i], err));
    MN_TRY(remove_earlier(reading->export->folder, err));
    for (size_t i = 0; i < count; i++) MN_TRY(mn_table_writer_commit(writers[i], err));
    return mn_output_commit(output, err);
}

static int write_model(const struct reading *reading, struct mn_error *err) {
    for (size_t i = 0; i <= reading->checkpoint->n_bases; i++)
        if (mn_checkpoint_link(reading->checkpoint, i)->n_parts != reading->layout->chunk_count)
            return mn_fail(err, MN_EINVAL, "the checkpoint does not fit its model");
    MN_TRY(mn_make_writable_folder(reading->export->folder, err));
    char *path = mn_format("%s/" MN_MODEL_FILE, reading->export->folder);
    struct mn_output output = {0};
    int code = mn_output_open(&output, path, 0666, err);
    size_t count = reading->layout->model->n_tables;
    struct mn_table_writer **writers = mn_alloc(count, sizeof *writers);
    if (code == MN_OK) code = write_files(reading, &output, writers, err);
    for (size_t i = 0; i < count; i++) mn_table_writer_free(writers[i]);
    free(writers);
    mn_output_discard(&output);
    free(path);
    return code;
}

int mn_model_export(const struct mn_model_export *export, struct mn_error *err) {
    struct reading reading = {.export = export,
                              .checkpoint = export->manifest->restore->checkpoint};
    MN_TRY(mn_layout_new(export->manifest->model, &reading.layout, err));
    reading.table_names = name_tables(reading.layout->model);
    int code = write_model(&reading, err);
    free(reading.table_names);
    mn_layout_free(reading.layout);
    return code;
}
