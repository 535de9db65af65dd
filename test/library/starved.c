/* Trains a little, again and again, while each of the library's allocations fails in turn. */
#include <dlfcn.h>
#include <errno.h>
#include <monsoon.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static atomic_long countdown;

static bool fails(const void *caller) {
    Dl_info place;
    if (atomic_load(&countdown) <= 0 || !dladdr(caller, &place) ||
        !strstr(place.dli_fname, "libmonsoon"))
        return false;
    return atomic_fetch_sub(&countdown, 1) == 1;
}

/* The library's bookkeeping grows through this call. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
MONSOON_API void *reallocarray(void *items, size_t count, size_t item_bytes) {
    if (!fails(__builtin_return_address(0))) return realloc(items, count * item_bytes);
    errno = ENOMEM;
    return NULL;
}

static int train(struct monsoon_session *session) {
    struct monsoon_step step = {.groups = &(struct monsoon_group){.rate = 1}, .group_count = 1};
    struct monsoon_table table = {.name = "t", .width = 1, .method = MONSOON_SGD};
    int code = monsoon_declare(session, &(struct monsoon_tensor){.name = "w", .count = 9}, NULL);
    if (!code) code = monsoon_declare_table(session, &table, NULL);
    if (!code)
        code = monsoon_start(session,
                             &(struct monsoon_plan){.method = MONSOON_SGD, .end_iteration = 2});
    struct monsoon_work work;
    while (!code && !(code = monsoon_next(session, &work, MONSOON_FOREVER)) &&
           work.kind != MONSOON_END) {
        if (work.kind == MONSOON_TICKET) code = monsoon_push_pull(session, 0, &step);
        if (work.kind == MONSOON_TICKET && !code)
            code = monsoon_push_rows(session, 0, &work.ticket, 1, &(float){1}, &step);
        if (!code) code = monsoon_finish(session, NULL);
    }
    return code;
}

int main(void) {
    int failures = 0;
    for (long doomed = 1;; doomed += 1 + doomed / 2, failures++) {
        struct monsoon_session *session;
        if (monsoon_embed(NULL, &session) != MONSOON_OK) return 1;
        atomic_store(&countdown, doomed);
        int code = train(session);
        atomic_store(&countdown, 0);
        bool is_sound = code == MONSOON_OK ||
                        (code == MONSOON_ENOMEM && strstr(monsoon_error(session), "memory") &&
                         monsoon_note(session, "still there?") == MONSOON_ENOMEM);
        if (!is_sound) fprintf(stderr, "allocation %ld: %s\n", doomed, monsoon_error(session));
        monsoon_close(session);
        if (!is_sound) return 1;
        if (code == MONSOON_OK) break;
    }
    printf("%d\n", failures);
    return 0;
}
