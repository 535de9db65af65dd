/* A task's part in rounds of local steps: when each fragment travels, what the application has to
 * do for that, and which of its tickets the servers have. No I/O.
 *
 * A ticket that the application has finished is only *stepped*. The next contribution of each
 * fragment names it, and the scheduler is told that it is done once all of those have come back.
 * Until then each report lists it, so that it is leased again if this task is lost, and only then.
 *
 * The job's clock is the count of tickets leased. The chunks agree at which count a fragment is
 * next due, so all tasks send it at about the same time, with whatever steps each has. */
#pragma once

#include "client/monsoon.h"
#include "client/task/reporter.h"
#include "client/task/view.h"

struct mn_rounds;

/* The view and the reporter outlive the result. Only mn_rounds_set may come before the view has a
 * map. */
int mn_rounds_new(struct mn_view *view, struct mn_reporter *reporter,
                  const struct monsoon_rounds *settings, struct mn_rounds **out,
                  struct mn_error *err);
void mn_rounds_free(struct mn_rounds *rounds);

int mn_rounds_set(struct mn_rounds *rounds, const struct monsoon_rounds *settings,
                  struct mn_error *err);

/* As their namesakes in monsoon.h. The last gives MN_ETIMEOUT until it can go on. */
void mn_rounds_stepped(struct mn_rounds *rounds);
int mn_rounds_give(struct mn_rounds *rounds, size_t tensor, struct mn_error *err);
int mn_rounds_exchange(struct mn_rounds *rounds, enum monsoon_urgency urgency,
                       struct monsoon_turn *turn);

/* Before a ticket. Returns whether the weights are here, and fetches them if they never were or
 * have been given up. */
bool mn_rounds_fetch(struct mn_rounds *rounds);

/* Whether the servers have all the steps and tickets, and nothing travels. */
bool mn_rounds_are_settled(const struct mn_rounds *rounds);

/* Whether some step has yet to be given. It accepts NULL. */
bool mn_rounds_have_steps(const struct mn_rounds *rounds);

/* Whether the job can go no further until they are. */
bool mn_rounds_hold_up_job(const struct mn_rounds *rounds);

/* Something else is about to write the servers' weights to the arrays. Whatever is not settled is
 * lost. */
void mn_rounds_cede_arrays(struct mn_rounds *rounds);

/* A ticket has been handed to the application; and later, it is stepped. `fact` is copied, to be
 * told when the ticket is done. One that was at hand when the steps were given up is not taken. */
void mn_rounds_begin_ticket(struct mn_rounds *rounds);
void mn_rounds_take_ticket(struct mn_rounds *rounds, const Mn__Fact *fact);

/* Rises with each that is taken. It accepts NULL. */
uint64_t mn_rounds_tickets(const struct mn_rounds *rounds);

/* After the reporter has accepted the orders, and the view has kept their map. */
void mn_rounds_take_orders(struct mn_rounds *rounds, const Mn__TaskOrders *orders);

/* Ends graces that are over, and reports tickets that are done. Call it after every event. */
void mn_rounds_advance(struct mn_rounds *rounds, int64_t now_ms);
int64_t mn_rounds_deadline_ms(const struct mn_rounds *rounds);

/* For the reports. `rounds` may be NULL. */
void mn_rounds_note_round_trip(struct mn_rounds *rounds, uint32_t round_trip_ms);
