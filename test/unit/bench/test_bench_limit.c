#include "bench/harness/limit.h"
#include "support/nets.h"

static void expect(struct mn_job_profile profile, enum mn_limit limit, int servers) {
    assert_string_equal(mn_limit_names[mn_job_limit(&profile)], mn_limit_names[limit]);
    assert_int_equal(mn_servers_needed(&profile), servers);
}

static struct mn_job_profile eight_workers(double data, double wait, double server_cores) {
    return (struct mn_job_profile){.workers = 8,
                                   .servers = 1,
                                   .data = data,
                                   .wait = wait,
                                   .worker_cores = 8 * (1 - data - wait),
                                   .server_cores = server_cores,
                                   .busiest_server_cores = server_cores};
}

static void test_each_limit_is_told_from_the_others(void **state) {
    (void)state;
    expect(eight_workers(0.01, 0.05, 0.3), MN_LIMIT_COMPUTE, 1);
    expect(eight_workers(0.5, 0.05, 0.2), MN_LIMIT_DATA, 1);
    /* Twice the pushes would take 1.9 cores, which is three servers at 70%. */
    expect(eight_workers(0, 0.5, 0.95), MN_LIMIT_SERVERS, 3);
    expect(eight_workers(0, 0.75, 0.1), MN_LIMIT_NETWORK, 4);
    expect(eight_workers(0, 0.98, 0.01), MN_LIMIT_NETWORK, 8);
}

static void test_one_host_is_not_blamed_on_the_network(void **state) {
    (void)state;
    struct mn_job_profile profile = eight_workers(0, 0.75, 0.1);
    profile.shares_memory = true;
    expect(profile, MN_LIMIT_SERVERS, 1);
    profile.shares_full_host = true;
    expect(profile, MN_LIMIT_COMPUTE, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_limit_is_told_from_the_others),
        cmocka_unit_test(test_one_host_is_not_blamed_on_the_network),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
