#include "client/exchange/row_batch.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/optimizers/optimizer.h"
#include "lib/base/memory.h"

enum { PREFETCH_ROWS = 8, CACHE_LINE_VALUES = 16, PREFETCH_VALUES = 128 };

char *mn_row_batch_payload(const struct mn_row_batch *batch, uint32_t slice) {
    char *spilled = batch->payloads[slice].spilled;
    return spilled ? spilled : mn_shared_push(batch->region, slice);
}

int mn_row_batch_renew(struct mn_row_batch *batch, uint32_t slice_count, struct mn_error *err) {
    assert(!batch->region || batch->slice_count == slice_count);
    struct mn_region *region;
    MN_TRY(mn_region_new(mn_row_region_values(slice_count), &region, err));
    for (uint32_t slice = 0; slice < batch->slice_count; slice++)
        if (!batch->payloads[slice].spilled)
            memcpy(mn_shared_push(region, slice), mn_shared_push(batch->region, slice),
                   batch->payloads[slice].bytes);
    mn_region_free(batch->region);
    batch->region = region;
    batch->slice_count = slice_count;
    if (!batch->payloads) batch->payloads = mn_alloc(slice_count, sizeof *batch->payloads);
    return MN_OK;
}

void mn_row_batch_empty(struct mn_row_batch *batch) {
    for (size_t slice = 0; slice < batch->slice_count; slice++) {
        free(batch->payloads[slice].spilled);
        batch->payloads[slice] = (struct mn_row_payload){0};
    }
    mn_row_ids_release(&batch->latest_ids);
    memset(batch->has_gradient, 0, sizeof batch->has_gradient);
}

void mn_row_batch_release(struct mn_row_batch *batch) {
    mn_row_batch_empty(batch);
    mn_region_free(batch->region);
    free(batch->payloads);
    *batch = (struct mn_row_batch){0};
}

static int make_room(struct mn_row_batch *batch, const struct mn_row_ids *sorted,
                     uint32_t row_values, struct mn_error *err) {
    for (uint32_t slice = 0; slice < batch->slice_count; slice++) {
        struct mn_row_payload *payload = &batch->payloads[slice];
        size_t count = sorted->starts[slice + 1] - sorted->starts[slice];
        size_t bytes = payload->bytes + mn_segment_bytes(count, row_values);
        if (bytes <= MN_SHARED_PUSH_BYTES && !payload->spilled) continue;
        char *spilled = realloc(payload->spilled, bytes);
        if (!spilled)
            return mn_fail(err, MN_ENOMEM, "out of memory: %.1f MB of rows", (double)bytes / 1e6);
        if (!payload->spilled)
            memcpy(spilled, mn_shared_push(batch->region, slice), payload->bytes);
        payload->spilled = spilled;
    }
    return MN_OK;
}

static void append(struct mn_row_batch *batch, const struct mn_row_list *list,
                   const struct mn_row_ids *sorted, uint32_t slice, bool sums) {
    uint32_t start = sorted->starts[slice], count = sorted->starts[slice + 1] - start;
    if (count == 0 && !sums) return;
    size_t width = list->row_values;
    struct mn_row_payload *payload = &batch->payloads[slice];
    struct mn_segment segment = mn_segment_begin(
        mn_row_batch_payload(batch, slice) + payload->bytes, list->table, count, list->row_values);
    payload->bytes += mn_segment_bytes(count, width);
    memcpy(segment.ids, sorted->ids + start, count * sizeof *sorted->ids);
    const uint32_t *places = sorted->first_places + start;
    for (uint32_t i = 0; i < count; i++) {
        const float *ahead = list->values + places[MN_MIN(i + PREFETCH_ROWS, count - 1)] * width;
        for (size_t at = 0; at < MN_MIN(width, PREFETCH_VALUES); at += CACHE_LINE_VALUES)
            __builtin_prefetch(ahead + at);
        float *row = segment.values + i * width;
        uint32_t place = places[i];
        while (!sums && sorted->next_places[place] != MN_NO_PLACE)
            place = sorted->next_places[place];
        memcpy(row, list->values + place * width, width * sizeof *row);
        while ((place = sorted->next_places[place]) != MN_NO_PLACE)
            mn_blend(width, 1, row, 1, list->values + place * width);
    }
}

/* Where the table's gradients are in a slice's payload. */
static size_t find_segment(const struct mn_row_batch *batch, uint32_t slice, uint32_t table,
                           struct mn_segment *segment) {
    size_t offset = 0;
    while (mn_segment_next(mn_row_batch_payload(batch, slice), batch->payloads[slice].bytes,
                           &offset, segment) &&
           segment->table != table)
        continue;
    return offset - mn_segment_bytes(segment->count, segment->row_values);
}

