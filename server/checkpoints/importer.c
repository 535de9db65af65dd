#include "server/checkpoints/importer.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/model/checkpoint_chain.h"
#include "lib/model/table_names.h"
#include "server/checkpoints/fetcher.h"

/* A table that both models have. */
struct match {
    uint32_t old_index, index;
    bool keeps_state; /* its method is the same */
    uint64_t updates; /* that it has had, in all */
};

struct mn_importer {
    uint64_t job;
    const Mn__Restore *restore;
    const struct mn_layout *layout;
    const struct mn_held_chunk *chunks;
    struct mn_row_pool *pool;
    struct match *matches;
    size_t match_count;

    struct mn_layout *old_layout;
    Mn__Policy old_policy;
    struct mn_job_rules old_rules;

    /* The old chunk at hand: it is being fetched while there is a fetcher, and then copied. */
    uint32_t next_slice;
    struct mn_row_chunk *old;
    struct mn_fetcher *fetcher;
    size_t match;
    uint64_t cursor;
    bool is_done;
};

static bool fits(const struct mn_layout *layout, const Mn__Checkpoint *checkpoint) {
    bool has_all = checkpoint->iteration >= layout->model->first_iteration;
    for (size_t i = 0; i <= checkpoint->n_bases; i++)
        has_all &= mn_checkpoint_link(checkpoint, i)->n_parts == layout->chunk_count;
    return has_all;
}

int mn_importer_new(uint64_t job, const Mn__Restore *restore, const struct mn_layout *layout,
                    const struct mn_held_chunk *chunks, struct mn_row_pool *pool,
                    struct mn_importer **out, struct mn_error *err) {
    struct mn_layout *old_layout;
    MN_TRY(mn_layout_new(restore->tables_of, &old_layout, err));
    if (!fits(old_layout, restore->checkpoint)) {
        mn_layout_free(old_layout);
        return mn_fail(err, MN_EINVAL, "the checkpoint does not fit its model");
    }
    struct mn_importer *importer = *out = mn_alloc(1, sizeof *importer);
    *importer = (struct mn_importer){job,
                                     restore,
                                     layout,
                                     chunks,
                                     pool,
                                     .old_layout = old_layout,
                                     .old_policy = {MN_MESSAGE(policy), .workers = 1},
                                     .old_rules = {old_layout, &importer->old_policy}};
    for (uint32_t i = 0, old_index; i < layout->model->n_tables; i++) {
        const Mn__Table *table = layout->model->tables[i];
        if (!mn_model_find_table(old_layout->model, table->name, &old_index)) continue;
        const Mn__Table *old = old_layout->model->tables[old_index];
        if (old->width == table->width)
            MN_APPEND(importer->matches, importer->match_count,
                      (struct match){old_index, i, .keeps_state = old->method == table->method});
    }
    return MN_OK;
}

static void drop_old_chunk(struct mn_importer *importer) {
    mn_fetcher_free(importer->fetcher);
    mn_row_chunk_free(importer->old);
    importer->fetcher = NULL;
    importer->old = NULL;
}

void mn_importer_free(struct mn_importer *importer) {
    if (!importer) return;
    drop_old_chunk(importer);
    mn_layout_free(importer->old_layout);
    free(importer->matches);
    free(importer);
}

/* NULL unless this server leads it. */
static struct mn_row_chunk *led_chunk(const struct mn_importer *importer, uint32_t slice) {
    const struct mn_held_chunk *held =
        &importer->chunks[importer->layout->dense_chunk_count + slice];
    return held->is_led ? held->rows : NULL;
}

struct slices {
    uint32_t first, last;
};

/* The new chunks that may get rows of an old one. Each has one range of the ids' hashes. */
static struct slices heirs_of(const struct mn_importer *importer, uint32_t old_slice) {
    uint32_t before = importer->old_layout->row_chunk_count,
             after = importer->layout->row_chunk_count;
    return (struct slices){old_slice * after / before, ((old_slice + 1) * after - 1) / before};
}

static bool is_needed(const struct mn_importer *importer, uint32_t old_slice) {
    struct slices heirs = heirs_of(importer, old_slice);
    for (uint32_t slice = heirs.first; importer->match_count && slice <= heirs.last; slice++)
        if (led_chunk(importer, slice)) return true;
    return false;
}

static void begin_old_chunk(struct mn_importer *importer, uint32_t slice) {
    const Mn__Checkpoint *checkpoint = importer->restore->checkpoint;
    uint32_t chunk = importer->old_layout->dense_chunk_count + slice;
    const Mn__ChunkVersion *version =
        checkpoint->versions ? mn_chunk_versions_at(checkpoint->versions, chunk) : NULL;
    importer->old = mn_row_chunk_new(&importer->old_rules, importer->pool, slice,
                                     version ? version->iteration : checkpoint->iteration);
    importer->fetcher =
        mn_fetcher_new(&(struct mn_fetcher_config){.job = checkpoint->job,
                                                   .checkpoint = checkpoint->id,
                                                   .planes = 1,
                                                   .sources = importer->restore->sources,
                                                   .source_count = importer->restore->n_sources,
                                                   .for_job = importer->job});
    for (size_t i = 0; i <= checkpoint->n_bases; i++) {
        const Mn__Checkpoint *link = mn_checkpoint_link(checkpoint, i);
        mn_fetcher_want(
            importer->fetcher,
            (struct mn_wanted_chunk){link->id, link->iteration, chunk, link->parts[chunk], true});
    }
    importer->match = importer->cursor = 0;
}

