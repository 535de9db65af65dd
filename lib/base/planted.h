/* Planted bugs show that a test can fail. MN_PLANTED(name) marks where one goes, and is false in
 * all that ships. In a test's own build of the file, it is true if $MN_PLANTED_BUG is that name. */
#pragma once

#ifdef MN_HAS_PLANTED_BUGS
#include <stdlib.h>
#include <string.h>
#define MN_PLANTED(name) (getenv("MN_PLANTED_BUG") && strcmp(getenv("MN_PLANTED_BUG"), #name) == 0)
#else
#define MN_PLANTED(name) 0
#endif
