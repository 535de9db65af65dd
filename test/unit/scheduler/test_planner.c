/* The scheduler's core, with workers whose tasks end when a test says so. */
#include "support/unit.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/control/control.h"
#include "scheduler/core.h"
#include "scheduler/jobs/job_record.h"
#include "scheduler/jobs/job_status.h"

enum { PERSON = 2, FIRST_WORKER, PATIENCE_MS = 60000 };

struct cluster {
    struct mn_scheduler *scheduler;
    int64_t now_ms;
    uint64_t serial, workers, jobs;
};

struct wish {
    uint32_t least, most, gpus;
    int32_t priority;
    char *queue, *user;
};

static struct cluster start(void) {
    return (struct cluster){
        .scheduler = mn_scheduler_new(&(struct mn_scheduler_config){
            .host = "", .address = "", .timeout_ms = INT32_MAX, .patience_ms = PATIENCE_MS})};
}

static void step(struct cluster *cluster, uint64_t from, const Mn__Envelope *message) {
    struct mn_outbox outbox = {0};
    mn_scheduler_step(cluster->scheduler,
                      &(struct mn_event){cluster->now_ms, message, .from = from}, &outbox);
    mn_outbox_release(&outbox);
    uint64_t key;
    size_t bytes;
    for (uint8_t *record; (record = mn_scheduler_next_record(cluster->scheduler, &key, &bytes));)
        free(record);
}

static void add_worker(struct cluster *cluster, uint32_t slots, uint32_t gpus) {
    Mn__Resources capacity = mn_resources(gpus, 0, 0);
    Mn__WorkerReport report = {MN_MESSAGE(worker_report),
                               .node = &(Mn__Node){MN_MESSAGE(node), .host = "host", .sequence = 1},
                               .slots = slots, .capacity = &capacity};
    step(cluster, FIRST_WORKER + cluster->workers++,
         MN_ENVELOPE(WORKER_REPORT, worker_report, &report));
}

/* Workers count from 0, and that is their process id too. */
static void report(struct cluster *cluster, uint64_t worker, Mn__WorkerReport report) {
    report.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&mn__worker_report__descriptor);
    report.node = &(Mn__Node){MN_MESSAGE(node), .host = "host", .pid = (uint32_t)worker,
                              .sequence = 1 + ++cluster->serial};
    step(cluster, FIRST_WORKER + worker, MN_ENVELOPE(WORKER_REPORT, worker_report, &report));
}

static void ask(struct cluster *cluster, Mn__Request *request) {
    request->serial = ++cluster->serial;
    step(cluster, PERSON, MN_ENVELOPE(REQUEST, request, request));
}

static uint64_t submit(struct cluster *cluster, struct wish wish) {
    Mn__Resources needs = mn_resources(wish.gpus, 0, 0);
    uint32_t least = MN_MAX(wish.least, 1);
    Mn__JobSpec spec = {MN_MESSAGE(job_spec),
                        .name = "",
                        .n_command = 1,
                        .command = (char *[]){"program"},
                        .folder = "",
                        .user = wish.user ? wish.user : "",
                        .workers = MN_MAX(wish.most, least),
                        .min_workers = least,
                        .servers = 1,
                        .replicas = 1,
                        .queue = wish.queue,
                        .has_priority = true,
                        .priority = wish.priority,
                        .needs = &needs};
    ask(cluster, MN_REQUEST(SUBMIT, submit, &spec));
    return ++cluster->jobs;
}

static void end(struct cluster *cluster, uint64_t job) {
    ask(cluster, MN_REQUEST(CANCEL, cancel, job));
}

/* For one that has not ended. */
static const struct mn_job *job_of(const struct cluster *cluster, uint64_t job) {
    return mn_scheduler_find_job(cluster->scheduler, job);
}

static uint32_t tasks_of(struct cluster *cluster, uint64_t job) {
    if (mn_scheduler_has_retired(cluster->scheduler, job)) return 0;
    return mn_job_status(job_of(cluster, job)).workers;
}

static uint64_t the_running_job(const struct cluster *cluster) {
    uint64_t stopped; /* which no worker reports on here */
    for (size_t i = 1; (stopped = mn_scheduler_active_job(cluster->scheduler, i)); i++)
        assert_true(mn_scheduler_has_retired(cluster->scheduler, stopped));
    return mn_scheduler_active_job(cluster->scheduler, 0);
}

static void test_a_stream_of_small_jobs_cannot_starve_a_large_one(void **state) {
    (void)state;
    struct cluster cluster = start();
    for (int i = 0; i < 3; i++) add_worker(&cluster, 1, 0);
    for (int i = 0; i < 3; i++) submit(&cluster, (struct wish){0});
    uint64_t large = submit(&cluster, (struct wish){.least = 2});
    for (uint64_t small = 2; small <= 3; small++) {
        assert_int_equal(tasks_of(&cluster, large), 0);
        assert_int_equal(tasks_of(&cluster, submit(&cluster, (struct wish){0})), 0);
        end(&cluster, small);
    }
    assert_int_equal(tasks_of(&cluster, large), 2);
    mn_scheduler_free(cluster.scheduler);
}

