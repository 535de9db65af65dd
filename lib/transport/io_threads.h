/* Threads that read, write, encrypt and decrypt for connections that carry much. A connection
 * stays with one thread, so its messages keep their order. All calls are for the owner's thread. */
#pragma once

#include "lib/transport/connection.h"

struct mn_io_threads;
struct mn_io_slot;

/* NULL if the system refuses any of them. They take no signals. */
struct mn_io_threads *mn_io_threads_new(int count);

/* Once every slot has been dropped. */
void mn_io_threads_free(struct mn_io_threads *threads);

/* Takes over an open connection. `tag` comes back with its news. */
struct mn_io_slot *mn_io_threads_adopt(struct mn_io_threads *threads,
                                       struct mn_connection *connection, void *tag);

/* Closes the connection, soon, and discards its news. */
void mn_io_threads_drop(struct mn_io_threads *threads, struct mn_io_slot *slot);

/* Takes the packet's header and payload. */
void mn_io_threads_send(struct mn_io_threads *threads, struct mn_io_slot *slot,
                        struct mn_packet *packet);

/* It is readable while there is news. */
int mn_io_threads_fd(const struct mn_io_threads *threads);
size_t mn_io_threads_news_count(struct mn_io_threads *threads);

/* The oldest news: a message or a break, or else that all is quiet. A connection is not read while
 * MN_QUEUED_MESSAGES of its messages wait to be taken. */
enum mn_connection_news mn_io_threads_take(struct mn_io_threads *threads, void **tag,
                                           struct mn_frames *message);
