/* What the files behind shard.h share. */
#pragma once

#include "server/checkpoints/saving.h"
#include "server/dense/chunk.h"
#include "server/replication/forwarder.h"
#include "server/replication/gather.h"
#include "server/shard.h"

/* The latest request of one rank for one chunk. */
struct mn_request {
    uint64_t task, number;
    uint64_t iteration, pulled_version;
    uint32_t plane;
    bool is_cut, is_shared, follows_push, takes_encoded, is_waiting;
};

struct mn_held_chunk {
    struct mn_chunk *chunk;      /* NULL if only other servers have it */
    struct mn_row_chunk *rows;   /* in its place, for a row chunk */
    struct mn_request *requests; /* one for each rank, where we are the primary */
    uint64_t tenure, position;   /* where we are a follower; see Change in shards.proto */
    char *pieces;                /* of the next change's payload */
    size_t piece_bytes;
};

struct mn_rank {
    uint64_t task, peer;
    struct mn_window *window, *row_window;
    struct mn_served_lane *lanes; /* NULL until it has sent rows */
};

enum { MN_STAGING_SLOTS = 16 /* more than there are threads */ };

struct mn_shard {
    struct mn_shard_config config;
    struct mn_layout *layout;
    Mn__Policy *policy;
    struct mn_job_rules rules;
    uint64_t era, generation, first_iteration;
    bool is_rebuildable;
    size_t bytes;

    struct mn_held_chunk *chunks;
    struct mn_rank *ranks;
    float *decoded; /* room for one chunk's gradient */
    struct mn_forwarder *forwarder;
    uint32_t slots[MN_STAGING_SLOTS]; /* the first chunks that it leads: see held_weights.h */
    _Atomic uint32_t busy_slots;      /* a bit for each */
    bool has_waiting_rows;            /* a pull of rows has had to wait, in this generation */

    uint64_t snapshot; /* the id of the checkpoint that it was taken for, or 0 */
    Mn__ChunkVersions *snapshot_versions;
    bool is_snapshot_whole; /* no cut has replaced any of its copies */

    Mn__Restore *restore; /* until every primary has its values */
    struct mn_gather *gather;
    char *damage;

    struct mn_row_pool *pool;
    struct mn_saving *saving;
    int64_t trim_at_ms, tend_at_ms;
    char *failure;  /* its rows ran out of room, and it does no more */
    char *overflow; /* likewise those of a new follower, until the next generation */
};

/* The iteration of the copies that a checkpoint of `iteration` reads: that, or MN_ANY_COPY. */
uint64_t mn_shard_copy_for(const struct mn_shard *shard, uint64_t checkpoint, uint64_t iteration);

/* Whether a step's numbers keep the weights finite. */
bool mn_shard_accepts_step(const struct mn_shard *shard, const Mn__Step *step);

/* A byte of scattered rows takes as long as so many of a dense chunk. */
enum { MN_ROW_EFFORT = 12 };

/* A push, or with no step a store, to different row chunks. */
struct mn_row_delivery {
    struct mn_shard *shard;
    size_t count;
    struct mn_row_parcel {
        uint32_t chunk;
        struct mn_row_push push;
        Mn__ChunkReply reply;
        /* These start zeroed, and last only for the call. */
        char *failure;
        void *journal;
        size_t journal_bytes;
    } * parcels;
};

/* A primary's changes to row chunks, which these pass on to its followers. The first fails on what
 * no correct task would send. If memory runs out, an outcome stays NOTHING and the job fails. */
int mn_shard_deliver_rows(struct mn_row_delivery *delivery, struct mn_error *err);
void mn_shard_copy_rows(struct mn_shard *shard, uint32_t chunk, uint64_t iteration);

void mn_shard_fail(struct mn_shard *shard, const char *reason);
void mn_shard_tend_rows(struct mn_shard *shard, int64_t now_ms);
void *mn_shard_fetch_page(struct mn_shard *shard, uint64_t keeper, const Mn__Fetch *fetch,
                          size_t *bytes);

int mn_shard_attach(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                    struct mn_error *err);
int mn_shard_transfer(struct mn_shard *shard, const struct mn_event *event,
                      struct mn_outbox *outbox, struct mn_error *err);
int mn_shard_transfer_rows(struct mn_shard *shard, const struct mn_event *event,
                           struct mn_outbox *outbox, struct mn_error *err);
void mn_rank_forget_rows(struct mn_rank *rank);
int mn_shard_follow(struct mn_shard *shard, const struct mn_event *event, struct mn_outbox *outbox,
                    struct mn_error *err);
