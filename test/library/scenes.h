/* Small programs on the public library, each of which checks what it sees. */
#pragma once

#include <monsoon.h>

enum { VALUES = 300 };

extern struct monsoon_session *session;
extern struct monsoon_job job;
extern struct monsoon_work work;
extern const struct monsoon_step unit_step; /* plain SGD at a rate of 1 */

void check_at(bool is_true, const char *what, const char *file, int line);
#define CHECK(condition) check_at(condition, #condition, __FILE__, __LINE__)
#define OK(call) CHECK((call) == MONSOON_OK)

bool says(const char *words);
#define REFUSED(call, words) CHECK((call) == MONSOON_EINVAL && says(words))

/* Declares two tensors, "a" and "b", and a table of width 2 that starts as zeros. */
void declare(void);
void start_own(enum monsoon_method method);

/* Does other work until there is a ticket, or the end. A load gives every weight 100 + the rank. */
bool next_ticket(void);

/* Pushes so that plain SGD adds this to both tensors and to row 7, and finishes. */
void add(float amount);

bool all_are(const float *values, float expected);
float row_seven(void);

/* Files in the working directory, by which tasks and the test tell one another. */
void announce(const char *name);
bool is_announced(const char *name);
void await(const char *name);

typedef void scene(void);
scene mistakes, skips, stores, rows, saves, looks_ahead, embeds_twice, trains_for_ever;
scene reads_after_the_end, is_restored;
scene uneven, pauses, outlives_a_rank, outlasts_a_server, differs, closes_early, crashes,
    is_too_stale;
