/* A table as NumPy arrays, written and read a page at a time:
 *
 *     PREFIX.ids.npy     uint64[n]
 *     PREFIX.values.npy  float32[n, width]
 *     PREFIX.state.npy   float32[n, the rest of mn_table_row_values], if wanted and there is any
 *
 * Nothing shows until all is on the disk. The ids then appear last, so where they are, the other
 * files belong to them. */
#pragma once

#include "lib/model/row_format.h"

struct mn_table_writer;

/* The table outlives the writer. The prefix's folder is made if need be. */
int mn_table_writer_open(const char *prefix, const Mn__Table *table, bool with_state,
                         struct mn_table_writer **out, struct mn_error *err);
int mn_table_writer_append(struct mn_table_writer *writer, const struct mn_segment *rows,
                           struct mn_error *err);
/* A full disk shows here, while an earlier export is still whole. A commit begins with it. */
int mn_table_writer_flush(struct mn_table_writer *writer, struct mn_error *err);
int mn_table_writer_commit(struct mn_table_writer *writer, struct mn_error *err);
void mn_table_writer_free(struct mn_table_writer *writer); /* discards what was not committed */

int mn_table_files_remove(const char *prefix, struct mn_error *err);

struct mn_table_reader;

/* Fails unless the files fit the table and one another. Ids may be signed, and of 32 bits. */
int mn_table_reader_open(const char *prefix, const Mn__Table *table, struct mn_table_reader **out,
                         struct mn_error *err);
void mn_table_reader_free(struct mn_table_reader *reader);

/* Gives the next rows, until the next call; none at the end. They have their state, and so more
 * `row_values` than the table's width, if there is a file of it. Their ids are 8-byte aligned. */
int mn_table_reader_next(struct mn_table_reader *reader, struct mn_segment *rows,
                         struct mn_error *err);
