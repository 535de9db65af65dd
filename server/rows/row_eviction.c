/* An exact order of all rows would cost memory for each, and a write for each update. So victims
 * are the worst of a sample: the rows that follow a random position, sixteen for each victim. A
 * chunk with no more rows than the smallest sample evicts exactly. */
#include "server/rows/row_eviction.h"

#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/random.h"

enum { LEAST_SAMPLE = 256, MOST_SAMPLE = 4096, ROWS_FOR_VICTIM = 16 };

struct candidate {
    uint64_t rank, stamp, id;
};

static int compare_candidates(const void *first, const void *second) {
    const struct candidate *a = first, *b = second;
    if (a->rank != b->rank) return a->rank < b->rank ? -1 : 1;
    if (a->stamp != b->stamp) return a->stamp < b->stamp ? -1 : 1;
    return mn_row_hash(a->id) < mn_row_hash(b->id) ? -1 : 1;
}

struct sampling {
    struct mn_row_cache *cache;
    uint32_t table;
    const struct mn_row_form *form;
    uint64_t oldest_stamp, newest_stamp;
};

/* Expired rows go first. Those just updated go last, or under LFU no new row could stay. */
static uint64_t rank_of(const struct sampling *sampling, const struct mn_row *row) {
    if (mn_row_stamp(row) < sampling->oldest_stamp) return 0;
    return ((uint64_t)(mn_row_stamp(row) == sampling->newest_stamp) << 33) + 1 +
           mn_row_form_updates(sampling->form, row->values);
}

/* `count` is at most the table's rows. Returns fewer only if the disk has failed. */
static size_t take_sample(const struct sampling *sampling, uint64_t position, size_t count,
                          struct candidate *sample) {
    size_t taken = 0, most = MN_BATCH_BYTES / mn_row_bytes_for(sampling->form->stored_values);
    for (size_t ends = 0; taken < count && ends < 2; ends += position == 0) {
        struct mn_row_run run;
        mn_row_run_start(&run, position, UINT64_MAX, MN_MIN(count - taken, most));
        mn_row_cache_scan(sampling->cache, sampling->table, 0, &run);
        for (size_t i = 0; i < run.count; i++)
            sample[taken++] = (struct candidate){rank_of(sampling, run.rows[i]),
                                                 mn_row_stamp(run.rows[i]), run.rows[i]->id};
        position = run.last + 1;
        mn_row_run_release(&run);
    }
    return taken;
}

/* Puts the `wanted` worst first, in no order. */
static void select_worst(struct candidate *sample, size_t count, size_t wanted) {
    for (size_t low = 0, high = count; high - low > 1;) {
        struct candidate pivot = sample[low + (high - low) / 2];
        sample[low + (high - low) / 2] = sample[high - 1];
        size_t below = low;
        for (size_t i = low; i < high - 1; i++) {
            struct candidate each = sample[i];
            if (compare_candidates(&each, &pivot) > 0) continue;
            sample[i] = sample[below];
            sample[below++] = each;
        }
        sample[high - 1] = sample[below];
        sample[below] = pivot;
        if (below < wanted)
            low = below + 1;
        else
            high = below;
    }
}

bool mn_rows_evict(const struct mn_eviction *eviction) {
    struct mn_row_records *records = eviction->records;
    const struct mn_row_form *form = &eviction->form;
    uint32_t table = eviction->table;
    uint64_t quota = eviction->quota, iteration = eviction->iteration;
    struct sampling sampling = {mn_row_records_cache(records), table, form,
                                mn_row_records_oldest_stamp(records, table, iteration),
                                mn_row_records_stamp(records, iteration)};
    struct candidate sample[MOST_SAMPLE];
    for (uint64_t rows, turn = 0; (rows = mn_row_cache_count(sampling.cache, table)) > quota;) {
        uint64_t excess = rows - quota;
        size_t count =
            MN_MIN(rows, MN_MIN(MN_MAX(ROWS_FOR_VICTIM * excess, LEAST_SAMPLE), MOST_SAMPLE));
        size_t victims = count == rows ? excess : MN_MIN(excess, count / ROWS_FOR_VICTIM);
        if (take_sample(&sampling, mn_random_key(iteration, turn++), count, sample) < count)
            return false;
        select_worst(sample, count, victims);
        for (size_t i = 0; i < victims; i++)
            if (!eviction->notify(eviction->context, table, form, sample[i].id) ||
                !mn_row_records_evict(records, table, sample[i].id))
                return false;
    }
    return true;
}
