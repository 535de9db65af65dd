/* A server's or worker's /healthz and /readyz. They need no token, and tell nothing else. */
#pragma once

#include "lib/node/lifecycle.h"
#include "scheduler/web/http.h"

/* End it with mn_http_stop. */
int mn_health_start(const char *listen, struct mn_lifecycle *lifecycle, struct mn_http **out,
                    struct mn_error *err);
