#include "worker/data/source.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

char *mn_source_resolve(const char *written, const char *named_in) {
    if (strncmp(written, "file:///", 8) == 0)
        written += strlen("file://");
    else if (strncmp(written, "file:", 5) == 0)
        written += strlen("file:");
    return mn_path_resolve(written, named_in);
}

char *mn_source_resolve_listed(const struct mn_data_source *source, const char *listed,
                               const char *net_path) {
    char *path = mn_path_resolve(listed, source->path);
    if (access(path, F_OK) == 0) return path;
    free(path);
    return mn_path_resolve(listed, net_path);
}

int mn_source_locate(struct mn_data_source *source, const struct mn_source_request *request,
                     const char *block, const char *written, struct mn_error *err) {
    if (!written || !*written) return mn_fail(err, MN_EINVAL, "%s needs a source", block);
    if (strncmp(written, "hdfs:", 5) == 0)
        return mn_fail(err, MN_EINVAL,
                       "cannot read %s: HDFS is not supported; copy it out with `hdfs dfs -get`",
                       written);
    source->path = mn_source_resolve(written, request->net_path);
    return MN_OK;
}

int mn_source_lay_out_images(struct mn_data_source *source, const Caffe__LayerParameter *layer,
                             struct mn_error *err) {
    source->layouts[0] =
        (struct mn_top_layout){.is_image = true, .transform = layer->transform_param};
    if (layer->n_top <= 2) return MN_OK;
    return mn_fail(err, MN_EINVAL, "a %s layer has at most two tops, data and label, not %zu",
                   layer->type, layer->n_top);
}

int mn_source_blame(struct mn_data_source *source, const struct mn_source_type *type,
                    uint64_t index, struct mn_error *err) {
    char *key = NULL;
    struct mn_error ignored;
    type->key(source, index, &key, &ignored);
    mn_error_prefix(err, "%s: record %" PRIu64 " (\"%.300s\")", source->path, index,
                    key ? key : "");
    free(key);
    return err->code;
}
