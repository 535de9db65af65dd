/* Scenes for one task. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "scenes.h"

enum { FOREVER = MONSOON_FOREVER };

static void mistakes_before_work(void) {
    CHECK(monsoon_next(NULL, &work, 0) == MONSOON_EINVAL && *monsoon_error(NULL));
    CHECK(!monsoon_weights(NULL, 0) && !monsoon_state(NULL, 0, 0) && !monsoon_row_size(NULL, 0, 0));
    CHECK(monsoon_connect(NULL) == MONSOON_EINVAL);
    REFUSED(monsoon_next(session, &work, 0), "after monsoon_start");
    REFUSED(monsoon_push(session, 0, &unit_step), "in a ticket");
    REFUSED(monsoon_skip(session, 0), "in a ticket");
    REFUSED(monsoon_pass(session), "in a ticket");
    REFUSED(monsoon_finish(session, NULL), "after monsoon_next");
    REFUSED(monsoon_pull(session, NULL), "belongs");
    REFUSED(monsoon_pull_state(session, 0), "belongs");
    REFUSED(monsoon_store(session, false, 0), "belongs");
    REFUSED(monsoon_save(session), "after monsoon_start");
    REFUSED(monsoon_export_table(session, 0, "t", false, 0), "no table 0");
    OK(monsoon_wait(session, MONSOON_EVERYTHING, 0));
    REFUSED(monsoon_declare(session, NULL, NULL), "NULL");
    REFUSED(monsoon_declare(session, &(struct monsoon_tensor){.count = 1}, NULL), "name");
    struct monsoon_tensor shapeless = {.name = "x", .count = 1, .dimension_count = 2};
    REFUSED(monsoon_declare(session, &shapeless, NULL), "shape of x");
    REFUSED(monsoon_declare_table(session, &(struct monsoon_table){.name = "flat"}, NULL), "flat");
    REFUSED(monsoon_start(session, &(struct monsoon_plan){0}), "needs a tensor or a table");
    declare();
    REFUSED(monsoon_start(session, NULL), "NULL");
    REFUSED(monsoon_start(session, &(struct monsoon_plan){.reserved = {0, 1}}), "not zeroed");
    REFUSED(monsoon_start(session, &(struct monsoon_plan){.cut_period_count = 1}), "NULL");
    REFUSED(monsoon_start(session, &(struct monsoon_plan){.method = MONSOON_FTRL}), "tables alone");
    OK(monsoon_start(session, &(struct monsoon_plan){.method = MONSOON_SGD, .end_iteration = 1}));
    REFUSED(monsoon_pull_rows(session, 0, NULL, 0, NULL, NULL), "after monsoon_next");
    REFUSED(monsoon_next(session, NULL, 0), "NULL");
    REFUSED(monsoon_note(session, NULL), "NULL");
    REFUSED(monsoon_job(session, NULL), "NULL");
    CHECK(!monsoon_weights(session, 2) && says("no tensor 2"));
    CHECK(!monsoon_state(session, 0, 0) && says("no state 0"));
}

/* None of them does any harm. */
void mistakes(void) {
    mistakes_before_work();
    CHECK(next_ticket());
    float row[2] = {0};
    uint64_t id = 1, request;
    REFUSED(monsoon_next(session, &work, 0), "monsoon_finish");
    REFUSED(monsoon_finish(session, NULL), "a was not pushed");
    REFUSED(monsoon_push(session, 2, &unit_step), "no tensor 2");
    REFUSED(monsoon_push(session, 0, NULL), "needs a step");
    REFUSED(monsoon_push(session, 0, &(struct monsoon_step){.rate = 1}), "a is in group 0");
    struct monsoon_step wild = {.groups = &(struct monsoon_group){.rate = NAN}, .group_count = 1};
    REFUSED(monsoon_push(session, 0, &wild), "NaN");
    REFUSED(monsoon_push_rows(session, 1, &id, 1, row, &unit_step), "no table 1");
    REFUSED(monsoon_pull_rows(session, 0, NULL, 1, row, NULL), "NULL");
    CHECK(monsoon_import_table(session, 0, "nowhere", FOREVER) != MONSOON_OK && says("nowhere"));
    REFUSED(monsoon_wait(session, 99, 0), "no request 99");
    REFUSED(monsoon_score(session, "loss", 1), "in a cut");
    OK(monsoon_push(session, 0, &unit_step));
    REFUSED(monsoon_push(session, 0, &unit_step), "a was pushed twice");
    REFUSED(monsoon_push_pull(session, 1, &unit_step), "cannot mix");
    REFUSED(monsoon_barrier(session, 0), "before any push");
    REFUSED(monsoon_pass(session), "before any push");
    OK(monsoon_push_pull_rows(session, 0, &id, 1, row, &unit_step, row, &request));
    REFUSED(monsoon_wait(session, request, FOREVER), "after monsoon_finish");
    for (size_t i = 0; i < VALUES; i++) monsoon_gradient(session, 1)[i] = 1;
    OK(monsoon_push(session, 1, &unit_step));
    OK(monsoon_finish(session, NULL));
    OK(monsoon_wait(session, request, FOREVER));
    CHECK(!next_ticket());
    OK(monsoon_pull(session, &request));
    OK(monsoon_wait(session, request, FOREVER));
    CHECK(all_are(monsoon_weights(session, 0), 100) && all_are(monsoon_weights(session, 1), 99));

    struct monsoon_session *first = session;
    OK(monsoon_connect(&session));
    CHECK(monsoon_barrier(session, FOREVER) == MONSOON_ECLUSTER && says("only one session"));
    monsoon_close(session);
    session = first;
}

