/* A shard has a table of these, one for each chunk of the job. Only the shard changes it, when it
 * adopts a map; the services, the forwarder and the follower borrow it. */
#pragma once

#include "server/dense/chunk.h"
#include "server/rows/row_chunk.h"
#include "server/staging.h"

struct mn_held_chunk {
    struct mn_chunk *dense; /* both are NULL if only other servers have it */
    struct mn_row_chunk *rows;
    struct mn_staging *staging; /* beside either, if the job stages its pushes */
    bool is_led;                /* this server is its primary */
};
