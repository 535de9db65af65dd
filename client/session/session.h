/* What the files behind monsoon.h share: the shell around a task's core. */
#pragma once

#include <pthread.h>
#include <setjmp.h>

#include "client/session/event_file.h"
#include "client/session/private_cluster.h"
#include "client/task/task.h"
#include "lib/model/table_file.h"
#include "lib/transport/channel.h"

/* An export or import, between the calls that it takes. */
struct mn_table_transfer {
    size_t table;
    char *prefix; /* NULL if there is none */
    bool with_state;
    struct mn_table_writer *writer;
    struct mn_table_reader *reader;
    struct mn_segment page; /* being stored, if it has rows */
};

struct monsoon_session {
    struct mn_error error;
    pid_t pid;
    struct mn_embedding *embedding; /* may be NULL */
    struct mn_task *task;           /* NULL if connecting failed */
    struct mn_channel *channel;
    struct mn_outbox outbox;
    int64_t patience_ms, explained_silence_ms;
    struct mn_address_text scheduler;
    Mn__Model model;              /* as declared so far */
    struct mn_event_file *events; /* may be NULL */
    int64_t work_began_us;
    int64_t waited_us; /* on the network, since the last finished work */
    int64_t busy_us;   /* in the library, within the work at hand */
    struct mn_table_transfer transfer;
    uint64_t *page_ids; /* for monsoon_read_rows */

    pthread_mutex_t lock;
    pthread_cond_t wake;
    pthread_t keeper;
    bool has_keeper, is_keeper_idle, was_backed_up, is_closing;
    /* Memory ran out in the middle of a change, so the task cannot be trusted even to be freed. */
    bool is_broken;
    jmp_buf trap; /* of whoever has the lock */
};

/* Begins a public call, or returns from it with an error. End the call with mn_session_leave. */
#define MN_ENTER(session)                                                                          \
    do {                                                                                           \
        MN_TRY(mn_session_enter(session));                                                         \
        if (setjmp((session)->trap)) return mn_session_break(session);                             \
    } while (0)

int mn_session_enter(struct monsoon_session *session);
int mn_session_break(struct monsoon_session *session);
int mn_session_leave(struct monsoon_session *session, int code);

/* Leaves with an error that says that `what` is NULL. */
int mn_session_refuse_null(struct monsoon_session *session, const char *what);

/* Handles the messages that have come. */
void mn_session_catch_up(struct monsoon_session *session);

/* Drives the sockets and repeats `attempt` while it gives MN_ETIMEOUT, until the time is up. */
typedef int mn_attempt(struct monsoon_session *session, void *arguments);
int mn_session_await(struct monsoon_session *session, mn_attempt *attempt, void *arguments,
                     int timeout_ms);

/* Discards an export or import that is not complete. */
void mn_session_end_transfer(struct monsoon_session *session);