/* With momentum, a gradient of zeros would move the weights, and a skip must not. */
void skips(void) {
    start_own(MONSOON_MOMENTUM_SGD);
    struct monsoon_step step = {.groups = &(struct monsoon_group){.rate = 1, .momentum = 0.5},
                                .group_count = 1};
    CHECK(next_ticket());
    for (size_t i = 0; i < VALUES; i++)
        monsoon_gradient(session, 0)[i] = monsoon_gradient(session, 1)[i] = 8;
    for (size_t tensor = 0; tensor < 2; tensor++) OK(monsoon_push(session, tensor, &step));
    CHECK(all_are(monsoon_weights(session, 0), 100));
    OK(monsoon_finish(session, NULL));
    for (int skips_first = 0; skips_first < 2; skips_first++) {
        CHECK(next_ticket());
        monsoon_gradient(session, 1)[0] = NAN;
        if (skips_first) OK(monsoon_skip(session, 1));
        OK(monsoon_push_pull(session, 0, &step));
        if (!skips_first) OK(monsoon_skip(session, 1));
        OK(monsoon_finish(session, NULL));
    }
    CHECK(next_ticket());
    OK(monsoon_pass(session));
    CHECK(next_ticket());
    for (size_t tensor = 0; tensor < 2; tensor++) OK(monsoon_skip(session, tensor));
    OK(monsoon_finish(session, NULL));
    CHECK(next_ticket() && work.iteration == 5);
    CHECK(all_are(monsoon_weights(session, 0), 100 - 8 - 12 - 14) &&
          all_are(monsoon_weights(session, 1), 92));
    OK(monsoon_pull_state(session, FOREVER));
    CHECK(all_are(monsoon_state(session, 0, 0), 14) && all_are(monsoon_state(session, 1, 0), 8));
}

static void store(float weight, bool overwrites) {
    for (size_t i = 0; i < VALUES; i++) {
        monsoon_weights(session, 0)[i] = weight;
        monsoon_state(session, 0, 0)[i] = -weight;
    }
    int code;
    while ((code = monsoon_store(session, overwrites, 0)) == MONSOON_ETIMEOUT) continue;
    OK(code);
}

void stores(void) {
    start_own(MONSOON_MOMENTUM_SGD);
    CHECK(next_ticket());
    store(5, false);
    add(1);
    CHECK(next_ticket() && all_are(monsoon_weights(session, 0), 6));
    store(20, false);
    CHECK(all_are(monsoon_weights(session, 0), 6));
    store(30, true);
    add(1);
    OK(monsoon_leave(session, FOREVER));
    CHECK(!next_ticket());
    OK(monsoon_pull(session, NULL));
    OK(monsoon_pull_state(session, FOREVER));
    CHECK(all_are(monsoon_weights(session, 0), 31) && all_are(monsoon_state(session, 0, 0), -30));
}