static void test_a_job_passes_those_that_wait_for_something_else(void **state) {
    (void)state;
    struct cluster cluster = start();
    add_worker(&cluster, 3, 1);
    for (int i = 0; i < 20; i++) submit(&cluster, (struct wish){.gpus = 1, .priority = 1});
    assert_int_equal(tasks_of(&cluster, submit(&cluster, (struct wish){0})), 1);
    end(&cluster, 1);
    assert_int_equal(tasks_of(&cluster, 2), 1);
    mn_scheduler_free(cluster.scheduler);
}

static void test_a_low_priority_gets_every_second_start_once_it_is_overdue(void **state) {
    (void)state;
    struct cluster cluster = start();
    add_worker(&cluster, 1, 0);
    submit(&cluster, (struct wish){0});
    for (int i = 0; i < 2; i++) submit(&cluster, (struct wish){.priority = -1000});
    for (int i = 0; i < 4; i++) submit(&cluster, (struct wish){.priority = 1000});
    const uint64_t order[] = {1, 4, 5, 2, 6, 3, 7};
    for (size_t i = 0; i < MN_COUNT(order); i++) {
        assert_int_equal(the_running_job(&cluster), order[i]);
        cluster.now_ms += PATIENCE_MS * 2 / 5;
        end(&cluster, order[i]);
    }
    mn_scheduler_free(cluster.scheduler);
}

static void test_shares_divide_the_time_of_one_slot(void **state) {
    (void)state;
    struct cluster cluster = start();
    ask(&cluster, MN_REQUEST(SET_QUEUE, set_queue,
                             (&(Mn__Queue){MN_MESSAGE(queue), .name = "large", .share = 3})));
    for (int i = 0; i < 80; i++) submit(&cluster, (struct wish){.queue = i < 40 ? NULL : "large"});
    add_worker(&cluster, 1, 0);
    int large_turns = 0;
    for (int i = 0; i < 40; i++) {
        large_turns += the_running_job(&cluster) > 40;
        cluster.now_ms += 1000;
        end(&cluster, the_running_job(&cluster));
    }
    assert_in_range(large_turns, 29, 31);
    mn_scheduler_free(cluster.scheduler);
}

static void test_nothing_shrinks_in_vain(void **state) {
    (void)state;
    struct cluster cluster = start();
    add_worker(&cluster, 2, 0);
    add_worker(&cluster, 2, 1);
    uint64_t elastic = submit(&cluster, (struct wish){.least = 2, .most = 4});
    end(&cluster, submit(&cluster, (struct wish){.least = 3, .priority = 1}));
    assert_int_equal(tasks_of(&cluster, elastic), 4);
    assert_int_equal(tasks_of(&cluster, submit(&cluster, (struct wish){.gpus = 1, .priority = 1})),
                     1);
    assert_int_equal(tasks_of(&cluster, elastic), 3);
    mn_scheduler_free(cluster.scheduler);
}

static void test_a_queue_wins_its_share_back_from_an_elastic_job(void **state) {
    (void)state;
    struct cluster cluster = start();
    add_worker(&cluster, 6, 0);
    uint64_t elastic = submit(&cluster, (struct wish){.most = 6});
    for (uint32_t i = 0; i < 5; i++)
        assert_int_equal(tasks_of(&cluster, submit(&cluster, (struct wish){.queue = "other"})),
                         i < 3);
    assert_int_equal(tasks_of(&cluster, elastic), 3);
    mn_scheduler_free(cluster.scheduler);
}

static void test_a_faulty_worker_gets_nothing_and_costs_its_jobs_nothing(void **state) {
    (void)state;
    struct cluster cluster = start();
    add_worker(&cluster, 4, 0);
    uint64_t first = submit(&cluster, (struct wish){0});
    Mn__TaskEnd end = {MN_MESSAGE(task_end), .failure = "its disk is full", .is_host_fault = true};
    Mn__TaskState task = {MN_MESSAGE(task_state),
                          .task = job_of(&cluster, first)->attempt.slots[0].order.task,
                          .end = &end};
    report(&cluster, 0,
           (Mn__WorkerReport){.slots = 4, 1, (Mn__TaskState *[]){&task}, .fault = end.failure});
    uint64_t second = submit(&cluster, (struct wish){0});
    for (uint64_t job = first; job <= second; job++)
        assert_string_equal(
            job_of(&cluster, job)->info.reason,
            "waiting for a worker; worker 0 on host takes no tasks: its disk is full");

    add_worker(&cluster, 1, 0);
    assert_int_equal(job_of(&cluster, first)->attempt.slots[0].worker->record.id, FIRST_WORKER + 1);
    assert_int_equal(job_of(&cluster, first)->attempt.number, 1);
    assert_int_equal(tasks_of(&cluster, second), 0);
    report(&cluster, 0, (Mn__WorkerReport){.slots = 4});
    assert_int_equal(tasks_of(&cluster, second), 1);
    mn_scheduler_free(cluster.scheduler);
}

