#include "scenes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct monsoon_session *session;
struct monsoon_job job;
struct monsoon_work work;
static const struct monsoon_group unit_group = {.rate = 1};
const struct monsoon_step unit_step = {.groups = &unit_group, .group_count = 1};

void check_at(bool is_true, const char *what, const char *file, int line) {
    if (is_true) return;
    fprintf(stderr, "%s:%d: rank %u: %s; %s\n", file, line, job.rank, what, monsoon_error(session));
    _exit(1);
}

bool says(const char *words) {
    return strstr(monsoon_error(session), words) != NULL;
}

void declare(void) {
    OK(monsoon_declare(session, &(struct monsoon_tensor){.name = "a", .count = VALUES}, NULL));
    OK(monsoon_declare(session, &(struct monsoon_tensor){.name = "b", .count = VALUES}, NULL));
    struct monsoon_table table = {.name = "t", .width = 2, .method = MONSOON_SGD};
    OK(monsoon_declare_table(session, &table, NULL));
}

void start_own(enum monsoon_method method) {
    declare();
    OK(monsoon_start(session, &(struct monsoon_plan){.method = method, .has_own_data = true}));
}

static void fill(float *(*array)(struct monsoon_session *, size_t), float value) {
    for (size_t tensor = 0; tensor < 2; tensor++)
        for (size_t i = 0; i < VALUES; i++) array(session, tensor)[i] = value;
}

bool next_ticket(void) {
    for (;;) {
        OK(monsoon_next(session, &work, MONSOON_FOREVER));
        if (work.kind == MONSOON_TICKET || work.kind == MONSOON_END)
            return work.kind == MONSOON_TICKET;
        if (work.kind == MONSOON_LOAD) fill(monsoon_weights, (float)(100 + job.rank));
        OK(monsoon_finish(session, NULL));
    }
}

void add(float amount) {
    fill(monsoon_gradient, -amount);
    OK(monsoon_push_pull(session, 1, &unit_step));
    OK(monsoon_push_pull(session, 0, &unit_step));
    OK(monsoon_push_rows(session, 0, &(uint64_t){7}, 1, (float[]){-amount, -amount}, &unit_step));
    OK(monsoon_finish(session, &(struct monsoon_result){.samples = 1}));
}

bool all_are(const float *values, float expected) {
    for (size_t i = 0; i < VALUES; i++) {
        if (values[i] == expected) continue;
        fprintf(stderr, "value %zu is %g and not %g\n", i, values[i], expected);
        return false;
    }
    return true;
}

float row_seven(void) {
    float row[2];
    OK(monsoon_pull_rows(session, 0, &(uint64_t){7}, 1, row, NULL));
    OK(monsoon_wait(session, MONSOON_EVERYTHING, MONSOON_FOREVER));
    return row[1];
}

void announce(const char *name) {
    FILE *file = fopen(name, "w");
    CHECK(file && fprintf(file, "%d\n", (int)getpid()) > 0 && fclose(file) == 0);
}

bool is_announced(const char *name) {
    return access(name, F_OK) == 0;
}

void await(const char *name) {
    while (!is_announced(name)) usleep(2000);
}

int main(int argc, char **argv) {
#define SCENE(name)                                                                                \
    { #name, name }
    static const struct {
        const char *name;
        scene *play;
    } scenes[] = {
        SCENE(mistakes),    SCENE(skips),        SCENE(stores),          SCENE(rows),
        SCENE(saves),       SCENE(looks_ahead),  SCENE(embeds_twice),    SCENE(trains_for_ever),
        SCENE(uneven),      SCENE(pauses),       SCENE(outlives_a_rank), SCENE(outlasts_a_server),
        SCENE(differs),     SCENE(closes_early), SCENE(crashes),         SCENE(reads_after_the_end),
        SCENE(is_restored), SCENE(is_too_stale)};
    for (size_t i = 0; argc == 2 && i < sizeof scenes / sizeof *scenes; i++) {
        if (strcmp(scenes[i].name, argv[1]) != 0) continue;
        OK(monsoon_has_job() ? monsoon_connect(&session) : monsoon_embed(NULL, &session));
        OK(monsoon_job(session, &job));
        scenes[i].play();
        monsoon_close(session);
        printf("rank %u is through\n", job.rank);
        return 0;
    }
    return 2;
}
