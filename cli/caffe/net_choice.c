#include "cli/caffe/net_choice.h"

const char *const mn_phase_names[] = {"train", "test", NULL};

int mn_net_choice_read(const struct mn_net_choice *choice, struct mn_net_spec **out,
                       struct mn_error *err) {
    Caffe__NetState state = CAFFE__NET_STATE__INIT;
    state.has_phase = true;
    state.phase = (Caffe__Phase)choice->phase;
    state.has_level = choice->level != MN_NO_LEVEL;
    state.level = state.has_level ? (int32_t)choice->level : 0;
    state.n_stage = choice->stages.count;
    state.stage = (char **)choice->stages.items;
    return mn_net_spec_read(choice->model, &state, out, err);
}
