/* The first lines of a job's log: what it runs on, and what is done to keep it stable. */
#pragma once

#include "worker/engine/trainer/training.h"

struct mn_introduction {
    const struct mn_net_training *training;
    const struct mn_device *device;
    struct monsoon_job job;
    struct monsoon_session *session;
};

void mn_introduce_job(const struct mn_introduction *about);
