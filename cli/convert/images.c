#include <dirent.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/convert/convert.h"
#include "cli/jobs/remote.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/file_kind.h"
#include "worker/engine/data/list_file.h"
#include "worker/engine/data/order.h"

enum { LONGEST_SIDE = 1 << 15, DEEPEST_FOLDER = 16 };

struct options {
    int64_t height, width, seed;
    const char *size;
    bool shuffle, gray, encoded;
};

struct conversion {
    struct options options;
    const char *root, *list_path;
    struct mn_list list;
    struct mn_words classes, found; /* `found` has the paths of `list`, if there is no list file */
    size_t skipped_count;
    struct mn_image image;
    struct mn_shape first_shape;
    bool sizes_differ;
    struct mn_convert_output output;
};

/* A file that is named like an image counts too, so that a damaged one is an error, not a gap. */
static bool is_image(const char *path) {
    static const char *const endings[] = {".png", ".jpg", ".jpeg", ".bmp", ".gif",  ".tif", ".tiff",
                                          ".pgm", ".ppm", ".pbm",  ".pnm", ".webp", ".jp2"};
    const char *ending = strrchr(path, '.');
    for (size_t i = 0; ending && i < MN_COUNT(endings); i++)
        if (strcasecmp(ending, endings[i]) == 0) return true;
    return mn_file_kind_of(path) == MN_FILE_IMAGE;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.' && strcmp(entry->d_name, "__MACOSX") != 0;
}

static int scan_folder(struct conversion *conversion, const char *name, int depth,
                       struct mn_error *err);

/* `name` is relative to the root; at depth 1 a folder is a class. */
static int scan_entry(struct conversion *conversion, const char *name, int depth,
                      struct mn_error *err) {
    char *path = mn_format("%s/%s", conversion->root, name);
    struct stat info;
    bool is_folder = stat(path, &info) == 0 && S_ISDIR(info.st_mode);
    bool is_wanted = !is_folder && is_image(path);
    free(path);
    if (is_folder && depth == 1) mn_words_format(&conversion->classes, "%s", name);
    if (is_folder) return scan_folder(conversion, name, depth, err);
    if (is_wanted && depth == 1)
        return mn_fail(err, MN_EINVAL,
                       "%s/%s is in no class's folder; move it into one, or give a "
                       "list of paths and labels",
                       conversion->root, name);
    conversion->skipped_count += !is_wanted;
    if (!is_wanted) return MN_OK;
    struct mn_list_entry entry = {.path = mn_words_format(&conversion->found, "%s", name),
                                  .label = (int32_t)conversion->classes.count - 1};
    return mn_list_add(&conversion->list, entry, err);
}

static int scan_folder(struct conversion *conversion, const char *name, int depth,
                       struct mn_error *err) {
    char *path = mn_format("%s/%s", conversion->root, name);
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_visible, alphasort);
    int code = count < 0 ? mn_fail_errno(err, "cannot read the folder %s", path) : MN_OK;
    if (depth == DEEPEST_FOLDER)
        code = mn_fail(err, MN_EINVAL, "%s lies deeper than the limit of %d folders", path, depth);
    for (int i = 0; i < count; i++) {
        char *inner = mn_format("%s%s%s", name, depth ? "/" : "", entries[i]->d_name);
        if (code == MN_OK) code = scan_entry(conversion, inner, depth + 1, err);
        free(inner);
        free(entries[i]);
    }
    free(entries);
    free(path);
    return code;
}

static char *path_of(const struct conversion *conversion, const char *listed) {
    bool is_absolute = listed[0] == '/' && access(listed, F_OK) == 0;
    return is_absolute ? mn_copy_text(listed) : mn_format("%s/%s", conversion->root, listed);
}

static int find_file(const void *conversion, const char *listed, bool *exists,
                     struct mn_error *err) {
    (void)err;
    char *path = path_of(conversion, listed);
    struct stat info;
    *exists = stat(path, &info) == 0 && S_ISREG(info.st_mode);
    free(path);
    return MN_OK;
}

static int find_images(struct conversion *conversion, struct mn_error *err) {
    if (conversion->list_path)
        return mn_list_read(conversion->list_path,
                            &(struct mn_list_rules){true, find_file, conversion}, &conversion->list,
                            err);
    MN_TRY(scan_folder(conversion, "", 0, err));
    if (conversion->list.count) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s holds no images in a folder for each class",
                   conversion->root);
}

/* With --encoded, a file that needs no change is kept byte for byte. */
static int load_image(struct conversion *conversion, const char *path, struct mn_error *err) {
    const struct options *options = &conversion->options;
    struct mn_image *image = &conversion->image;
    enum mn_color color = options->gray ? MN_COLOR_GRAY : MN_COLOR_BGR;
    bool may_keep = options->encoded && !options->height;
    MN_TRY(mn_image_read(image, path, may_keep ? MN_COLOR_AS_STORED : color, err));
    if (may_keep && image->channels == (options->gray ? 1 : 3)) return MN_OK;
    if (may_keep) MN_TRY(mn_image_read(image, path, color, err));
    if (options->height)
        MN_TRY(mn_image_resize(image, (size_t)options->height, (size_t)options->width, err));
    return options->encoded ? mn_image_encode(image, err) : MN_OK;
}

