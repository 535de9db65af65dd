#include "worker/engine/net/drawing.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/text.h"
#include "worker/engine/caffe/name_index.h"

/* Graphviz reads escapes and HTML entities even inside a quoted label. */
static void write_text(FILE *stream, const char *name) {
    char *printable = mn_copy_text(name);
    mn_make_printable(printable);
    for (const char *text = printable; *text; text++) {
        if (*text == '"' || *text == '\\') fputc('\\', stream);
        fputc(*text, stream);
        if (*text == '&') fputs("amp;", stream);
    }
    free(printable);
}

static void draw_layer(const struct mn_param_owner *owner, size_t index, FILE *stream) {
    fprintf(stream, "  layer%zu [label=\"", index);
    write_text(stream, owner->layer->name);
    fprintf(stream, "\\n%s", owner->layer->type);
    if (owner->blob_count) fprintf(stream, " %s", mn_shape_text(&owner->shapes[0]).text);
    fprintf(stream, "\", fillcolor=\"%s\"];\n",
            owner->blob_count        ? "#cfe2f8"
            : owner->layer->n_bottom ? "#f2f2f2"
                                     : "#d8efd3");
}

/* From the latest layer that has written the blob; `target` is a kind of node. */
static void draw_blob(const struct mn_net *net, const char *name,
                      const struct mn_name_index *writers, const char *target, size_t target_index,
                      FILE *stream) {
    size_t source, top = 0;
    if (!mn_name_index_find(writers, name, &source)) return;
    while (strcmp(mn_net_params(net)->owners[source].layer->top[top], name) != 0) top++;
    fprintf(stream, "  layer%zu -> %s%zu [label=\" ", source, target, target_index);
    write_text(stream, name);
    fprintf(stream, "\\n %s\"];\n", mn_shape_text(&mn_net_top_shapes(net, source)[top]).text);
}

void mn_net_draw(const struct mn_net *net, FILE *stream) {
    const struct mn_param_table *table = mn_net_params(net);
    fputs("digraph net {\n  label=\"", stream);
    write_text(stream, table->net_name ? table->net_name : "");
    fputs("\";\n  labelloc=t;\n  fontname=sans;\n"
          "  node [shape=box, style=\"rounded,filled\", fontname=sans];\n"
          "  edge [fontname=sans, fontsize=10];\n",
          stream);
    struct mn_name_index writers = {0};
    for (size_t i = 0; i < table->owner_count; i++) {
        const Caffe__LayerParameter *layer = table->owners[i].layer;
        draw_layer(&table->owners[i], i, stream);
        for (size_t j = 0; j < layer->n_bottom; j++)
            draw_blob(net, layer->bottom[j], &writers, "layer", i, stream);
        for (size_t j = 0; j < layer->n_top; j++) mn_name_index_set(&writers, layer->top[j], i);
    }
    for (size_t i = 0; i < mn_net_blob_count(net); i++) {
        if (!mn_net_blob(net, i)->is_output) continue;
        fprintf(stream, "  output%zu [shape=point];\n", i);
        draw_blob(net, mn_net_blob(net, i)->name, &writers, "output", i, stream);
    }
    fputs("}\n", stream);
    mn_name_index_clear(&writers);
}
