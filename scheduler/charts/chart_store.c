#include "scheduler/charts/chart_store.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "lib/base/background.h"
#include "lib/base/clock.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { WRITE_DELAY_MS = 2000, LIMIT_BYTES = 4 << 20 };

struct header {
    char magic[7];
    uint8_t version;
    uint64_t checksum;
};
static const struct header current = {{'M', 'N', 'C', 'H', 'A', 'R', 'T'}, MN_CHART_VERSION, 0};

/* What a job's file should hold, and does not yet. There is one at most for each job. */
struct update {
    uint64_t job, serial;
    int64_t due_ms;
    uint8_t *image; /* NULL: there should be no file */
    size_t bytes;
};

struct mn_chart_store {
    char *folder;
    struct mn_background background;
    struct update *updates;
    size_t update_count;
    uint64_t latest_serial;
};

static struct mn_path path_of(const struct mn_chart_store *store, uint64_t job) {
    return mn_path("%s/job-%" PRIu64, store->folder, job);
}

static struct update *find_update(const struct mn_chart_store *store, uint64_t job) {
    for (size_t i = 0; i < store->update_count; i++)
        if (store->updates[i].job == job) return &store->updates[i];
    return NULL;
}

static int write_file(const struct mn_chart_store *store, const struct update *update,
                      struct mn_error *err) {
    struct mn_path path = path_of(store, update->job);
    if (update->image) return mn_file_write(path.text, update->image, update->bytes, 0600, err);
    unlink(path.text);
    return MN_OK;
}

/* The update stays for readers until it is written, and afterwards if it has changed meanwhile. */
static int write_update(struct mn_chart_store *store, struct update *update, struct mn_error *err) {
    struct update taken = *update;
    taken.image = update->image ? mn_copy_bytes(update->image, update->bytes) : NULL;
    update->due_ms = MN_NEVER;
    pthread_mutex_unlock(&store->background.lock);
    int code = write_file(store, &taken, err);
    free(taken.image);
    pthread_mutex_lock(&store->background.lock);
    update = find_update(store, taken.job);
    if (update->serial == taken.serial) {
        free(update->image);
        *update = store->updates[--store->update_count];
    }
    return code;
}

static void *write_updates(void *context) {
    struct mn_chart_store *store = context;
    bool is_failing = false;
    pthread_mutex_lock(&store->background.lock);
    while (!store->background.is_closing || store->update_count > 0) {
        struct update *first = NULL;
        for (size_t i = 0; i < store->update_count; i++)
            if (!first || store->updates[i].due_ms < first->due_ms) first = &store->updates[i];
        if (!first || (first->due_ms > mn_now_ms() && !store->background.is_closing)) {
            mn_background_sleep(&store->background, first ? first->due_ms : MN_NEVER);
        } else {
            struct mn_error err;
            bool has_failed = write_update(store, first, &err) != MN_OK;
            if (has_failed && !is_failing) mn_log("a chart is not kept: %s", err.text);
            is_failing = has_failed;
        }
    }
    pthread_mutex_unlock(&store->background.lock);
    return NULL;
}

static void free_store(struct mn_chart_store *store) {
    free(store->updates);
    free(store->folder);
    free(store);
}

int mn_chart_store_open(const char *folder, struct mn_chart_store **out, struct mn_error *err) {
    MN_TRY(mn_make_writable_folder(folder, err));
    struct mn_chart_store *store = mn_alloc(1, sizeof *store);
    store->folder = mn_copy_text(folder);
    if (!mn_background_start(&store->background, write_updates, store)) {
        free_store(store);
        return mn_fail(err, MN_EIO, "cannot start a thread");
    }
    *out = store;
    return MN_OK;
}

void mn_chart_store_close(struct mn_chart_store *store) {
    if (!store) return;
    mn_background_stop(&store->background);
    free_store(store);
}

static void put(struct mn_chart_store *store, struct update next) {
    pthread_mutex_lock(&store->background.lock);
    struct update *update = find_update(store, next.job);
    if (!update) {
        MN_APPEND(store->updates, store->update_count, (struct update){.due_ms = MN_NEVER});
        update = &store->updates[store->update_count - 1];
    }
    if (next.due_ms < update->due_ms) pthread_cond_signal(&store->background.wake);
    next.due_ms = MN_MIN(next.due_ms, update->due_ms);
    next.serial = ++store->latest_serial;
    free(update->image);
    *update = next;
    pthread_mutex_unlock(&store->background.lock);
}

void mn_chart_store_forget(struct mn_chart_store *store, uint64_t job) {
    put(store, (struct update){.job = job});
}

static uint8_t *encode(const Mn__Chart *chart, size_t *bytes) {
    struct header header = current;
    *bytes = sizeof header + mn__chart__get_packed_size(chart);
    uint8_t *image = mn_resize(NULL, *bytes, 1);
    size_t body_bytes = mn__chart__pack(chart, image + sizeof header);
    header.checksum = XXH3_64bits(image + sizeof header, body_bytes);
    return memcpy(image, &header, sizeof header);
}

static int decode(const char *image, size_t bytes, Mn__Chart **out, struct mn_error *err) {
    struct header header;
    if (bytes < sizeof header || memcmp(image, current.magic, sizeof current.magic) != 0)
        return mn_fail(err, MN_EINVAL, "it is not a chart");
    memcpy(&header, image, sizeof header);
    if (header.version != MN_CHART_VERSION)
        return mn_fail(err, MN_EINVAL,
                       "it has format version %d, but this monsoon reads version %d",
                       header.version, MN_CHART_VERSION);
    const uint8_t *body = (const uint8_t *)image + sizeof header;
    if (header.checksum == XXH3_64bits(body, bytes - sizeof header))
        *out = mn__chart__unpack(NULL, bytes - sizeof header, body);
    return *out ? MN_OK : mn_fail(err, MN_EINVAL, "it is damaged");
}

int mn_chart_store_read(struct mn_chart_store *store, uint64_t job, Mn__Chart **out,
                        struct mn_error *err) {
    *out = NULL;
    pthread_mutex_lock(&store->background.lock);
    const struct update *update = find_update(store, job);
    size_t bytes = update ? update->bytes : 0;
    char *image = bytes ? mn_copy_bytes(update->image, bytes) : NULL;
    pthread_mutex_unlock(&store->background.lock);

    struct mn_path path = path_of(store, job);
    int code = MN_OK;
    if (!update && (access(path.text, F_OK) == 0 || errno != ENOENT))
        code = mn_file_read(path.text, LIMIT_BYTES, &image, &bytes, err);
    if (code == MN_OK && image) code = decode(image, bytes, out, err);
    free(image);
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "cannot read job %" PRIu64 "'s chart", job);
}

void mn_chart_store_exchange(struct mn_chart_store *store, struct mn_charts *charts,
                             int64_t now_ms) {
    uint64_t job;
    while ((job = mn_charts_next_wanted(charts))) {
        Mn__Chart *stored;
        struct mn_error err;
        if (mn_chart_store_read(store, job, &stored, &err) != MN_OK)
            mn_log("%s; it starts afresh", err.text);
        mn_charts_load(charts, job, stored);
    }
    bool is_final;
    for (const Mn__Chart *chart;
         (chart = mn_charts_next_changed(charts, now_ms, &job, &is_final));) {
        struct update update = {job, .due_ms = is_final ? now_ms : now_ms + WRITE_DELAY_MS};
        update.image = encode(chart, &update.bytes);
        put(store, update);
    }
}