static void test_a_worker_with_a_sole_user_takes_no_other(void **state) {
    (void)state;
    struct cluster cluster = start();
    report(&cluster, cluster.workers++, (Mn__WorkerReport){.slots = 3, .sole_user = "operator"});
    uint64_t own = submit(&cluster, (struct wish){.most = 2, .user = "operator"});
    uint64_t guest = submit(&cluster, (struct wish){.user = "guest", .priority = 1});
    assert_non_null(
        strstr(job_of(&cluster, guest)->info.reason, "takes only the jobs of operator"));

    /* Once it could fit elsewhere, it still neither shrinks a job there nor has room kept. */
    add_worker(&cluster, 1, 0);
    assert_int_equal(tasks_of(&cluster, guest), 1);
    guest = submit(&cluster, (struct wish){.user = "guest", .priority = 1});
    assert_non_null(
        strstr(job_of(&cluster, guest)->info.reason, "takes only the jobs of operator"));
    assert_int_equal(tasks_of(&cluster, submit(&cluster, (struct wish){.user = "operator"})), 1);
    assert_int_equal(tasks_of(&cluster, own), 2);
    mn_scheduler_free(cluster.scheduler);
}

static int load_into_new_scheduler(const Mn__JobRecord *record) {
    uint8_t packed[4096];
    assert_true(mn__job_record__get_packed_size(record) <= sizeof packed);
    struct cluster cluster = start();
    struct mn_error err;
    int code = mn_scheduler_load(cluster.scheduler, record->status->id, packed,
                                 mn__job_record__pack(record, packed), &err);
    mn_scheduler_free(cluster.scheduler);
    return code;
}

static void test_a_stored_job_in_an_impossible_state_is_an_error(void **state) {
    (void)state;
    struct cluster cluster = start();
    add_worker(&cluster, 1, 0);
    struct mn_job *job =
        mn_scheduler_find_job(cluster.scheduler, submit(&cluster, (struct wish){0}));
    job->info.is_dirty = true;
    size_t bytes;
    uint8_t *packed = mn_job_take_record(job, &bytes);
    Mn__JobRecord *sound = mn__job_record__unpack(NULL, bytes, packed), record = *sound;
    assert_int_equal(load_into_new_scheduler(&record), MN_OK);

    /* It writes its last weights, yet has a task; or has none, and goes on to a step that it lacks.
     */
    record.has_outcome = true;
    record.outcome = MN__JOB_STATUS__STATE__SUCCEEDED;
    assert_int_equal(load_into_new_scheduler(&record), MN_EINVAL);
    record.n_slots = 0;
    assert_int_equal(load_into_new_scheduler(&record), MN_OK);
    record.outcome = MN__JOB_STATUS__STATE__RUNNING;
    assert_int_equal(load_into_new_scheduler(&record), MN_EINVAL);
    mn_message_free(sound);
    free(packed);
    mn_scheduler_free(cluster.scheduler);
}

static uint32_t streak_after(const uint64_t *lives_s, size_t count) {
    struct mn_losses losses = {0};
    uint64_t now_ms = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t started_ms = now_ms;
        now_ms += 1000 * lives_s[i];
        for (int rank = 0; rank < 3; rank++) mn_losses_add(&losses, started_ms, now_ms, now_ms);
    }
    return losses.streak;
}

static void test_only_losses_at_about_the_same_point_add_up(void **state) {
    (void)state;
    assert_int_equal(streak_after((uint64_t[]){1, 4, 2, 1}, 4), 4);
    assert_int_equal(streak_after((uint64_t[]){1200, 1100, 1500, 1250}, 4), 4);
    assert_int_equal(streak_after((uint64_t[]){1200, 300, 5000, 900}, 4), 1);
    assert_int_equal(streak_after((uint64_t[]){86400, 86400, 86400}, 3), 1);

    struct mn_losses losses = {5, .latest_ms = 1000, 60000, 7, 0.5f};
    mn_losses_see_task(&losses, 1000, 100000);
    mn_losses_see_task(&losses, 0, 900000);
    mn_losses_see_progress(&losses, 7, 0.4f);
    assert_int_equal(losses.streak, 5);
    mn_losses_see_task(&losses, 1000, 900000);
    assert_int_equal(losses.streak, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_stream_of_small_jobs_cannot_starve_a_large_one),
        cmocka_unit_test(test_a_job_passes_those_that_wait_for_something_else),
        cmocka_unit_test(test_a_low_priority_gets_every_second_start_once_it_is_overdue),
        cmocka_unit_test(test_shares_divide_the_time_of_one_slot),
        cmocka_unit_test(test_a_faulty_worker_gets_nothing_and_costs_its_jobs_nothing),
        cmocka_unit_test(test_a_worker_with_a_sole_user_takes_no_other),
        cmocka_unit_test(test_only_losses_at_about_the_same_point_add_up),
        cmocka_unit_test(test_a_stored_job_in_an_impossible_state_is_an_error),
        cmocka_unit_test(test_nothing_shrinks_in_vain),
        cmocka_unit_test(test_a_queue_wins_its_share_back_from_an_elastic_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
