/* What every driver builds on: retries, downloads and listings. */
#include "lib/storage/driver.h"
#include "lib/base/clock.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/storage/redact.h"
#include "lib/storage/settings.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    DEFAULT_RETRIES = 6,
    FIRST_PAUSE_MS = 100,
    NOTICED_PAUSE_MS = 4000,
    LONGEST_PAUSE_MS = 15000,
};

static _Thread_local int64_t not_before_ms;

void mn_retry_not_before(int64_t time_ms) {
    not_before_ms = time_ms;
}

bool mn_retry(struct mn_retry *retry, int *code, struct mn_error *err) {
    int64_t asked_ms = not_before_ms - mn_now_ms();
    not_before_ms = 0;
    if (*code != MN_ETIMEOUT) return false;
    int64_t retries = DEFAULT_RETRIES;
    if ((*code = mn_setting_integer("MONSOON_STORE_RETRIES", 0, 1000, &retries, err))) return false;
    if (retry->failures++ >= retries * (retry->is_patient ? 2 : 1)) {
        *code = err->code = MN_EIO;
        if (retries) mn_error_set(err, MN_EIO, "%s (tried %d times)", err->text, retry->failures);
        return false;
    }
    int64_t pause_ms = MN_MIN(FIRST_PAUSE_MS << MN_MIN(retry->failures - 1, 10), LONGEST_PAUSE_MS);
    /* Spread out, so that the tasks of a job do not all come back together. */
    pause_ms = MN_MAX(pause_ms - pause_ms / 4, asked_ms) + mn_now_us() % (pause_ms / 4);
    if (pause_ms > NOTICED_PAUSE_MS) {
        char *why = mn_redact_output(err->text);
        mn_log("trying the store again in %d s: %s", (int)(pause_ms / 1000), why);
        free(why);
    }
    nanosleep(&(struct timespec){pause_ms / 1000, pause_ms % 1000 * 1000000}, NULL);
    return true;
}

int mn_fail_changed(struct mn_error *err) {
    return mn_fail(err, MN_EIO, "it changed while it was being read");
}

int mn_download_write(struct mn_download *sink, const void *data, size_t bytes,
                      struct mn_error *err) {
    if (bytes > sink->object->bytes - sink->offset) return mn_fail_changed(err);
    for (size_t done = 0; done < bytes;) {
        ssize_t wrote = write(sink->fd, (const char *)data + done, bytes - done);
        if (wrote < 0 && errno == EINTR) continue;
        if (wrote < 0) return mn_fail_errno(err, "cannot write its copy");
        done += (size_t)wrote;
        sink->offset += (uint64_t)wrote;
    }
    return MN_OK;
}

void mn_object_release(struct mn_object *object) {
    free(object->location);
    free(object->name);
    free(object->version);
    *object = (struct mn_object){0};
}

void mn_listing_add(struct mn_listing *listing, char *name, char *version, uint64_t bytes) {
    MN_APPEND(listing->objects, listing->count, (struct mn_object){NULL, name, version, bytes});
}

void mn_listing_cut(struct mn_listing *listing, size_t count) {
    while (listing->count > count) mn_object_release(&listing->objects[--listing->count]);
}

void mn_listing_release(struct mn_listing *listing) {
    mn_listing_cut(listing, 0);
    free(listing->objects);
    *listing = (struct mn_listing){0};
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const struct mn_object *)a)->name, ((const struct mn_object *)b)->name);
}

void mn_listing_sort(struct mn_listing *listing) {
    if (!listing->count) return;
    qsort(listing->objects, listing->count, sizeof *listing->objects, compare_names);
    size_t kept = 1;
    for (size_t i = 1; i < listing->count; i++) {
        if (compare_names(&listing->objects[i], &listing->objects[kept - 1]) == 0)
            mn_object_release(&listing->objects[i]);
        else
            listing->objects[kept++] = listing->objects[i];
    }
    listing->count = kept;
}
