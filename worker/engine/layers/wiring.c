/* Split and Silence, which compute nothing. */
#include "worker/engine/layers/layers.h"

static int plan_split(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    for (size_t i = 0; i < layer->top_count; i++) layer->tops[i] = layer->bottoms[0];
    return MN_OK;
}

const struct mn_layer_type mn_split_layer = {
    .name = "Split", .bottoms = {1, 1}, .tops = {1, MN_ANY_NUMBER}, .plan = plan_split};

/* Reading a blob is all it takes to keep it from being one of the net's outputs. */

static int plan_silence(struct mn_layer *layer, struct mn_error *err) {
    (void)layer, (void)err;
    return MN_OK;
}

const struct mn_layer_type mn_silence_layer = {
    .name = "Silence", .bottoms = {1, MN_ANY_NUMBER}, .plan = plan_silence};
