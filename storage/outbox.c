#include "storage/outbox.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "base/text.h"
#include "storage/redact.h"
#include "storage/store.h"
#include "storage/url.h"

struct mn_outbox {
    char *folder, *location;
    struct mn_listing sent;
};

int mn_outbox_new(const char *location, struct mn_outbox **outbox, struct mn_error *err) {
    char *folder;
    *outbox = NULL;
    MN_TRY(mn_url_check(location, err));
    MN_TRY(mn_make_temporary_folder("monsoon-outbox", &folder, err));
    *outbox = mn_alloc(1, sizeof **outbox);
    **outbox = (struct mn_outbox){.folder = folder, .location = mn_copy_text(location)};
    return MN_OK;
}

void mn_outbox_free(struct mn_outbox *outbox) {
    if (!outbox) return;
    mn_remove_tree(outbox->folder);
    mn_listing_release(&outbox->sent);
    free(outbox->folder);
    free(outbox->location);
    free(outbox);
}

const char *mn_outbox_folder(const struct mn_outbox *outbox) {
    return outbox->folder;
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

int mn_outbox_send(struct mn_outbox *outbox, struct mn_error *err) {
    struct mn_listing present;
    int code = mn_store_list(outbox->folder, &present, err);
    if (code == MN_OK && (code = send_changes(&present, &outbox->sent, outbox->location, err)))
        rescue(&present, err);
    mn_listing_release(code == MN_OK ? &outbox->sent : &present);
    if (code == MN_OK) outbox->sent = present;
    return code;
}

char *mn_outbox_show(const struct mn_outbox *outbox, const char *path) {
    char *location = mn_url_join(outbox->location, path + strlen(outbox->folder) + 1);
    char *shown = mn_redact(location);
    free(location);
    return shown;
}