bool mn_row_batch_has_ids(const struct mn_row_batch *batch, uint32_t table,
                          const struct mn_row_ids *sorted) {
    bool is_same = batch->has_gradient[table];
    for (uint32_t slice = 0; slice < batch->slice_count && is_same; slice++) {
        struct mn_segment segment = {0};
        find_segment(batch, slice, table, &segment);
        uint32_t start = sorted->starts[slice], count = sorted->starts[slice + 1] - start;
        is_same = segment.count == count &&
                  (count == 0 ||
                   memcmp(segment.ids, sorted->ids + start, count * sizeof *sorted->ids) == 0);
    }
    return is_same;
}

static void remove_table(struct mn_row_batch *batch, uint32_t table) {
    for (uint32_t slice = 0; slice < batch->slice_count; slice++) {
        struct mn_segment segment = {0};
        size_t offset = find_segment(batch, slice, table, &segment);
        size_t bytes = mn_segment_bytes(segment.count, segment.row_values);
        char *at = mn_row_batch_payload(batch, slice) + offset;
        batch->payloads[slice].bytes -= bytes;
        memmove(at, at + bytes, batch->payloads[slice].bytes - offset);
    }
}

/* Gradients replace any that the table had. */
static int put(struct mn_row_batch *batch, const struct mn_row_list *list, bool sums,
               struct mn_error *err) {
    struct mn_row_ids *sorted = &batch->latest_ids;
    mn_row_ids_release(sorted);
    MN_TRY(mn_row_ids_sort(list->count, list->ids, batch->slice_count, sorted, err));
    MN_TRY(make_room(batch, sorted, list->row_values, err));
    if (sums && batch->has_gradient[list->table]) remove_table(batch, list->table);
    batch->has_gradient[list->table] |= sums;
    for (uint32_t slice = 0; slice < batch->slice_count; slice++)
        append(batch, list, sorted, slice, sums);
    return MN_OK;
}

/* Joins the table's earlier sums and the new rows in one list. */
static int add_again(struct mn_row_batch *batch, const struct mn_row_list *list,
                     struct mn_error *err) {
    struct mn_segment *segments = mn_alloc(batch->slice_count, sizeof *segments);
    size_t total = list->count, row_bytes = list->row_values * sizeof(float);
    for (uint32_t slice = 0; slice < batch->slice_count; slice++) {
        find_segment(batch, slice, list->table, &segments[slice]);
        total += segments[slice].count;
    }
    uint64_t *ids = reallocarray(NULL, total, sizeof *ids + row_bytes);
    if (!ids) {
        free(segments);
        return mn_fail(err, MN_ENOMEM, "out of memory: summing %zu rows", total);
    }
    char *values = (char *)(ids + total);
    size_t count = 0;
    for (uint32_t slice = 0; slice < batch->slice_count; count += segments[slice++].count) {
        memcpy(ids + count, segments[slice].ids, segments[slice].count * sizeof *ids);
        memcpy(values + count * row_bytes, segments[slice].values,
               segments[slice].count * row_bytes);
    }
    memcpy(ids + count, list->ids, list->count * sizeof *ids);
    memcpy(values + count * row_bytes, list->values, list->count * row_bytes);
    struct mn_row_list joined = {list->table, list->row_values, total, ids, (float *)values};
    int code = put(batch, &joined, true, err);
    free(ids);
    free(segments);
    return code;
}

int mn_row_batch_add(struct mn_row_batch *batch, const struct mn_row_list *gradients,
                     struct mn_error *err) {
    if (!batch->has_gradient[gradients->table]) return put(batch, gradients, true, err);
    return gradients->count ? add_again(batch, gradients, err) : MN_OK;
}

int mn_row_batch_set(struct mn_row_batch *batch, const struct mn_row_list *values,
                     struct mn_error *err) {
    return put(batch, values, false, err);
}

/* Each slice's size, and then the payloads. */
void *mn_row_batch_pack(const struct mn_row_batch *batch, size_t *bytes) {
    *bytes = batch->slice_count * sizeof(size_t);
    for (size_t slice = 0; slice < batch->slice_count; slice++)
        *bytes += batch->payloads[slice].bytes;
    size_t *sizes = mn_resize(NULL, *bytes, 1);
    char *at = (char *)(sizes + batch->slice_count);
    for (uint32_t slice = 0; slice < batch->slice_count; slice++) {
        sizes[slice] = batch->payloads[slice].bytes;
        at = mempcpy(at, mn_row_batch_payload(batch, slice), sizes[slice]);
    }
    return sizes;
}

void mn_row_batch_unpack(struct mn_row_batch *batch, const void *packed) {
    const size_t *sizes = packed;
    const char *at = (const char *)(sizes + batch->slice_count);
    for (uint32_t slice = 0; slice < batch->slice_count; at += sizes[slice++]) {
        assert(batch->payloads[slice].bytes == 0 && !batch->payloads[slice].spilled);
        batch->payloads[slice].bytes = sizes[slice];
        if (sizes[slice] > MN_SHARED_PUSH_BYTES)
            batch->payloads[slice].spilled = mn_resize(NULL, sizes[slice], 1);
        memcpy(mn_row_batch_payload(batch, slice), at, sizes[slice]);
    }
}
