/* What the trainer's files share. */
#pragma once

#include "worker/engine/trainer/recorder.h"
#include "worker/engine/trainer/training.h"

struct mn_trainer {
    struct mn_training *training;
    struct monsoon_session *session;
    struct monsoon_job job;
    struct mn_device *device;
    float **weights; /* the session's, one for each parameter */
    /* For each parameter, where the device itself delivers its gradient encoded, or NULL. */
    void **encoded;
    bool device_clips;
    struct monsoon_group *groups; /* one for each table */
    struct mn_recorder *recorder; /* may be NULL */

    float *recent_losses; /* a ring of average_loss, for the display */
    size_t loss_capacity, loss_count;
};

/* Long enough for any one wait; the trainer waits again, since the scheduler decides when to give
 * up, and the worker then ends the task. */
enum { MN_TRAINER_WAIT_MS = 30000 };

/* Passes on the code of a client call, with the session's error if it failed. */
int mn_trainer_check(const struct mn_trainer *trainer, int code, struct mn_error *err);
void mn_trainer_note(struct mn_trainer *trainer, const char *format, ...) MN_PRINTF(2, 3);

/* Says what the job runs on, and what is done to keep it stable. */
void mn_trainer_introduce(struct mn_trainer *trainer);

int mn_trainer_ticket(struct mn_trainer *trainer, const struct monsoon_work *work,
                      struct mn_error *err);
/* For a pass that has failed with `err`. If its data is the cause, writes a snapshot of the weights
 * at hand, and names it in the error. Returns the error's code. */
int mn_trainer_keep_progress(struct mn_trainer *trainer, uint64_t iteration, struct mn_error *err);

int mn_trainer_cut(struct mn_trainer *trainer, const struct monsoon_work *work,
                   struct mn_error *err);
