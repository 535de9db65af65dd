#include "lib/storage/spool.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/driver.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"

struct mn_spool {
    char *folder, *location;
    struct mn_listing sent;
};

int mn_spool_new(const char *location, struct mn_spool **spool, struct mn_error *err) {
    char *folder;
    *spool = NULL;
    MN_TRY(mn_url_check(location, err));
    MN_TRY(mn_make_temporary_folder("monsoon-spool", &folder, err));
    *spool = mn_alloc(1, sizeof **spool);
    **spool = (struct mn_spool){.folder = folder, .location = mn_copy_text(location)};
    return MN_OK;
}

void mn_spool_free(struct mn_spool *spool) {
    if (!spool) return;
    mn_remove_tree(spool->folder);
    mn_listing_release(&spool->sent);
    free(spool->folder);
    free(spool->location);
    free(spool);
}

const char *mn_spool_folder(const struct mn_spool *spool) {
    return spool->folder;
}

static int compare_name(const void *name, const void *object) {
    return strcmp(name, ((const struct mn_object *)object)->name);
}

static bool was_sent(const struct mn_listing *sent, const struct mn_object *file) {
    const struct mn_object *found =
        sent->count ? bsearch(file->name, sent->objects, sent->count, sizeof *found, compare_name)
                    : NULL;
    return found && strcmp(found->version, file->version) == 0;
}

/* One by one and by name, so that a .caffemodel arrives before the .solverstate that needs it. */
static int send_changes(const struct mn_listing *present, const struct mn_listing *sent,
                        const char *destination, struct mn_error *err) {
    int code = MN_OK;
    for (size_t i = 0; i < present->count && code == MN_OK; i++) {
        const struct mn_object *file = &present->objects[i];
        char *location = mn_url_join(destination, file->name);
        if (!was_sent(sent, file)) code = mn_store_upload(file->location, location, err);
        free(location);
    }
    return code;
}

static void rescue(const struct mn_listing *present, struct mn_error *err) {
    char folder[] = "monsoon-unsent-XXXXXX";
    struct mn_error ignored;
    if (mkdtemp(folder) &&
        send_changes(present, &(struct mn_listing){0}, folder, &ignored) == MN_OK)
        mn_error_set(err, err->code, "%s; the files are in %s", err->text, folder);
}

int mn_spool_send(struct mn_spool *spool, struct mn_error *err) {
    struct mn_listing present;
    int code = mn_store_list_any(spool->folder, &present, err);
    if (code == MN_OK && (code = send_changes(&present, &spool->sent, spool->location, err)))
        rescue(&present, err);
    mn_listing_release(code == MN_OK ? &spool->sent : &present);
    if (code == MN_OK) spool->sent = present;
    return code;
}

char *mn_spool_show(const struct mn_spool *spool, const char *path) {
    char *location = mn_url_join(spool->location, path + strlen(spool->folder) + 1);
    char *shown = mn_redact(location);
    free(location);
    return shown;
}
