/* Where chunks go: equal shards, replicas apart, and moves that never leave a chunk without a copy.
 */
#include "support/unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scheduler/training/placement.h"

enum { CHUNKS = 67, PLACES = CHUNKS * MN_PLACES, MAX_STEPS = 12 };

struct cluster {
    struct mn_roster roster;
    struct mn_holder holders[PLACES];
    uint32_t replicas;
    uint64_t generation;
};

static struct mn_node *add_server(struct cluster *cluster, const char *host) {
    Mn__NodeRecord record = {MN_MESSAGE(node_record), .id = cluster->roster.count + 2,
                             .host = (char *)host, .pid = 1, .address = "address"};
    struct mn_node *server = mn_roster_load(&cluster->roster, &record, 0);
    server->report_sequence = 1;
    return server;
}

static size_t count_on(const struct cluster *cluster, const struct mn_node *server, int place) {
    size_t count = 0;
    for (size_t i = (size_t)place; i < PLACES; i += MN_PLACES)
        count += cluster->holders[i].server == server;
    return count;
}

/* Does what the scheduler does: chooses servers, takes a step, and waits for the followers. */
static bool step(struct cluster *cluster, size_t wanted) {
    struct mn_placement_goal goal = {.replicas = cluster->replicas,
                                     .generation = ++cluster->generation};
    bool is_first = !cluster->holders[0].server, has_changed = true;
    mn_placement_choose_servers(&cluster->roster, cluster->holders, CHUNKS, wanted, &goal);
    struct mn_holder before[PLACES];
    memcpy(before, cluster->holders, sizeof before);
    if (is_first)
        mn_placement_spread(cluster->holders, CHUNKS, &goal);
    else
        has_changed = mn_placement_improve(cluster->holders, CHUNKS, &goal);
    free(goal.servers);

    for (size_t i = 0; i < PLACES && !is_first; i += MN_PLACES) {
        bool had_it = false;
        for (size_t j = i; j < i + MN_PLACES; j++)
            had_it |= before[j].server == cluster->holders[i].server;
        assert_true(had_it);
    }
    for (size_t i = 0; i < PLACES; i++)
        cluster->holders[i].is_complete = cluster->holders[i].server != NULL;
    for (size_t i = 0; i < cluster->roster.count; i++) {
        struct mn_node *server = cluster->roster.nodes[i];
        server->load = count_on(cluster, server, 0) + count_on(cluster, server, 1) +
                           count_on(cluster, server, 2) >
                       0;
    }
    return has_changed;
}

static void settle_and_check(struct cluster *cluster, size_t servers) {
    for (int steps = 0; step(cluster, servers); steps++) assert_true(steps < MAX_STEPS);
    assert_int_equal(mn_placement_copies(cluster->holders, CHUNKS), cluster->replicas);
    size_t used = 0;
    for (size_t i = 0; i < cluster->roster.count; i++) {
        const struct mn_node *server = cluster->roster.nodes[i];
        if (!server->load) continue;
        used++;
        assert_true(mn_node_is_usable(server));
        assert_in_range(count_on(cluster, server, 0), CHUNKS / servers,
                        (CHUNKS + servers - 1) / servers);
        assert_int_equal(count_on(cluster, server, 2), 0);
        if (cluster->replicas == 2)
            assert_in_range(count_on(cluster, server, 1), CHUNKS / servers - 2,
                            CHUNKS / servers + 2);
    }
    assert_int_equal(used, servers);
}

static void test_shards_stay_equal_as_servers_come_and_go(void **state) {
    (void)state;
    for (uint32_t replicas = 1; replicas <= 2; replicas++) {
        struct cluster cluster = {.replicas = replicas};
        add_server(&cluster, "one");
        for (size_t servers = 2; servers <= 7; servers++) {
            add_server(&cluster, "one");
            settle_and_check(&cluster, servers);
        }
        for (size_t servers = 6; servers >= 2; servers--) {
            cluster.roster.nodes[6 - servers]->is_draining = true;
            settle_and_check(&cluster, servers);
        }
        mn_roster_release(&cluster.roster);
    }
}

static void test_replicas_go_to_different_hosts(void **state) {
    (void)state;
    struct cluster cluster = {.replicas = 2};
    add_server(&cluster, "one");
    add_server(&cluster, "one");
    settle_and_check(&cluster, 2);
    add_server(&cluster, "two");
    settle_and_check(&cluster, 2);
    for (size_t i = 0; i < PLACES; i += MN_PLACES)
        assert_string_not_equal(cluster.holders[i].server->record.host,
                                cluster.holders[i + 1].server->record.host);
    mn_roster_release(&cluster.roster);
}

static void test_only_a_complete_follower_is_a_copy(void **state) {
    (void)state;
    struct cluster cluster = {.replicas = 2};
    struct mn_node *first = add_server(&cluster, "one"), *second = add_server(&cluster, "two");
    settle_and_check(&cluster, 2);
    first->is_dead = true;
    size_t led_by_first = cluster.holders[0].server == first ? 0 : MN_PLACES;
    cluster.holders[led_by_first + 1].is_complete = false;
    assert_int_equal(mn_placement_copies(cluster.holders, CHUNKS), 0);

    cluster.holders[led_by_first + 1].is_complete = true;
    assert_true(mn_placement_fail_over(cluster.holders, CHUNKS, false));
    assert_int_equal(count_on(&cluster, second, 0), CHUNKS);
    assert_int_equal(count_on(&cluster, NULL, 1), CHUNKS);
    mn_roster_release(&cluster.roster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shards_stay_equal_as_servers_come_and_go),
        cmocka_unit_test(test_replicas_go_to_different_hosts),
        cmocka_unit_test(test_only_a_complete_follower_is_a_copy),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
