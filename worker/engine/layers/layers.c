#include "worker/engine/layers/layers.h"

#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/forks.h"
#include "worker/engine/data/feed.h"

#define ADDRESS(name) &mn_##name##_layer,
static const struct mn_layer_type *const types[] = {MN_LAYER_TYPES(ADDRESS)};

/* Stands for every type that reads through a feed. */
static const struct mn_layer_type feed_layer = {
    .name = "Data", .tops = {1, MN_ANY_NUMBER}, .plan = mn_layer_feed};

static const struct {
    const char *name, *way_out;
} refused[] = {
    {"Python", "express it with the built-in layers, or prepare its data beforehand"},
    {"WindowData", "cut the windows beforehand, and read them with a Data or ImageData layer"},
    {"Filter", "shapes are fixed before the first step, so mask with ignore_label instead"},
};

int mn_find_layer_type(const char *name, const struct mn_layer_type **out, struct mn_error *err) {
    static const char *const feed_names[] = {"Data", "ImageData", "HDF5Data", "MemoryData"};
    *out = &feed_layer;
    if (mn_feed_handles(name)) return MN_OK;
    for (size_t i = 0; i < MN_COUNT(types); i++) {
        *out = types[i];
        if (strcmp(types[i]->name, name) == 0) return MN_OK;
    }
    struct mn_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < MN_COUNT(types); i++) mn_suggestion_offer(&suggestion, types[i]->name);
    for (size_t i = 0; i < MN_COUNT(feed_names); i++)
        if (mn_feed_handles(feed_names[i])) mn_suggestion_offer(&suggestion, feed_names[i]);
    for (size_t i = 0; i < MN_COUNT(refused); i++)
        if (strcmp(refused[i].name, name) == 0)
            return mn_fail(err, MN_EINVAL, "%s layers are not supported; %s", name,
                           refused[i].way_out);
    if (mn_fork_explain_type(name, err)) return MN_EINVAL;
    if (!suggestion.best)
        return mn_fail(
            err, MN_EINVAL,
            "unknown layer type \"%s\"; BVLC Caffe has none of that name, so it may be a fork's",
            name);
    return mn_fail(err, MN_EINVAL, "unknown layer type \"%s\"; did you mean %s?", name,
                   suggestion.best);
}
