/* Scenes for several tasks with their own data. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "scenes.h"

enum { FOREVER = MONSOON_FOREVER };

static void train(int batches, float amount) {
    for (int batch = 0; batch < batches; batch++) {
        CHECK(next_ticket());
        add(amount);
    }
}

static void expect_total(float total) {
    CHECK(all_are(monsoon_weights(session, 0), 100 + total) && row_seven() == total);
}

/* Rank r has 2 + 2r batches of 6 + 6r. Rounds of three ranks have the means 12, 15 and 18. */
void uneven(void) {
    CHECK(job.workers == 3);
    if (job.rank == 0) await("others are ready");
    start_own(MONSOON_SGD);
    if (job.rank == 2) {
        CHECK(monsoon_next(session, &work, 100) == MONSOON_ETIMEOUT);
        announce("others are ready");
    }
    float epoch_total = job.is_sync ? 2 * (12 + 15 + 18) : 2 * 6 + 4 * 12 + 6 * 18;
    for (int epoch = 1; epoch <= 2; epoch++) {
        train((int)(2 + 2 * job.rank), (float)(6 + 6 * job.rank));
        if (job.rank == 1) CHECK(next_ticket());
        OK(monsoon_barrier(session, FOREVER));
        CHECK(next_ticket());
        expect_total((float)epoch * epoch_total);
        OK(monsoon_barrier(session, FOREVER));
    }
    train((int)(2 + 2 * job.rank), (float)(6 + 6 * job.rank));
    if (job.rank < 2) return;
    OK(monsoon_leave(session, FOREVER));
    OK(monsoon_barrier(session, FOREVER));
    OK(monsoon_pull(session, NULL));
    OK(monsoon_wait(session, MONSOON_EVERYTHING, FOREVER));
    expect_total(3 * epoch_total);
}

/* Rank 1 sits on a ticket while rank 0 goes through more than the span of tickets, and a save. */
void pauses(void) {
    enum { BATCHES = 4200 };
    start_own(MONSOON_SGD);
    if (job.rank == 1) {
        CHECK(next_ticket());
        announce("paused");
        await("far ahead");
        add(1000);
    } else {
        train(1, 1);
        await("paused");
        OK(monsoon_save(session));
        int batches = 1;
        for (; batches < BATCHES || !job.has_checkpoint; batches++) {
            train(1, 1);
            OK(monsoon_job(session, &job));
        }
        announce("far ahead");
        train(1, (float)-batches);
    }
    OK(monsoon_barrier(session, FOREVER));
    CHECK(next_ticket());
    expect_total(1000);
}

/* The late gradient is dropped, and the job goes on. */
void is_too_stale(void) {
    start_own(MONSOON_SGD);
    CHECK(next_ticket());
    announce(job.rank ? "paused" : "ready");
    await(job.rank ? "far ahead" : "paused");
    add(job.rank ? 1000 : 1);
    if (job.rank == 0) train(9, 1);
    OK(monsoon_wait(session, MONSOON_EVERYTHING, FOREVER));
    announce("far ahead");
    OK(monsoon_barrier(session, FOREVER));
    CHECK(next_ticket() && all_are(monsoon_weights(session, 0), 110));
}

/* Rank 1 is killed half way through a push, and its replacement starts from the top. */
void outlives_a_rank(void) {
    bool is_replacement = job.rank == 1 && is_announced("killed");
    if (is_replacement) await("went on");
    start_own(MONSOON_SGD);
    OK(monsoon_barrier(session, FOREVER));
    if (is_replacement) {
        CHECK(next_ticket() && monsoon_weights(session, 0)[0] >= 120);
        monsoon_weights(session, 0)[0] = 0;
        OK(monsoon_store(session, false, FOREVER));
        CHECK(monsoon_weights(session, 0)[0] >= 120);
        add(1);
        announce("rejoined");
    } else if (job.rank == 1) {
        train(3, 1);
        CHECK(next_ticket());
        OK(monsoon_push_pull(session, 0, &unit_step));
        announce("killed");
        raise(SIGKILL);
    } else {
        while (!is_announced("killed")) train(1, 1);
        train(21, 1);
        OK(monsoon_wait(session, MONSOON_EVERYTHING, FOREVER));
        announce("went on");
        while (!is_announced("rejoined")) train(1, 1);
    }
    OK(monsoon_barrier(session, FOREVER));
}

/* The test kills a server. In sync mode every round adds 1, whatever is lost. */
void outlasts_a_server(void) {
    start_own(MONSOON_SGD);
    train(5, 1);
    if (job.rank == 0) OK(monsoon_save(session));
    while (!is_announced("enough")) {
        CHECK(next_ticket());
        float weight = monsoon_weights(session, 0)[0];
        CHECK(all_are(monsoon_weights(session, 1), weight));
        CHECK(weight == (float)(100 + work.iteration));
        OK(monsoon_job(session, &job));
        if (job.has_checkpoint) announce("saved");
        if (work.were_arrays_renewed) announce("recovered");
        add(1);
    }
}

void differs(void) {
    uint64_t shape[] = {2 + job.rank, 3 - job.rank};
    struct monsoon_tensor tensor = {
        .name = "fc.weight", .count = 6, .shape = shape, .dimension_count = 2};
    OK(monsoon_declare(session, &tensor, NULL));
    OK(monsoon_start(session, &(struct monsoon_plan){.has_own_data = true}));
    CHECK(monsoon_barrier(session, FOREVER) == MONSOON_EMISMATCH);
    puts(monsoon_error(session));
}

/* A task that has closed its session is silent, and is not taken for dead. */
void closes_early(void) {
    start_own(MONSOON_SGD);
    train(job.rank ? 1 : 5, 1);
    monsoon_close(session);
    session = NULL;
    announce(job.rank ? "closed 1" : "closed 0");
    await("enough");
}

void crashes(void) {
    start_own(MONSOON_SGD);
    train(3, 1);
    CHECK(next_ticket());
    raise(SIGUSR1);
}
