/* The application of a job with local steps. */
#pragma once

#include "client/monsoon.h"

enum { LOCAL_TENSORS = 3, LOCAL_VALUES = 256 };

struct local_task {
    enum { ASKING, SENDING, EXCHANGING, STEPPING, ENDING, MEETING_UP, CHECKING, GOING } stage;
    enum monsoon_urgency urgency;
    float own[LOCAL_TENSORS][LOCAL_VALUES];
    uint32_t steps;
    bool is_own[LOCAL_VALUES], is_owed[LOCAL_VALUES];
};

struct local_job {
    uint32_t times[LOCAL_VALUES]; /* that each batch has been stepped on */
    bool is_sent[LOCAL_VALUES];
    uint32_t batches, fewest_workers;
    bool was_read;
};

struct world;
struct process;
struct setup;

void give_local_steps(struct setup *setup);
void declare_local_model(struct world *world, struct process *task);
bool run_local_steps(struct world *world, struct process *task);

/* Whether no batch was stepped on twice. */
bool is_each_batch_once(const struct world *world);
