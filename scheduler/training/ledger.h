/* The work of one job: which rank holds which lease, and what is done.
 *
 * - Nothing is leased before the first weights are loaded.
 * - No ticket from a cut up is leased until all below it are done and the servers hold its copy.
 * - A ticket has one holder at most, but counts as done whoever finishes it. Chunks ignore the
 *   repeats, so taking a lease away needs no agreement from its holder.
 *
 * Where ranks have their own data, no ticket can be done twice over, so:
 * - A live rank loses a ticket only by giving it back, which it is asked to when others need it.
 * - A ticket that may have been pushed in part is leased again as a no-op, for the holder to pass.
 * - In sync mode a round's place p is for rank p alone, and is a no-op while that rank is absent.
 *
 * With local steps, a ticket that a rank has stepped is no longer among its leases, but stays its
 * own until it is done. The rank loses those only all together, and unless it has its own data it
 * then drops its steps.
 */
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
    Mn__TicketRange tickets;  /* those between its two marks are leased again */
    uint32_t awaited_ranks;   /* the first ticket waits a while for so many to be ready */
    bool loads_on_first_rank; /* while it is present */
    /* The chunks' versions, if `tickets` comes from them. What all have taken is not leased again,
     * and with own data, only what some have taken is a no-op. */
    const Mn__ChunkVersions *survey;
    bool defers_finish; /* after the last cut, the owner sets `is_finished` */
};

struct mn_ledger *mn_ledger_new(const struct mn_ledger_config *config);
void mn_ledger_free(struct mn_ledger *ledger);

/* The rank can take work. `is_idle` ends its suspension as a straggler. */
void mn_ledger_ready(struct mn_ledger *ledger, uint32_t rank, bool is_idle, int64_t now_ms);

/* The rank's task is gone; what it held goes to the others. */
void mn_ledger_vacate(struct mn_ledger *ledger, uint32_t rank);

/* Every rank is present at first, which means that it is waited for if it is not ready. */
enum mn_presence { MN_PRESENT, MN_AT_BARRIER, MN_ABSENT };
void mn_ledger_set_presence(struct mn_ledger *ledger, uint32_t rank, enum mn_presence presence);

/* The rank has begun none of its leases, and wants none until it is idle. */
void mn_ledger_give_back(struct mn_ledger *ledger, uint32_t rank);

/* Whether others are waiting for what the rank holds. */
bool mn_ledger_is_recalled(const struct mn_ledger *ledger, uint32_t rank);

/* Has each rank hold at least so many tickets beyond the one that it runs. */
void mn_ledger_look_ahead(struct mn_ledger *ledger, uint32_t tickets);

/* With local steps: takes the rank's word for the tickets that it has stepped. */
void mn_ledger_hear_steps(struct mn_ledger *ledger, uint32_t rank, const Mn__RoundReport *report,
                          int64_t now_ms);

/* As in RoundOrders. */
uint64_t mn_ledger_clock(const struct mn_ledger *ledger);
bool mn_ledger_is_exhausted(const struct mn_ledger *ledger);
uint64_t mn_ledger_revocation(const struct mn_ledger *ledger, uint32_t rank);

/* Whether the rank has a ticket, leased or stepped. */
bool mn_ledger_holds_any(const struct mn_ledger *ledger, uint32_t rank);

/* Returns whether this was news. */
bool mn_ledger_finish(struct mn_ledger *ledger, uint32_t rank, const Mn__Work *work,
                      int64_t now_ms);
void mn_ledger_cut_copied(struct mn_ledger *ledger, uint64_t iteration);

/* For a checkpoint: asks for a cut as soon as may be. Once the servers hold its copy, no other cut
 * replaces that until it is released. */
void mn_ledger_request_copy(struct mn_ledger *ledger);
bool mn_ledger_held_copy(const struct mn_ledger *ledger, uint64_t *iteration);
void mn_ledger_release_copy(struct mn_ledger *ledger);

/* For a snapshot, which replaces the copy: holds it in the same way. Returns false, and does
 * nothing, while a load or a cut is under way. */
bool mn_ledger_hold_copy(struct mn_ledger *ledger);

bool mn_ledger_has_done_last_cut(const struct mn_ledger *ledger);

/* No task will read a cut below this iteration again. */
uint64_t mn_ledger_oldest_copy(const struct mn_ledger *ledger);

/* Asks for a cut that the application sees, as soon as may be; its Work has this `save`. A number
 * that was asked for before is ignored. */
void mn_ledger_request_save(struct mn_ledger *ledger, uint32_t number);

/* Brings the end forward to the first iteration of which nothing has been leased. */
void mn_ledger_stop(struct mn_ledger *ledger);

/* Leases what can be leased. Call it after the above, and now and then for stragglers. */
void mn_ledger_lease(struct mn_ledger *ledger, int64_t now_ms);

/* Whether the rank's leases have changed since they were last read. */
bool mn_ledger_has_news(const struct mn_ledger *ledger, uint32_t rank);

/* The rank's leases, most urgent first. Free the array. */
Mn__Work *mn_ledger_read_leases(struct mn_ledger *ledger, uint32_t rank, size_t *count);

/* All before it are done. */
uint64_t mn_ledger_iteration(const struct mn_ledger *ledger);
uint64_t mn_ledger_elapsed_ms(const struct mn_ledger *ledger);
