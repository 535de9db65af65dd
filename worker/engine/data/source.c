#include "worker/engine/data/source.h"

#include <inttypes.h>
#include <unistd.h>

#include "lib/storage/cache.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "worker/engine/data/source_file.h"

char *mn_source_resolve_listed(const struct mn_data_source *source, const char *listed) {
    bool is_remote = mn_url_is_remote(source->location);
    char *path = mn_source_resolve(listed, is_remote ? source->net_path : source->path);
    if (mn_url_is_remote(path) || *path == '/' || access(path, F_OK) == 0) return path;
    free(path);
    return is_remote ? mn_url_beside(source->location, listed)
                     : mn_source_resolve(listed, source->net_path);
}

int mn_source_locate(struct mn_data_source *source, const char *block, const char *written,
                     struct mn_error *err) {
    if (!written || !*written) return mn_fail(err, MN_EINVAL, "%s needs a source", block);
    bool is_remote = mn_url_is_remote(written);
    source->path = is_remote ? mn_redact(written) : mn_source_resolve(written, source->net_path);
    source->location = is_remote ? written : source->path;
    return mn_url_check(written, err);
}

int mn_source_read_list(const struct mn_data_source *source, const struct mn_list_rules *rules,
                        struct mn_list *list, struct mn_error *err) {
    *list = (struct mn_list){0};
    char *path;
    MN_TRY(mn_cache_localize(source->location, &path, NULL, err));
    int code = mn_list_read(path, rules, list, err);
    free(path);
    return code == MN_OK ? MN_OK : mn_cache_explain(err);
}

int mn_source_find_listed(char *location, bool *exists, struct mn_error *err) {
    struct mn_object object;
    int code = mn_store_find(location, &object, NULL, err);
    *exists = code == MN_OK;
    mn_object_release(&object);
    bool is_remote = mn_url_is_remote(location);
    free(location);
    /* A store that fails must not make one task's list shorter than another's. */
    return is_remote && code == MN_EIO ? code : MN_OK;
}

int mn_source_lay_out_images(struct mn_data_source *source, struct mn_error *err) {
    source->layouts[0] =
        (struct mn_top_layout){.is_image = true, .transform = source->layer->transform_param};
    if (source->layer->n_top <= 2) return MN_OK;
    return mn_fail(err, MN_EINVAL, "a %s layer has at most two tops, data and label, not %zu",
                   source->layer->type, source->layer->n_top);
}

int mn_source_blame(struct mn_data_source *source, uint64_t index, struct mn_error *err) {
    char *key = NULL;
    struct mn_error ignored;
    source->type->key(source, index, &key, &ignored);
    mn_error_prefix(err, "%s: record %" PRIu64 " (\"%.300s\")", source->path, index,
                    key ? key : "");
    free(key);
    return err->code;
}
