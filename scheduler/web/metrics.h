/* The cluster's figures in Prometheus's text format. Only running jobs have series of their own. */
#pragma once

#include "scheduler/charts/chart_store.h"

/* Puts a request to the scheduler's core. The response lasts until the next. */
typedef int mn_metrics_asker(void *context, Mn__Request *request, const Mn__Response **response);

/* Fails with the code of the first request that does. Free `*text`. */
int mn_metrics_collect(mn_metrics_asker *ask, void *context, struct mn_chart_store *charts,
                       char **text, size_t *bytes);