static int add_image(struct conversion *conversion, const struct mn_list_entry *entry,
                     struct mn_error *err) {
    char *path = path_of(conversion, entry->path);
    int code = load_image(conversion, path, err);
    if (code != MN_OK && access(path, F_OK) != 0) mn_list_explain_missing(entry, err);
    free(path);
    if (code != MN_OK && conversion->list_path)
        mn_error_prefix(err, "%s:%u", conversion->list_path, entry->line);
    MN_TRY(code);
    struct mn_sample sample = mn_sample_of_image(&conversion->image);
    if (!conversion->output.count) conversion->first_shape = sample.shape;
    conversion->sizes_differ |= !mn_shape_equal(&sample.shape, &conversion->first_shape);
    struct mn_datum datum = {conversion->options.encoded ? NULL : &sample,
                             conversion->image.encoded, entry->label};
    return mn_convert_add(&conversion->output, &datum, entry->path, err);
}

static int add_images(struct conversion *conversion, const char *output_path,
                      struct mn_error *err) {
    MN_TRY(find_images(conversion, err));
    size_t count = conversion->list.count;
    MN_TRY(mn_convert_begin(&conversion->output, output_path, count, err));
    for (size_t i = 0; i < count; i++) {
        size_t index = conversion->options.shuffle
                           ? mn_shuffled_index((uint64_t)conversion->options.seed, count, i)
                           : i;
        MN_TRY(add_image(conversion, &conversion->list.entries[index], err));
    }
    return MN_OK;
}

static void report(const struct conversion *conversion) {
    for (size_t i = 0; i < conversion->classes.count; i++)
        mn_print_line("%zu %s", i, conversion->classes.items[i]);
    if (conversion->skipped_count)
        mn_log("passed over %zu file(s) that are not images", conversion->skipped_count);
    if (conversion->sizes_differ)
        mn_log("the images differ in size, so a net needs a crop_size; --resize makes them equal");
    if (conversion->classes.count > 1 && !conversion->options.shuffle)
        mn_log("the records are sorted by class: train with --shuffle, or convert with it");
}

static int read_size(struct options *options, struct mn_error *err) {
    if (!options->size && !options->height == !options->width) return MN_OK;
    if (!options->size)
        return mn_fail(err, MN_EUSAGE, "--resize-height and --resize-width go together");
    char *end;
    options->height = options->width = strtol(options->size, &end, 10);
    if (*end == 'x') options->width = strtol(end + 1, &end, 10);
    if (!*end && MN_MIN(options->height, options->width) >= 1 &&
        MN_MAX(options->height, options->width) <= LONGEST_SIDE)
        return MN_OK;
    return mn_fail(err, MN_EUSAGE,
                   "--resize takes SIDE or HEIGHTxWIDTH, each from 1 to %d, not \"%s\"",
                   LONGEST_SIDE, options->size);
}

static int convert(const char *const *paths, size_t count, const void *options,
                   struct mn_error *err) {
    struct conversion conversion = {.options = *(const struct options *)options,
                                    .root = *paths[0] ? paths[0] : ".",
                                    .list_path = count == 3 ? paths[1] : NULL};
    MN_TRY(read_size(&conversion.options, err));
    int code =
        mn_convert_end(&conversion.output, add_images(&conversion, paths[count - 1], err), err);
    if (code == MN_OK) report(&conversion);
    mn_words_release(&conversion.classes);
    mn_words_release(&conversion.found);
    mn_list_release(&conversion.list);
    mn_image_release(&conversion.image);
    return code;
}

int mn_convert_images(int argc, char **argv, struct mn_error *err) {
    struct options options = {0};
    const struct mn_flag flags[] = {
        {"resize", "HxW", "Scale every image to this size; one number for a square",
         .text = &options.size},
        {"shuffle", NULL, "Write the records in a random order", .present = &options.shuffle},
        {"seed", "N", "The seed of that order (default 0)", .integer = &options.seed,
         .max = INT64_MAX},
        {"gray", NULL, "One channel instead of blue, green and red", .present = &options.gray},
        {"encoded", NULL, "Store image files instead of raw pixels", .present = &options.encoded},
        /* The spelling of Caffe's convert_imageset. */
        {"resize-height", .integer = &options.height, .max = LONGEST_SIDE},
        {"resize-width", .integer = &options.width, .max = LONGEST_SIDE},
        {0},
    };
    struct mn_usage usage = {
        .command = "convert images",
        .synopsis = "ROOT [LIST] OUT",
        .about = "Writes image files as a new Caffe LMDB. Each line of LIST is a path under ROOT "
                 "and a label.\nWithout LIST, each folder in ROOT is a class, and their labels are "
                 "printed.",
        .example = "monsoon convert images photos train_lmdb --resize 256 --shuffle --encoded",
        .flags = flags,
    };
    return mn_convert_run(usage, argc, argv, 2, 3, convert, &options, err);
}
