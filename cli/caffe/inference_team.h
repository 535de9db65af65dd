/* Child processes that each run every Nth batch of a `test` or `features` command. One that is
 * killed is started again at the batch that it owes. */
#pragma once

#include "cli/caffe/inference_flags.h"

struct mn_inference_team;

/* Starts the children. Free the team whatever this returns. */
int mn_inference_team_start(const struct mn_inference_flags *flags, uint32_t size,
                            struct mn_inference_team **out, struct mn_error *err);
void mn_inference_team_free(struct mn_inference_team *team);

/* Take each batch in turn. Free the result with mn_message_free. */
int mn_inference_team_take(struct mn_inference_team *team, uint64_t batch, Mn__BatchResult **out,
                           struct mn_error *err);
