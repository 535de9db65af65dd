/* A job whose tasks have their own data, as a PyTorch script does. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { OWN_RANKS = 3, OWN_ROUNDS = 512 };

struct world;
struct process;
struct setup;

/* One task's place in its script. */
struct script {
    enum { FETCHING, ADDING, COMPUTING, PUSHING, MEETING, LEAVING, PARTING, READING } stage;
    uint32_t epoch, batch;
    bool has_unconfirmed_push;
    uint64_t least[OWN_RANKS]; /* pushes that were confirmed when it began to read */
    float rows[OWN_RANKS];
    uint64_t read; /* its number among the job's */
};

/* What all the job's tasks have done and seen. */
struct own_data {
    uint64_t begun[OWN_RANKS], confirmed[OWN_RANKS]; /* pushes */
    uint64_t reads, aimed_kills;
    bool was_last_read_torn;
    uint64_t tasks, terms, latest_term, latest_era, rebuilds;
    uint64_t round_weights[OWN_ROUNDS]; /* hashes, in the latest era */
    uint32_t arrivals[OWN_RANKS];       /* the most barriers that a task of the rank has come to */
    bool was_rebuilt, was_read, was_exact, did_one_start_late, has_lost_steps;
};

void give_own_data(struct setup *setup);
void declare_own_model(struct world *world, struct process *task);

/* For each note in the job's log, and each task that is killed. */
void observe_note(struct world *world, const char *note);
void observe_death(struct world *world, const struct process *task);

/* As run_application and check_outcome. */
bool run_script(struct world *world, struct process *task);
void check_scripts(struct world *world);
