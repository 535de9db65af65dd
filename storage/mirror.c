#include "storage/mirror.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/text.h"
#include "storage/parallel.h"
#include "storage/store.h"
#include "storage/url.h"

struct mn_mirror {
    char *folder, *location;
    struct mn_listing sent, present;
};

struct mn_mirror *mn_mirror_new(const char *folder, const char *location) {
    struct mn_mirror *mirror = mn_alloc(1, sizeof *mirror);
    mirror->folder = mn_copy_text(folder);
    mirror->location = mn_copy_text(location);
    return mirror;
}

void mn_mirror_free(struct mn_mirror *mirror) {
    if (!mirror) return;
    mn_listing_release(&mirror->sent);
    free(mirror->folder);
    free(mirror->location);
    free(mirror);
}

/* NAME.PID.tmp */
static bool is_unfinished(const char *name) {
    const char *end = strrchr(name, '.'), *digits = end;
    if (!end || strcmp(end, ".tmp") != 0) return false;
    while (digits > name && isdigit((unsigned char)digits[-1])) digits--;
    return digits < end && digits > name && digits[-1] == '.';
}

static int compare_name(const void *name, const void *object) {
    return strcmp(name, ((const struct mn_object *)object)->name);
}

static int send_if_changed(void *context, size_t index, struct mn_error *err) {
    const struct mn_mirror *mirror = context;
    const struct mn_object *file = &mirror->present.objects[index], *sent = NULL;
    if (mirror->sent.count)
        sent = bsearch(file->name, mirror->sent.objects, mirror->sent.count, sizeof *sent,
                       compare_name);
    if (is_unfinished(file->name) || (sent && strcmp(sent->version, file->version) == 0))
        return MN_OK;
    char *location = mn_url_join(mirror->location, file->name);
    int code = mn_store_upload(file->location, location, err);
    free(location);
    return code;
}

int mn_mirror_update(struct mn_mirror *mirror, struct mn_error *err) {
    if (access(mirror->folder, F_OK) != 0) return MN_OK;
    int code = mn_store_list(mirror->folder, &mirror->present, err);
    if (code == MN_OK) code = mn_parallel_each(mirror->present.count, send_if_changed, mirror, err);
    mn_listing_release(code == MN_OK ? &mirror->sent : &mirror->present);
    if (code == MN_OK) mirror->sent = mirror->present;
    return code;
}
