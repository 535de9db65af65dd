/* The ImageData layer: image files named by a list. */
#include <string.h>
#include <unistd.h>

#include "lib/base/text.h"
#include "lib/storage/cache.h"
#include "lib/storage/redact.h"
#include "lib/storage/url.h"
#include "worker/engine/data/source.h"

struct images {
    struct mn_data_source source;
    const Caffe__ImageDataParameter *param;
    struct mn_list list;
    struct mn_sighting *sightings; /* one for each entry; untouched by local files */
    struct mn_image image;
    float label;
};

/* Caffe joins root_folder and the name as they stand, so that comes before a slash between them. */
static char *find_image(const struct images *images, const char *name) {
    const char *root = images->param->root_folder ? images->param->root_folder : "";
    if (mn_url_is_remote(name)) return mn_copy_text(name);
    if (mn_url_is_remote(root)) return mn_url_join(root, name + strspn(name, "/"));
    bool lacks_slash = *root && root[strlen(root) - 1] != '/';
    for (const char *between = "";; between = "/") {
        char *joined = mn_format("%s%s%s", root, between, name);
        char *path = mn_source_resolve_listed(&images->source, joined);
        free(joined);
        if (!lacks_slash || *between || access(path, F_OK) == 0) return path;
        free(path);
    }
}

static int find_file(const void *images, const char *listed, bool *exists, struct mn_error *err) {
    return mn_source_find_listed(find_image(images, listed), exists, err);
}

static int open_images(struct mn_data_source *source, struct mn_error *err) {
    struct images *images = (struct images *)source;
    const Caffe__ImageDataParameter *param = images->param = source->layer->image_data_param;
    MN_TRY(mn_source_locate(source, "image_data_param", param ? param->source : NULL, err));
    if (!param->new_height != !param->new_width)
        return mn_fail(err, MN_EINVAL, "new_height and new_width must be set together");
    MN_TRY(mn_source_read_list(source, &(struct mn_list_rules){true, find_file, images},
                               &images->list, err));
    images->sightings = calloc(images->list.count, sizeof *images->sightings);
    if (!images->sightings) return mn_fail(err, MN_ENOMEM, "out of memory for a list of files");
    source->record_count = images->list.count;
    source->batch_size = param->batch_size;
    source->rand_skip = param->rand_skip;
    source->shuffles |= param->shuffle != 0;
    return mn_source_lay_out_images(source, err);
}

static int read_image(struct mn_data_source *source, uint64_t index, struct mn_sample *samples,
                      struct mn_error *err) {
    struct images *images = (struct images *)source;
    const Caffe__ImageDataParameter *param = images->param;
    const struct mn_list_entry *entry = &images->list.entries[index];
    char *location = find_image(images, entry->path);
    enum mn_color color = param->is_color ? MN_COLOR_BGR : MN_COLOR_GRAY;
    struct mn_cached cached;
    int code = mn_cache_visit(location, &images->sightings[index], &cached, err);
    if (code == MN_OK && (code = mn_image_read(&images->image, cached.path, color, err)) != MN_OK)
        mn_cached_explain(&cached, location, err);
    if (cached.path ? code != MN_OK && access(cached.path, F_OK) != 0 : code == MN_EINVAL)
        mn_list_explain_missing(entry, err);
    mn_cached_release(&cached);
    free(location);
    if (code == MN_OK && param->new_height)
        code = mn_image_resize(&images->image, param->new_height, param->new_width, err);
    if (code != MN_OK) return mn_error_prefix(err, "%s:%u", source->path, entry->line);
    images->label = (float)entry->label;
    samples[0] = mn_sample_of_image(&images->image);
    samples[1] = (struct mn_sample){.values = &images->label};
    return MN_OK;
}

static int read_name(struct mn_data_source *source, uint64_t index, char **key,
                     struct mn_error *err) {
    (void)err;
    *key = mn_redact(((struct images *)source)->list.entries[index].path);
    return MN_OK;
}

static void close_images(struct mn_data_source *source) {
    struct images *images = (struct images *)source;
    for (size_t i = 0; images->sightings && i < images->list.count; i++)
        free(images->sightings[i].version);
    free(images->sightings);
    mn_list_release(&images->list);
    mn_image_release(&images->image);
}

const struct mn_source_type mn_source_image_data = {
    "ImageData", sizeof(struct images), open_images, read_image, read_name, close_images,
};
