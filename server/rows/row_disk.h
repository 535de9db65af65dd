/* Where a shard's cold rows are. Writes gather in a few buffers, which a thread sorts and puts in
 * the file; reads look there first. A buffer goes only once the file has it, so a disk that is full
 * loses nothing, and the thread tries again until there is room.
 *
 * Any thread may call, but only one at a time for the same `mn_cold_rows`. Reads, and writes that
 * have run ahead of the thread, wait for the disk. */
#pragma once

#include "server/rows/row_store.h"

struct mn_row_disk;

/* It has no thread and no file until the first write. Freeing does not wait for either. */
struct mn_row_disk *mn_row_disk_new(const char *folder);
void mn_row_disk_free(struct mn_row_disk *disk);

bool mn_row_disk_is_used(const struct mn_row_disk *disk);

/* Whether the latest write to the file failed, and if `why` is not NULL, why. Writes then never
 * wait, and take ever more memory: so make as few as can be. */
bool mn_row_disk_is_stalled(struct mn_row_disk *disk, struct mn_error *why);

/* NULL, or why a row could not be read. It then seemed absent, so no result since can be trusted.
 */
const char *mn_row_disk_failure(const struct mn_row_disk *disk);
void mn_row_disk_fail(struct mn_row_disk *disk, const char *reason);

/* The rows that one store has on the disk. Freeing deletes them, in the background. */
struct mn_cold_rows;
struct mn_cold_rows *mn_cold_rows_new(struct mn_row_disk *disk, uint32_t row_bytes);
void mn_cold_rows_free(struct mn_cold_rows *cold);

void mn_cold_rows_put(struct mn_cold_rows *cold, const struct mn_row *row);
void mn_cold_rows_delete(struct mn_cold_rows *cold, uint64_t id);

/* For up to MN_ROWS_AT_ONCE ids: calls `take` with the index of each that is there, and its row,
 * which is not aligned. */
typedef void mn_cold_row_taker(void *context, size_t index, const void *row);
void mn_cold_rows_get(struct mn_cold_rows *cold, const uint64_t *ids, size_t count,
                      mn_cold_row_taker *take, void *context);

/* Whether it pays to say which rows will soon be read, up to MN_ROWS_AT_ONCE at a time. */
bool mn_cold_rows_want_notice(const struct mn_cold_rows *cold);
void mn_cold_rows_expect(struct mn_cold_rows *cold, const uint64_t *ids, size_t count);

/* Gives copies of the rows with that stamp or a later one. It keeps in memory the latest stamp in
 * each of many ranges of positions, and reads only those that can have such a row. */
void mn_cold_rows_scan(struct mn_cold_rows *cold, uint64_t first_stamp, struct mn_row_run *run);

/* Divides those ranges to suit so many rows, within `most_bytes`. The second gives their memory. */
void mn_cold_rows_refine(struct mn_cold_rows *cold, uint64_t row_count, size_t most_bytes);
size_t mn_cold_rows_memory_bytes(const struct mn_cold_rows *cold);
