/* One lock guards all that the owner and the threads share, and is never held for long. Whatever
 * the owner wants of a slot, it notes in the slot, and puts that on its thread's list of chores. */
#include "lib/transport/io_threads.h"

#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "lib/base/memory.h"

enum { MOST_READY = 64 };

struct outgoing {
    STAILQ_ENTRY(outgoing) link;
    struct mn_packet packet;
};

struct mn_io_slot {
    struct thread *thread;
    void *tag;

    /* Under the lock. */
    STAILQ_HEAD(, outgoing) outgoing;
    struct mn_frames messages[MN_QUEUED_MESSAGES];
    size_t first_message, message_count;
    bool is_broken, is_dropped, has_chore, has_news;
    TAILQ_ENTRY(mn_io_slot) chore_link, news_link;

    /* The thread's own. */
    struct mn_connection *connection;
    uint32_t events; /* that it is watched for; with none it is not watched at all */
};

struct thread {
    struct mn_io_threads *all;
    pthread_t id;
    bool is_started;
    int epoll, wake_fd;
    size_t slot_count;               /* the owner's own */
    TAILQ_HEAD(, mn_io_slot) chores; /* under the lock */
    size_t chore_count;              /* likewise */
};

struct mn_io_threads {
    pthread_mutex_t lock;
    TAILQ_HEAD(, mn_io_slot) news; /* the slots that have some, in turn */
    size_t message_count, news_count;
    bool is_closing;
    int news_fd;
    int count;
    struct thread threads[];
};

/* Both need the lock, and return whether the list's reader has to be woken. */
static bool add_chore(struct mn_io_slot *slot) {
    if (slot->has_chore) return false;
    slot->has_chore = true;
    TAILQ_INSERT_TAIL(&slot->thread->chores, slot, chore_link);
    return slot->thread->chore_count++ == 0;
}

static bool add_news(struct mn_io_threads *threads, struct mn_io_slot *slot) {
    if (slot->has_news || slot->is_dropped) return false;
    slot->has_news = true;
    TAILQ_INSERT_TAIL(&threads->news, slot, news_link);
    return threads->news_count++ == 0;
}

static void remove_news(struct mn_io_threads *threads, struct mn_io_slot *slot) {
    if (!slot->has_news) return;
    slot->has_news = false;
    TAILQ_REMOVE(&threads->news, slot, news_link);
    threads->news_count--;
}

static void unlock_and_wake(struct mn_io_threads *threads, bool wakes, int fd) {
    pthread_mutex_unlock(&threads->lock);
    if (wakes) eventfd_write(fd, 1);
}

/* A thread's work */

static bool watch(struct mn_io_slot *slot, uint32_t events) {
    if (events == slot->events) return true;
    int change = !events ? EPOLL_CTL_DEL : slot->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    slot->events = events;
    return epoll_ctl(slot->thread->epoll, change, mn_connection_fd(slot->connection),
                     &(struct epoll_event){events, {slot}}) == 0;
}

static struct outgoing *next_outgoing(struct mn_io_threads *threads, struct mn_io_slot *slot) {
    pthread_mutex_lock(&threads->lock);
    struct outgoing *outgoing = STAILQ_FIRST(&slot->outgoing);
    if (outgoing) STAILQ_REMOVE_HEAD(&slot->outgoing, link);
    pthread_mutex_unlock(&threads->lock);
    return outgoing;
}

/* Running out of memory here breaks only this connection, whose packets will be sent again. */
static enum mn_connection_news write_and_read(struct mn_io_slot *slot, bool may_read,
                                              struct mn_frames *message) {
    jmp_buf trap;
    if (setjmp(trap)) return MN_CONNECTION_BROKEN;
    mn_set_memory_trap(&trap);
    for (struct outgoing *each; (each = next_outgoing(slot->thread->all, slot)); free(each)) {
        mn_connection_queue(slot->connection, &each->packet);
        mn_packet_release(&each->packet);
    }
    if (!mn_connection_write(slot->connection)) return MN_CONNECTION_BROKEN;
    return may_read ? mn_connection_read(slot->connection, message) : MN_CONNECTION_QUIET;
}

