/* Writes a job's chart as a TensorBoard event file.
 *
 * TensorBoard follows one file of a folder at a time, so the scheduler sends the chart to one task.
 * After that task's death or a rollback, a new file tells the job's whole course again, and starts
 * with a mark that makes TensorBoard forget the older files' account of it. */
#pragma once

#include "proto/message.h"

struct mn_event_file;

/* Touches no file until there is news. */
struct mn_event_file *mn_event_file_new(const char *folder);
void mn_event_file_free(struct mn_event_file *file);

/* After a failure, it ignores the rest of that edition. */
int mn_event_file_write(struct mn_event_file *file, const Mn__ChartNews *news,
                        struct mn_error *err);
