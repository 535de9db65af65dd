#include "worker/engine/net/sinks.h"

#include <stdlib.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/caffe/hdf5_file.h"
#include "worker/engine/net/net.h"

static const char *const set_names[] = {"data", "label"};

struct mn_sink {
    char *path;
    size_t layer, row_count;
    struct mn_tensor copies[MN_COUNT(set_names)];
    struct mn_hdf5_file *file;
    struct mn_sink *next;
};

int mn_layer_sink(struct mn_layer *layer, const char *path, struct mn_error *err) {
    /* Tasks share out the training batches, and may run one twice. */
    if (layer->config->backward)
        return mn_fail(err, MN_EINVAL,
                       "HDF5Output cannot run in training; give it include { phase: TEST }");
    struct mn_sink *sink = mn_alloc(1, sizeof *sink);
    const char *folder = layer->config->sink_folder;
    *sink = (struct mn_sink){.path = folder ? mn_format("%s/%s", folder, mn_path_name(path))
                                            : mn_copy_text(path),
                             .layer = layer->graph->layer,
                             .next = *layer->sinks};
    *layer->sinks = sink;
    for (size_t i = 0; i < MN_COUNT(set_names); i++) {
        struct mn_tensor x = mn_detach(layer->bottoms[i]);
        x = mn_align(x, 0, MN_MAX(x.shape.rank, 4)); /* Caffe always writes four axes */
        sink->copies[i] = mn_new_output(layer->graph, x);
    }
    return MN_OK;
}

static int append(const struct mn_graph *graph, struct mn_sink *sink, struct mn_error *err) {
    if (!sink->file) MN_TRY(mn_hdf5_create(sink->path, &sink->file, err));
    for (size_t i = 0; i < MN_COUNT(set_names); i++)
        MN_TRY(mn_hdf5_append(sink->file, set_names[i], sink->row_count, &sink->copies[i].shape,
                              mn_buffer_of(graph, &sink->copies[i])->host, err));
    sink->row_count += (size_t)sink->copies[0].shape.dims[0];
    return MN_OK;
}

int mn_sinks_write(struct mn_sink *sinks, const struct mn_net_spec *spec,
                   const struct mn_graph *graph, struct mn_error *err) {
    for (struct mn_sink *sink = sinks; sink; sink = sink->next) {
        if (append(graph, sink, err) == MN_OK) continue;
        mn_error_prefix(err, "%s", sink->path);
        return mn_layer_blame(spec, sink->layer, err);
    }
    return MN_OK;
}

void mn_sinks_take_over(struct mn_sink *sinks, struct mn_sink *earlier) {
    for (struct mn_sink *to = sinks, *from = earlier; to && from;
         to = to->next, from = from->next) {
        to->file = from->file;
        to->row_count = from->row_count;
        from->file = NULL;
    }
}

void mn_sinks_free(struct mn_sink *sinks) {
    while (sinks) {
        struct mn_sink *next = sinks->next;
        mn_hdf5_free(sinks->file);
        free(sinks->path);
        free(sinks);
        sinks = next;
    }
}
