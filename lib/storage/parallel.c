#include "lib/storage/parallel.h"

#include <pthread.h>
#include <stdatomic.h>

#include "lib/base/memory.h"

enum { MOST_THREADS = 8 };

struct gang {
    mn_parallel_work *work;
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_int code;
    struct mn_error *err;
};

static void *serve(void *context) {
    struct gang *gang = context;
    for (size_t index; gang->code == MN_OK && (index = gang->next++) < gang->count;) {
        struct mn_error err;
        int code = gang->work(gang->context, index, &err), none = MN_OK;
        if (code != MN_OK && atomic_compare_exchange_strong(&gang->code, &none, code))
            *gang->err = err;
    }
    return NULL;
}

int mn_parallel_each(size_t count, mn_parallel_work *work, void *context, struct mn_error *err) {
    struct gang gang = {.work = work, .context = context, .count = count, .err = err};
    pthread_t threads[MOST_THREADS];
    size_t started = 0;
    while (started + 1 < MN_MIN(count, (size_t)MOST_THREADS) &&
           pthread_create(&threads[started], NULL, serve, &gang) == 0)
        started++;
    serve(&gang);
    while (started) pthread_join(threads[--started], NULL);
    return gang.code;
}
