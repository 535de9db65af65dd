/* Reading a blob is all it takes to keep it from being one of the net's outputs. */
#include "worker/engine/layers/layers.h"

static int plan(struct mn_layer *layer, struct mn_error *err) {
    (void)layer, (void)err;
    return MN_OK;
}

const struct mn_layer_type mn_silence_layer = {
    .name = "Silence", .bottoms = {1, MN_ANY_NUMBER}, .plan = plan};
