/* One part of a checkpoint on the disk. All numbers are little-endian.
 *
 *     planes   float32 values, one plane of one chunk after another, in any order
 *              (a row chunk's planes are the pages of row_pages.h)
 *     index    for each plane: chunk u32, plane u32, offset u64, bytes u64, XXH3-64 of them u64
 *     footer   job u64, checkpoint u64, iteration u64, part u32, planes in the index u32,
 *              XXH3-64 of the index and those five fields u64, version u32, "MNCP"
 *
 * The checksums cover every byte but the last eight, which must be as they stand here. */
#pragma once

#include "server/checkpoints/disk.h"

enum { MN_PART_FILE_VERSION = 1 };

struct mn_part_writer;

int mn_part_writer_open(const char *path, struct mn_part_name name, uint64_t iteration,
                        struct mn_part_writer **out, struct mn_error *err);
int mn_part_writer_append(struct mn_part_writer *writer, uint32_t chunk, uint32_t plane,
                          const void *data, size_t bytes, struct mn_error *err);
int mn_part_writer_commit(struct mn_part_writer *writer, struct mn_error *err);

/* Leaves no file unless it was committed. */
void mn_part_writer_free(struct mn_part_writer *writer);

struct mn_part_reader;

#define MN_ANY_ITERATION UINT64_MAX

/* Fails unless the file is whole, and is that part at that iteration. */
int mn_part_reader_open(const char *path, struct mn_part_name name, uint64_t iteration,
                        struct mn_part_reader **out, struct mn_error *err);
void mn_part_reader_free(struct mn_part_reader *reader);

/* Turns a request for MN_DISK_READ_NTH into the plane that it means. */
int mn_part_reader_find_nth(const struct mn_part_reader *reader, struct mn_disk_request *request,
                            struct mn_error *err);

/* Free `*data`. */
int mn_part_reader_read(struct mn_part_reader *reader, uint32_t chunk, uint32_t plane, void **data,
                        size_t *bytes, struct mn_error *err);
