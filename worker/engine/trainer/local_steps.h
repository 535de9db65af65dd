/* --local-steps: the task's own copy of the model, which the solver steps here and the library's
 * rounds join with the others. The solver's history is this task's alone. */
#pragma once

#include "worker/engine/trainer/training.h"

struct mn_local_steps {
    const struct mn_net_training *training;
    struct monsoon_session *session;
    float **weights, **gradients; /* one for each parameter */
    float **history;              /* indexed as a .solverstate's */
    uint64_t steps;               /* this task's */
    bool is_apart;                /* it has steps that the servers may lack */
    bool is_late;                 /* the job had trained before this task's first step */
};

/* Before monsoon_start. Close it after a failure too. */
int mn_local_steps_open(const struct mn_net_training *training, struct monsoon_session *session,
                        struct mn_local_steps **out, struct mn_error *err);
void mn_local_steps_close(struct mn_local_steps *local);

/* Each task's steps in the start. */
uint64_t mn_local_steps_start(const struct mn_net_training *training, uint32_t workers);

/* Once the job's size is known. */
int mn_local_steps_fit(struct mn_local_steps *local, uint32_t workers, struct mn_error *err);

int mn_local_steps_exchange(struct mn_local_steps *local, enum monsoon_urgency urgency,
                            struct mn_error *err);

/* Steps the copy on its gradients, which are those of that iteration's ticket. */
int mn_local_steps_take(struct mn_local_steps *local, const struct monsoon_step *step,
                        uint64_t iteration, uint32_t workers, struct mn_error *err);

/* Between the copy and the session's weights: to them in a load, and from them in a cut. */
void mn_local_steps_show(struct mn_local_steps *local);
void mn_local_steps_adopt(struct mn_local_steps *local);
