/* A person's line to the scheduler: a request, sent again until it is answered. */
#pragma once

#include "lib/transport/cluster_file.h"
#include "proto/message.h"

struct mn_control;

int mn_control_open(const struct mn_cluster *cluster, struct mn_control **out,
                    struct mn_error *err);
void mn_control_close(struct mn_control *control);

/* A pointer to a request, good until the end of the block. */
#define MN_REQUEST(CASE, field, body)                                                              \
    (&(Mn__Request){MN_MESSAGE(request), .body_case = MN__REQUEST__BODY_##CASE, .field = (body)})

/* Gives a response of the kind that the request calls for, valid until the next call. With no
 * answer by the deadline, or once `wake_fd` (-1 for none) is readable, it returns MN_ETIMEOUT. The
 * same request can then be passed again: it keeps its serial, so a submission makes one job. */
int mn_control_ask(struct mn_control *control, Mn__Request *request, int64_t deadline_ms,
                   int wake_fd, const Mn__Response **response, struct mn_error *err);
