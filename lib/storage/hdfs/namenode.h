/* One WebHDFS operation: finds the active NameNode, proves who we are, and follows the redirect
 * to a DataNode. */
#pragma once

#include <jansson.h>

#include "lib/storage/driver.h"

struct mn_namenode_call {
    const char *method, *location;
    const char *operation; /* such as "OPEN&offset=5" */
    const struct mn_upload *body;
    struct mn_download *sink;
};

/* Tries each NameNode once. `answer` may be NULL; it is set to the JSON of a success, or NULL, for
 * the caller to release. A request that the server calls malformed is MN_EUSAGE. */
int mn_namenode_ask(const struct mn_namenode_call *call, json_t **answer, struct mn_error *err);