static void serve(struct mn_io_threads *threads, struct mn_io_slot *slot) {
    pthread_mutex_lock(&threads->lock);
    bool is_over = slot->is_broken || slot->is_dropped;
    bool may_read = slot->message_count < MN_QUEUED_MESSAGES;
    pthread_mutex_unlock(&threads->lock);
    if (is_over) return;

    struct mn_frames message = {0};
    enum mn_connection_news news = write_and_read(slot, may_read, &message);
    mn_set_memory_trap(NULL);
    bool is_broken = news == MN_CONNECTION_BROKEN ||
                     !watch(slot, (may_read ? EPOLLIN : 0) |
                                      (mn_connection_awaits_room(slot->connection) ? EPOLLOUT : 0));
    if (is_broken) watch(slot, 0);
    bool reads_again = !is_broken && may_read && mn_connection_has_read_ahead(slot->connection);

    pthread_mutex_lock(&threads->lock);
    if (news == MN_CONNECTION_MESSAGE) {
        assert(slot->message_count < MN_QUEUED_MESSAGES);
        slot->messages[(slot->first_message + slot->message_count++) % MN_QUEUED_MESSAGES] =
            message;
        threads->message_count += !slot->is_dropped;
    }
    slot->is_broken = is_broken;
    if (reads_again) add_chore(slot);
    bool has_news = is_broken || news == MN_CONNECTION_MESSAGE;
    unlock_and_wake(threads, has_news && add_news(threads, slot), threads->news_fd);
}

static void free_slot(struct mn_io_threads *threads, struct mn_io_slot *slot) {
    watch(slot, 0);
    mn_connection_free(slot->connection);
    for (struct outgoing *each; (each = next_outgoing(threads, slot)); free(each))
        mn_packet_release(&each->packet);
    for (size_t i = 0; i < slot->message_count; i++)
        mn_frames_release(&slot->messages[(slot->first_message + i) % MN_QUEUED_MESSAGES]);
    free(slot);
}

/* Does those that there are now. A slot is freed only here, so never while an event names it. */
static void do_chores(struct thread *thread, bool *has_more, bool *is_closing) {
    struct mn_io_threads *threads = thread->all;
    pthread_mutex_lock(&threads->lock);
    for (size_t left = thread->chore_count; left > 0; left--) {
        struct mn_io_slot *slot = TAILQ_FIRST(&thread->chores);
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it leaves the list before it is freed */
        TAILQ_REMOVE(&thread->chores, slot, chore_link);
        thread->chore_count--;
        slot->has_chore = false;
        bool is_dropped = slot->is_dropped;
        pthread_mutex_unlock(&threads->lock);
        (is_dropped ? free_slot : serve)(threads, slot);
        pthread_mutex_lock(&threads->lock);
    }
    *has_more = thread->chore_count > 0;
    *is_closing = threads->is_closing;
    pthread_mutex_unlock(&threads->lock);
}

static void *run(void *context) {
    struct thread *thread = context;
    for (bool has_chores = false, is_closing = false; has_chores || !is_closing;) {
        struct epoll_event events[MOST_READY];
        int count = epoll_wait(thread->epoll, events, MOST_READY, has_chores ? 0 : -1);
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                serve(thread->all, events[i].data.ptr);
            else
                eventfd_read(thread->wake_fd, &(eventfd_t){0});
        }
        do_chores(thread, &has_chores, &is_closing);
    }
    return NULL;
}

/* The owner's calls */

