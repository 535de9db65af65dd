/* Finding workers for a set of tasks, all or none. */
#pragma once

#include "scheduler/cluster/roster.h"

/* Tasks of one size. */
struct mn_demand {
    struct mn_amount size;
    uint32_t count;
};

enum { MN_MAX_ROLES = 8 };

/* A job's workers, and then each of its roles. */
struct mn_demands {
    struct mn_demand kinds[1 + MN_MAX_ROLES];
    size_t count;
    const char *user; /* the job's */
};

/* The usable workers, and how much of each is to be had. */
struct mn_room {
    struct mn_node *worker;
    struct mn_amount left;
    bool is_closed; /* to the job at hand, so nothing is left */
};
struct mn_rooms {
    struct mn_room *items;
    size_t count;
};

/* As if nothing ran, on the workers that serve this user (NULL: on all). Free `items`. */
struct mn_rooms mn_rooms_empty(const struct mn_roster *roster, const char *user);

int64_t mn_rooms_fit(const struct mn_rooms *rooms, struct mn_amount size);

/* Takes the tasks out of the rooms, and lists their workers in the order of the demands; free the
 * list. If they do not all fit, it changes nothing and returns NULL. */
struct mn_node **mn_rooms_pack(struct mn_rooms *rooms, const struct mn_demands *demands);

/* Whether they would fit if nothing else ran. */
bool mn_demands_can_fit(const struct mn_demands *demands, const struct mn_roster *roster);
