/* The work of one job: which rank holds which lease, and what is done.
 *
 * - Nothing is leased before the first weights are loaded.
 * - No ticket from a cut up is leased until all below it are done and the servers hold its copy.
 * - A ticket has one holder at most, but counts as done whoever finishes it. Chunks ignore the
 *   repeats, so taking a lease away needs no agreement from its holder. */
#pragma once

#include "proto/message.h"

struct mn_ledger;

struct mn_ledger *mn_ledger_new(const Mn__Model *model, const Mn__Policy *policy);
void mn_ledger_free(struct mn_ledger *ledger);

/* The rank can take work. `is_idle` ends its time on the bench as a straggler. */
void mn_ledger_ready(struct mn_ledger *ledger, uint32_t rank, bool is_idle, int64_t now_ms);

/* The rank's task is gone; what it held goes to the others. */
void mn_ledger_vacate(struct mn_ledger *ledger, uint32_t rank);

/* Returns whether this was news. */
bool mn_ledger_finish(struct mn_ledger *ledger, uint32_t rank, const Mn__Work *work,
                      int64_t now_ms);
void mn_ledger_cut_copied(struct mn_ledger *ledger, uint64_t iteration);

/* Brings the end forward to the first iteration of which nothing has been leased. */
void mn_ledger_stop(struct mn_ledger *ledger);

/* Leases what can be leased. Call it after the above, and now and then for stragglers. */
void mn_ledger_deal(struct mn_ledger *ledger, int64_t now_ms);

/* Whether the rank's leases have changed since they were last read. */
bool mn_ledger_has_news(const struct mn_ledger *ledger, uint32_t rank);

/* The rank's leases, most urgent first. Free the array. */
Mn__Work *mn_ledger_read_leases(struct mn_ledger *ledger, uint32_t rank, size_t *count);

uint64_t mn_ledger_iteration(const struct mn_ledger *ledger);
uint64_t mn_ledger_elapsed_ms(const struct mn_ledger *ledger);
bool mn_ledger_is_finished(const struct mn_ledger *ledger);