static float sum_of_table(size_t table, size_t expected_rows) {
    struct monsoon_rows page;
    float sum = 0;
    do {
        OK(monsoon_read_rows(session, table, false, &page, FOREVER));
        for (size_t i = 0; i < 2 * page.count; i++) sum += page.values[i];
        expected_rows -= page.count;
    } while (page.count > 0);
    CHECK(expected_rows == 0);
    return sum;
}

/* Exports its table, or if that has been done, imports it. */
void rows(void) {
    struct monsoon_table table = {.name = "t", .width = 2, .method = MONSOON_SGD};
    OK(monsoon_declare_table(session, &table, NULL));
    OK(monsoon_start(session, &(struct monsoon_plan){.end_iteration = 2}));
    OK(monsoon_next(session, &work, FOREVER));
    CHECK(work.kind == MONSOON_LOAD);
    if (is_announced("t.ids.npy")) {
        OK(monsoon_import_table(session, 0, "t", FOREVER));
        OK(monsoon_finish(session, NULL));
        CHECK(next_ticket() && sum_of_table(0, 3) == 23);
        do OK(monsoon_pass(session));
        while (next_ticket());
        return;
    }
    const uint64_t ids[] = {UINT64_MAX, 3, UINT64_MAX, 0};
    OK(monsoon_store_rows(session, 0, ids, 1, (float[]){10, 20}, false, FOREVER));
    OK(monsoon_finish(session, NULL));

    CHECK(next_ticket());
    float before[4][2], again[4][2], after[4][2] = {{1, 0}, {0, 1}, {1, 0}, {1, 1}};
    uint64_t first, second, third;
    OK(monsoon_pull_rows(session, 0, ids, 4, *before, &first));
    OK(monsoon_pull_rows(session, 0, ids, 2, *again, &second));
    OK(monsoon_wait(session, second, FOREVER));
    OK(monsoon_wait(session, first, FOREVER));
    CHECK(before[0][1] == 20 && before[1][0] == 0 && before[2][0] == 10 && again[0][0] == 10);
    OK(monsoon_push_rows(session, 0, ids, 1, (float[]){1, 1}, &unit_step));
    OK(monsoon_push_pull_rows(session, 0, ids, 4, *after, &unit_step, *after, &third));
    OK(monsoon_finish(session, NULL));
    OK(monsoon_wait(session, third, FOREVER));
    CHECK(after[0][0] == 7 && after[2][1] == 19 && after[1][1] == -1 && after[3][0] == -1);

    CHECK(next_ticket());
    OK(monsoon_push_rows(session, 0, NULL, 0, NULL, &unit_step));
    OK(monsoon_finish(session, NULL));
    OK(monsoon_next(session, &work, FOREVER));
    CHECK(work.is_last_cut && sum_of_table(0, 3) == 23);
    int code;
    while ((code = monsoon_export_table(session, 0, "t", true, 0)) == MONSOON_ETIMEOUT) continue;
    OK(code);
    OK(monsoon_finish(session, NULL));
    CHECK(!next_ticket() && sum_of_table(0, 3) == 23);
}

void saves(void) {
    start_own(MONSOON_SGD);
    CHECK(next_ticket());
    add(1);
    OK(monsoon_save(session));
    uint64_t saved = 0;
    while (!job.has_checkpoint) {
        OK(monsoon_next(session, &work, FOREVER));
        if (work.kind == MONSOON_TICKET) {
            add(1);
        } else {
            CHECK(work.is_save_requested && saved == 0);
            saved = work.iteration;
            CHECK(all_are(monsoon_weights(session, 0), (float)(100 + saved)) &&
                  row_seven() == (float)saved);
            OK(monsoon_finish(session, NULL));
        }
        OK(monsoon_job(session, &job));
    }
    CHECK(saved > 0 && job.checkpoint_iteration >= saved);
}

void looks_ahead(void) {
    declare();
    OK(monsoon_start(session, &(struct monsoon_plan){.method = MONSOON_SGD, .end_iteration = 30}));
    while (next_ticket()) {
        uint64_t tickets[20], wanted = work.ticket < 10 ? 20 : 29 - work.ticket;
        size_t count = 0;
        do OK(monsoon_upcoming(session, tickets, 20, &count));
        while (count < wanted);
        for (size_t i = 0; i < count; i++) CHECK(tickets[i] == work.ticket + 1 + i);
        add(1);
    }
}

