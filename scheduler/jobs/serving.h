/* The scheduler's part in reading a model from outside its job. It tells a reader which servers to
 * ask, and tells the servers who may ask. An ended job's checkpoint is restored for its readers, as
 * shards on the servers that have its parts.
 *
 * None of this is stored. Readers ask again and again, so a restart only makes them wait. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "scheduler/jobs/job.h"

/* Starts zeroed, but for `cluster`: the scheduler's own file, which outlives it. */
struct mn_serving {
    const struct mn_cluster *cluster;
    struct mn_grant *grants;
    struct mn_served_model **models;
    size_t grant_count, model_count;
};

void mn_serving_release(struct mn_serving *serving);

/* For someone who may read the job: `reader_key` is their credential's public key, or NULL for the
 * operator. Fails if the model never will be readable. Free the view with mn_message_free. */
int mn_serving_view(struct mn_serving *serving, const struct mn_job *job,
                    const Mn__ViewQuery *query, const char *reader_key,
                    const struct mn_job_context *context, Mn__ModelView **out,
                    struct mn_error *err);

/* Ends the grants that are revoked or unused, and unloads the models that nobody reads: sooner if a
 * job is waiting for the servers. */
void mn_serving_supervise(struct mn_serving *serving, bool are_servers_wanted,
                          const struct mn_job_context *context);

/* After the jobs' own orders: appends the ended jobs' shards, and the grants for all. They are
 * borrowed. */
void mn_serving_order_server(struct mn_serving *serving, const struct mn_node *server,
                             Mn__ServerOrders *orders);