static bool start(struct mn_io_threads *threads, struct thread *thread) {
    *thread = (struct thread){threads, .epoll = epoll_create1(EPOLL_CLOEXEC),
                              .wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
    TAILQ_INIT(&thread->chores);
    struct epoll_event wake = {.events = EPOLLIN};
    return thread->is_started =
               epoll_ctl(thread->epoll, EPOLL_CTL_ADD, thread->wake_fd, &wake) == 0 &&
               pthread_create(&thread->id, NULL, run, thread) == 0;
}

struct mn_io_threads *mn_io_threads_new(int count) {
    struct mn_io_threads *threads =
        mn_alloc(1, sizeof *threads + (size_t)count * sizeof(struct thread));
    pthread_mutex_init(&threads->lock, NULL);
    TAILQ_INIT(&threads->news);
    threads->news_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    bool is_whole = threads->news_fd >= 0;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (is_whole && threads->count < count)
        is_whole = start(threads, &threads->threads[threads->count++]);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (is_whole) return threads;
    mn_io_threads_free(threads);
    return NULL;
}

void mn_io_threads_free(struct mn_io_threads *threads) {
    if (!threads) return;
    pthread_mutex_lock(&threads->lock);
    threads->is_closing = true;
    pthread_mutex_unlock(&threads->lock);
    for (struct thread *each = threads->threads; each < threads->threads + threads->count; each++) {
        assert(each->slot_count == 0);
        if (each->is_started) eventfd_write(each->wake_fd, 1);
        if (each->is_started) pthread_join(each->id, NULL);
        if (each->epoll >= 0) close(each->epoll);
        if (each->wake_fd >= 0) close(each->wake_fd);
    }
    if (threads->news_fd >= 0) close(threads->news_fd);
    pthread_mutex_destroy(&threads->lock);
    free(threads);
}

struct mn_io_slot *mn_io_threads_adopt(struct mn_io_threads *threads,
                                       struct mn_connection *connection, void *tag) {
    assert(mn_connection_is_open(connection));
    struct thread *thread = threads->threads;
    for (struct thread *each = thread; each < threads->threads + threads->count; each++)
        if (each->slot_count < thread->slot_count) thread = each;
    struct mn_io_slot *slot = mn_alloc(1, sizeof *slot);
    *slot = (struct mn_io_slot){thread, tag, .connection = connection};
    STAILQ_INIT(&slot->outgoing);
    thread->slot_count++;
    pthread_mutex_lock(&threads->lock);
    unlock_and_wake(threads, add_chore(slot), thread->wake_fd);
    return slot;
}

void mn_io_threads_drop(struct mn_io_threads *threads, struct mn_io_slot *slot) {
    struct thread *thread = slot->thread;
    thread->slot_count--;
    pthread_mutex_lock(&threads->lock);
    slot->is_dropped = true;
    threads->message_count -= slot->message_count;
    remove_news(threads, slot);
    unlock_and_wake(threads, add_chore(slot), thread->wake_fd);
}

void mn_io_threads_send(struct mn_io_threads *threads, struct mn_io_slot *slot,
                        struct mn_packet *packet) {
    mn_packet_settle(packet, 0);
    struct outgoing *outgoing = mn_alloc(1, sizeof *outgoing);
    outgoing->packet = *packet;
    outgoing->packet.address = NULL;
    packet->payload = packet->header = NULL;
    pthread_mutex_lock(&threads->lock);
    STAILQ_INSERT_TAIL(&slot->outgoing, outgoing, link);
    unlock_and_wake(threads, add_chore(slot), slot->thread->wake_fd);
}

int mn_io_threads_fd(const struct mn_io_threads *threads) {
    return threads->news_fd;
}

/* The descriptor is cleared under the lock and only while there is no news. Whoever adds the next
 * sets it after that. */
static void unlock_after_look(struct mn_io_threads *threads) {
    if (threads->news_count == 0) eventfd_read(threads->news_fd, &(eventfd_t){0});
    pthread_mutex_unlock(&threads->lock);
}

size_t mn_io_threads_news_count(struct mn_io_threads *threads) {
    pthread_mutex_lock(&threads->lock);
    size_t count = MN_MAX(threads->message_count, threads->news_count);
    unlock_after_look(threads);
    return count;
}

enum mn_connection_news mn_io_threads_take(struct mn_io_threads *threads, void **tag,
                                           struct mn_frames *message) {
    pthread_mutex_lock(&threads->lock);
    struct mn_io_slot *slot = TAILQ_FIRST(&threads->news);
    enum mn_connection_news news = slot ? MN_CONNECTION_BROKEN : MN_CONNECTION_QUIET;
    bool wakes = false;
    if (slot) {
        *tag = slot->tag;
        remove_news(threads, slot);
    }
    if (slot && slot->message_count > 0) {
        news = MN_CONNECTION_MESSAGE;
        *message = slot->messages[slot->first_message++ % MN_QUEUED_MESSAGES];
        threads->message_count--;
        wakes = slot->message_count-- == MN_QUEUED_MESSAGES && add_chore(slot);
        if (slot->message_count > 0 || slot->is_broken) add_news(threads, slot);
    }
    unlock_after_look(threads);
    if (wakes) eventfd_write(slot->thread->wake_fd, 1);
    return news;
}