void embeds_twice(void) {
    struct monsoon_session *sessions[2] = {session};
    CHECK(monsoon_connect(&session) == MONSOON_EINVAL && says("MONSOON_JOB is not set"));
    monsoon_close(session);
    CHECK(monsoon_embed("./missing", &session) == MONSOON_EIO && says("./missing"));
    monsoon_close(session);
    OK(monsoon_embed(NULL, &sessions[1]));
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 2; i++) {
            session = sessions[i];
            if (round == 0) start_own(MONSOON_SGD);
            CHECK(next_ticket() && all_are(monsoon_weights(session, 0), (float)(100 + round * i)));
            add((float)i);
        }
    }
    monsoon_close(sessions[0]);
}

/* The test kills a server in between. Prints what becomes of the second reading. */
void reads_after_the_end(void) {
    declare();
    OK(monsoon_start(session, &(struct monsoon_plan){.method = MONSOON_SGD, .end_iteration = 3}));
    await("begin");
    while (next_ticket()) add(1);
    announce("ended");
    await("killed");
    OK(monsoon_pull(session, NULL));
    int code = monsoon_wait(session, MONSOON_EVERYTHING, FOREVER);
    CHECK(code == MONSOON_ELOST || (all_are(monsoon_weights(session, 0), 103) && row_seven() == 3));
    puts(code == MONSOON_OK ? "read" : monsoon_error(session));
}

/* Whole numbers that repeat in no chunk, so that a misplaced one shows. */
static float pattern(size_t index) {
    return (float)(index % 999983);
}

static bool holds(const float *weights, size_t count, float times) {
    for (size_t i = 0; i < count; i++)
        if (weights[i] != times * pattern(i)) return false;
    return true;
}

/* A tensor of $MEBIBYTES is pushed to, saved, and pushed to again. Its server is then killed, which
 * must undo neither push. */
void is_restored(void) {
    const char *size = getenv("MEBIBYTES");
    size_t count = (size ? strtoull(size, NULL, 10) : 1) << 18;
    OK(monsoon_declare(session, &(struct monsoon_tensor){.name = "w", .count = count}, NULL));
    OK(monsoon_start(session, &(struct monsoon_plan){.method = MONSOON_SGD, .has_own_data = true}));
    float *weights = monsoon_weights(session, 0), *gradient = monsoon_gradient(session, 0);
    OK(monsoon_next(session, &work, FOREVER));
    for (size_t i = 0; i < count; i++) gradient[i] = -(weights[i] = pattern(i));
    OK(monsoon_finish(session, NULL));
    for (int pushes = 1; pushes <= 2; pushes++) {
        CHECK(next_ticket());
        OK(monsoon_push_pull(session, 0, &unit_step));
        OK(monsoon_finish(session, NULL));
        CHECK(next_ticket() && holds(weights, count, (float)(1 + pushes)));
        if (pushes == 1) OK(monsoon_save(session));
        do {
            OK(monsoon_pass(session));
            OK(monsoon_job(session, &job));
        } while (!job.has_checkpoint && next_ticket());
    }
    announce("saved");
    await("killed");
    while (next_ticket() && !work.were_arrays_renewed) OK(monsoon_pass(session));
    /* The state of a job that has trained is safe from a replacement that starts from the top. */
    weights[0] = 1;
    OK(monsoon_store(session, false, FOREVER));
    CHECK(holds(weights, count, 3));
}

/* Says why it cannot go on. */
void trains_for_ever(void) {
    start_own(MONSOON_SGD);
    CHECK(next_ticket());
    announce("training");
    int code;
    do add(1);
    while ((code = monsoon_next(session, &work, FOREVER)) == MONSOON_OK);
    CHECK(code == MONSOON_ELOST && monsoon_barrier(session, FOREVER) == MONSOON_ELOST);
    CHECK(monsoon_weights(session, 0)[0] >= 100);
    puts(monsoon_error(session));
    fflush(stdout);
    announce("lost");
}
