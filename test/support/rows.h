/* A row chunk of a model with two tables, and batches of rows for it. */
#pragma once

#include "server/rows/row_chunk.h"

struct mn_test_tables {
    Mn__Policy policy;
    struct mn_layout *layout;
    struct mn_job_rules rules;
    struct mn_row_pool *pool;
    struct mn_row_chunk *chunk;
    Mn__Group group, *groups[1];
    Mn__Step step;
};

/* SGD on rows of `width` normal values. */
Mn__Table mn_test_table(uint32_t width);

/* Table 0 is that one, and table 1 has rows of 3 zeros. `sync_workers` is 0 for async mode. */
struct mn_test_tables *mn_test_tables_new(Mn__Table table, uint32_t sync_workers);

/* Begins its chunk anew, with so much memory and a disk in that folder. */
void mn_test_tables_spill(struct mn_test_tables *tables, const char *folder, size_t memory_bytes);
void mn_test_tables_free(struct mn_test_tables *tables);

struct mn_test_payload {
    char *data;
    size_t bytes;
};

/* Appends a segment. Its values follow from `seed`, and lie within 1 of 0. */
struct mn_segment mn_test_add_rows(struct mn_test_payload *payload, uint32_t table,
                                   const uint64_t *ids, uint32_t count, uint32_t row_values,
                                   uint64_t seed);

/* Checks the push and makes it, and returns the outcome. */
Mn__ChunkReply__Outcome mn_test_push_rows(struct mn_row_chunk *chunk, uint64_t ticket,
                                          const Mn__Step *step, struct mn_test_payload payload);

/* All that a scan of table 0 gives, with the state, as one record after another. Free the data. */
struct mn_test_payload mn_test_scan_rows(struct mn_row_chunk *chunk, bool is_cut);
