/* A pull or store of all the tensors, a plane at a time (see Pull in transfer.proto). No I/O.
 *
 * A plane is moved whole, so after a new term or a rebuild the transfer simply begins again. */
#pragma once

#include "client/task/reporter.h"
#include "client/task/view.h"

enum mn_tensor_transfer_kind {
    MN_TENSORS_NONE,
    MN_TENSORS_PULL_WEIGHTS,
    MN_TENSORS_PULL_STATE,
    MN_TENSORS_LOAD,  /* stores the first weights, and the state if there is any */
    MN_TENSORS_STORE, /* likewise in a ticket, and then pulls what the servers made of it */
};

/* Starts zeroed. Only tensor_transfer.c changes it. */
struct mn_tensor_transfer {
    enum mn_tensor_transfer_kind kind;
    enum { MN_TENSORS_PENDING, MN_TENSORS_STORING, MN_TENSORS_PULLING, MN_TENSORS_DONE } state;
    uint32_t plane;
    bool overwrites, takes_latest;
};

/* Replaces whatever there was. The state's pages must exist if they are to be pulled. */
void mn_tensor_transfer_begin(struct mn_tensor_transfer *transfer,
                              enum mn_tensor_transfer_kind kind, bool overwrites);
void mn_tensor_transfer_end(struct mn_tensor_transfer *transfer);

/* For when the exchange has abandoned its operation. */
void mn_tensor_transfer_restart(struct mn_tensor_transfer *transfer);

/* Goes as far as it can. A pull sees `moment`. Returns false if that is a cut which has gone. */
bool mn_tensor_transfer_advance(struct mn_tensor_transfer *transfer, struct mn_view *view,
                                struct mn_reporter *reporter, Mn__Pull moment);

static inline bool mn_tensor_transfer_is_under_way(const struct mn_tensor_transfer *transfer) {
    return transfer->kind != MN_TENSORS_NONE && transfer->state != MN_TENSORS_DONE;
}

static inline bool mn_tensor_transfer_is_store(const struct mn_tensor_transfer *transfer) {
    return transfer->kind == MN_TENSORS_LOAD || transfer->kind == MN_TENSORS_STORE;
}
