/* Split and Silence, which compute nothing. */
#include "worker/engine/layers/common.h"

int mn_plan_split(struct mn_layer *layer, struct mn_error *err) {
    (void)err;
    for (size_t i = 0; i < layer->top_count; i++) layer->tops[i] = layer->bottoms[0];
    return MN_OK;
}

/* Reading a blob is all it takes to keep it from being one of the net's outputs. */

int mn_plan_silence(struct mn_layer *layer, struct mn_error *err) {
    (void)layer, (void)err;
    return MN_OK;
}