int mn_importer_receive(struct mn_importer *importer, const struct mn_event *event,
                        struct mn_error *err) {
    if (!importer->fetcher) return MN_OK;
    bool is_wanted;
    MN_TRY(mn_fetcher_receive(importer->fetcher, event, &is_wanted, err));
    bool is_base =
        event->message->fetched->fetch->key->checkpoint != importer->restore->checkpoint->id;
    if (is_wanted)
        MN_TRY(mn_row_chunk_load_page(importer->old, event->payload, event->payload_bytes, is_base,
                                      err));
    if (!mn_fetcher_is_done(importer->fetcher)) return MN_OK;
    mn_fetcher_free(importer->fetcher);
    importer->fetcher = NULL;
    return MN_OK;
}

/* Stores those of the rows that belong to the slice. `room` is as large as their segment. */
static int store_in(const struct mn_importer *importer, uint32_t slice, uint32_t table,
                    const struct mn_segment *rows, void *room, struct mn_error *err) {
    uint32_t slices = importer->layout->row_chunk_count, count = 0;
    for (size_t i = 0; i < rows->count; i++)
        count += mn_row_chunk_of(rows->ids[i], slices) == slice;
    size_t values = rows->row_values;
    struct mn_segment own = mn_segment_begin(room, table, count, rows->row_values);
    for (size_t i = 0, at = 0; i < rows->count; i++) {
        if (mn_row_chunk_of(rows->ids[i], slices) != slice) continue;
        own.ids[at] = rows->ids[i];
        memcpy(own.values + at++ * values, rows->values + i * values, values * sizeof(float));
    }
    struct mn_row_push store = {.payload = room, .bytes = mn_segment_bytes(count, values)};
    Mn__ChunkReply reply = {MN_MESSAGE(chunk_reply)};
    MN_TRY(mn_row_chunk_check_push(led_chunk(importer, slice), &store, err));
    MN_TRY(mn_row_chunk_push(led_chunk(importer, slice), &store, &reply, err));
    if (reply.outcome == MN__CHUNK_REPLY__OUTCOME__ACCEPTED) return MN_OK;
    return mn_fail(err, MN_EINVAL, "table %s has values that are not finite",
                   importer->layout->model->tables[table]->name);
}

static int copy_page(struct mn_importer *importer, struct mn_error *err) {
    struct match *match = &importer->matches[importer->match];
    char *page = mn_resize(NULL, 2, MN_BATCH_BYTES);
    size_t bytes = mn_row_chunk_scan(importer->old, false, match->old_index, match->keeps_state,
                                     &importer->cursor, page);
    struct mn_segment rows = {0};
    mn_segment_next(page, bytes, &(size_t){0}, &rows);
    struct slices heirs = heirs_of(importer, importer->next_slice - 1);
    int code = MN_OK;
    for (uint32_t slice = heirs.first; rows.count && slice <= heirs.last && code == MN_OK; slice++)
        if (led_chunk(importer, slice))
            code = store_in(importer, slice, match->index, &rows, page + MN_BATCH_BYTES, err);
    free(page);
    if (importer->cursor != 0) return code;
    uint64_t updates = importer->old_layout->model->first_iteration +
                       mn_row_chunk_updates(importer->old, match->old_index);
    if (match->keeps_state) match->updates = MN_MAX(match->updates, updates);
    if (++importer->match == importer->match_count) drop_old_chunk(importer);
    return code;
}

/* Adam's moments go with its count of steps. This comes last, since a table that has a count takes
 * no more stores: so a script's first values cannot replace the rows. */
static int set_counts(struct mn_importer *importer, struct mn_error *err) {
    uint64_t first = importer->layout->model->first_iteration;
    for (uint32_t slice = 0; slice < importer->layout->row_chunk_count; slice++)
        for (size_t i = 0; led_chunk(importer, slice) && i < importer->match_count; i++) {
            const struct match *match = &importer->matches[i];
            MN_TRY(mn_row_chunk_set_updates(led_chunk(importer, slice), match->index,
                                            match->updates - MN_MIN(match->updates, first), err));
        }
    importer->is_done = true;
    return MN_OK;
}

/* A page at a time, so that the server's other work goes on. */
int mn_importer_flush(struct mn_importer *importer, int64_t now_ms, struct mn_outbox *outbox,
                      struct mn_error *err) {
    assert(!importer->is_done);
    if (importer->old && !importer->fetcher) MN_TRY(copy_page(importer, err));
    while (!importer->old && importer->next_slice < importer->old_layout->row_chunk_count)
        if (is_needed(importer, importer->next_slice++))
            begin_old_chunk(importer, importer->next_slice - 1);
    if (importer->fetcher) mn_fetcher_flush(importer->fetcher, now_ms, outbox);
    return importer->old ? MN_OK : set_counts(importer, err);
}

int64_t mn_importer_deadline_ms(const struct mn_importer *importer) {
    return importer->fetcher ? mn_fetcher_deadline_ms(importer->fetcher) : 0;
}

bool mn_importer_is_done(const struct mn_importer *importer) {
    return importer->is_done;
}
