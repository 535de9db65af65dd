/* The work of one job: which rank holds which lease, and what is done.
 *
 * - Nothing is leased before the first weights are loaded.
 * - No ticket from a cut up is leased until all below it are done and the servers hold its copy.
 * - A ticket has one holder at most, but counts as done whoever finishes it. Chunks ignore the
 *   repeats, so taking a lease away needs no agreement from its holder. */
#pragma once

#include "proto/message.h"
#include "proto/state.pb-c.h"

struct mn_ledger;

/* Sets the milestones for a run from `iteration`: the model's first, or a checkpoint's. */
void mn_milestones_rewind(Mn__Milestones *milestones, const Mn__Model *model, uint64_t iteration,
                          bool is_loaded);

/* The pointers outlive the ledger, which keeps the milestones up to date. */
struct mn_ledger_config {
    const Mn__Model *model;
    const Mn__Policy *policy;
    Mn__Milestones *milestones;
    Mn__TicketRange tickets; /* those between its two marks are leased again */
    uint32_t awaited_ranks;  /* the first ticket waits a while for so many to be ready */
};

struct mn_ledger *mn_ledger_new(const struct mn_ledger_config *config);
void mn_ledger_free(struct mn_ledger *ledger);

/* The rank can take work. `is_idle` ends its time on the bench as a straggler. */
void mn_ledger_ready(struct mn_ledger *ledger, uint32_t rank, bool is_idle, int64_t now_ms);

/* The rank's task is gone; what it held goes to the others. */
void mn_ledger_vacate(struct mn_ledger *ledger, uint32_t rank);

/* Returns whether this was news. */
bool mn_ledger_finish(struct mn_ledger *ledger, uint32_t rank, const Mn__Work *work,
                      int64_t now_ms);
void mn_ledger_cut_copied(struct mn_ledger *ledger, uint64_t iteration);

/* For a checkpoint: asks for a cut as soon as may be. Once the servers hold its copy, no other cut
 * replaces that until it is released. */
void mn_ledger_request_copy(struct mn_ledger *ledger);
bool mn_ledger_held_copy(const struct mn_ledger *ledger, uint64_t *iteration);
void mn_ledger_release_copy(struct mn_ledger *ledger);

/* No copy of a cut below this iteration will be read again. */
uint64_t mn_ledger_oldest_copy(const struct mn_ledger *ledger);

/* Asks for a cut that the application sees, as soon as may be; its Work has this `save`. A number
 * that was asked for before is ignored. */
void mn_ledger_request_save(struct mn_ledger *ledger, uint32_t number);

/* Brings the end forward to the first iteration of which nothing has been leased. */
void mn_ledger_stop(struct mn_ledger *ledger);

/* Leases what can be leased. Call it after the above, and now and then for stragglers. */
void mn_ledger_deal(struct mn_ledger *ledger, int64_t now_ms);

/* Whether the rank's leases have changed since they were last read. */
bool mn_ledger_has_news(const struct mn_ledger *ledger, uint32_t rank);

/* The rank's leases, most urgent first. Free the array. */
Mn__Work *mn_ledger_read_leases(struct mn_ledger *ledger, uint32_t rank, size_t *count);

/* All before it are done. */
uint64_t mn_ledger_iteration(const struct mn_ledger *ledger);
uint64_t mn_ledger_elapsed_ms(const struct mn_ledger *ledger);
