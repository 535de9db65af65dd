/* Unpacks tar (plain or compressed), zip and 7z archives that nobody has vouched for. */
#pragma once

#include "lib/base/error.h"

/* Makes `folder` if need be. Nothing is written outside it: an absolute path, a "..", a write
 * through a link and a special file all fail the call, which may leave earlier entries behind. So
 * does unpacking to more than MONSOON_ARCHIVE_LIMIT bytes, to more than the disk can spare, or to
 * a million entries. `shown_name`
 * stands for the archive in errors. */
int mn_archive_extract(const char *path, const char *shown_name, const char *folder,
                       struct mn_error *err);
