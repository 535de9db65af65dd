/* What the operator has set up: the people who hold credentials, and the queues. */
#pragma once

#include "proto/state.pb-c.h"
#include "scheduler/cluster/amount.h"

struct mn_queue {
    char *name;
    uint32_t share;
    bool is_configured; /* otherwise it lasts only as long as it has jobs */
    size_t job_count;   /* that have not ended */
    struct mn_amount reserved;

    /* The planner's. */
    double use;    /* the part of the cluster that it held after the latest plan */
    double served; /* that, summed over recent time */
    size_t cursor;
};

/* Starts zeroed. */
struct mn_registry {
    Mn__Person **people;
    size_t person_count;
    struct mn_queue **queues;
    size_t queue_count;
    bool is_dirty;
};

void mn_registry_release(struct mn_registry *registry);
void mn_registry_load(struct mn_registry *registry, const Mn__Registry *record);

/* The packed record, for the caller to free; or NULL if nothing has changed. */
uint8_t *mn_registry_take_record(struct mn_registry *registry, size_t *bytes);

/* Both can be repeated. */
int mn_registry_admit(struct mn_registry *registry, const Mn__Person *person, uint64_t time_ms,
                      struct mn_error *err);
int mn_registry_revoke(struct mn_registry *registry, const char *name, uint64_t time_ms,
                       struct mn_error *err);
const Mn__Person *mn_registry_person(const struct mn_registry *registry, const char *name);
const char *mn_registry_key_holder(const struct mn_registry *registry, const char *public_key);

int mn_registry_set_queue(struct mn_registry *registry, const Mn__Queue *setting,
                          struct mn_error *err);

/* Until the operator sets up a queue, a job may name any. NULL names the default. */
int mn_registry_check_queue(const struct mn_registry *registry, const char *name,
                            struct mn_error *err);

/* Makes it if need be. */
struct mn_queue *mn_registry_queue(struct mn_registry *registry, const char *name);
void mn_registry_drop_idle_queues(struct mn_registry *registry);
