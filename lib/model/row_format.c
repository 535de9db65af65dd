#include "lib/model/row_format.h"

#include <math.h>
#include <string.h>

#include "kernels/optimizers/optimizer.h"

uint32_t mn_table_row_values(const Mn__Table *table) {
    const struct mn_optimizer *optimizer = mn_optimizer_of(table->method);
    if (!optimizer || !optimizer->update_row) return 0;
    return table->width * (1 + optimizer->row_arrays) + optimizer->row_scalars;
}

int mn_table_check(const Mn__Table *table, struct mn_error *err) {
    if (table->width == 0 || table->width > MN_MAX_ROW_WIDTH)
        return mn_fail(err, MN_EINVAL, "table %s has rows of %u values; from 1 to %d are possible",
                       table->name, table->width, MN_MAX_ROW_WIDTH);
    if (mn_table_row_values(table) == 0)
        return mn_fail(err, MN_EINVAL,
                       "table %s needs SGD, Adagrad, row-wise Adagrad, Adam or FTRL as its method",
                       table->name);
    if (table->initializer > MONSOON_NORMAL)
        return mn_fail(err, MN_EINVAL, "table %s has an unknown initializer", table->name);
    if (table->eviction > MONSOON_LFU || table->precision > MONSOON_ROWS_BF16)
        return mn_fail(err, MN_EINVAL, "table %s has an unknown eviction or precision",
                       table->name);
    if (table->eviction != MONSOON_LRU && table->max_rows == 0)
        return mn_fail(err, MN_EINVAL, "table %s has a rule for eviction, but no max_rows",
                       table->name);
    /* A normal draw lies within six deviations. */
    if (!isfinite(8 * table->initial_scale))
        return mn_fail(err, MN_EINVAL, "table %s has an initial scale that is not finite",
                       table->name);
    if (!isfinite(table->initial_state) || table->initial_state < 0)
        return mn_fail(err, MN_EINVAL,
                       "table %s has an initial state that is negative or not finite", table->name);
    return MN_OK;
}

struct mn_segment mn_segment_begin(void *at, uint32_t table, uint32_t count, uint32_t row_values) {
    memcpy(at, (uint32_t[]){table, count, row_values}, MN_SEGMENT_HEAD_BYTES);
    mn_row_id *ids = (mn_row_id *)((char *)at + MN_SEGMENT_HEAD_BYTES);
    return (struct mn_segment){table, count, row_values, ids, (float *)(ids + count)};
}

bool mn_segment_next(const void *payload, size_t bytes, size_t *offset,
                     struct mn_segment *segment) {
    uint32_t head[3];
    if (bytes - *offset < sizeof head) return false;
    const char *at = (const char *)payload + *offset;
    memcpy(head, at, sizeof head);
    if (head[2] > MN_BATCH_BYTES || mn_segment_bytes(head[1], head[2]) > bytes - *offset)
        return false;
    mn_row_id *ids = (mn_row_id *)(at + sizeof head);
    *segment = (struct mn_segment){head[0], head[1], head[2], ids, (float *)(ids + head[1])};
    *offset += mn_segment_bytes(head[1], head[2]);
    return true;
}

size_t mn_payload_values(const void *payload, size_t bytes) {
    size_t offset = 0, values = 0;
    for (struct mn_segment segment; mn_segment_next(payload, bytes, &offset, &segment);)
        values += (size_t)segment.count * segment.row_values;
    return values;
}
