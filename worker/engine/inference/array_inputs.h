/* The arrays that feed a deploy net's Input blobs, in batches of the sizes that it declares. */
#pragma once

#include "worker/engine/net/net.h"

/* Starts zeroed. */
struct mn_array_inputs {
    size_t count;
    const char **names;
    struct mn_array_input *items;
    int64_t rows, batch_rows; /* of the first */
};

/* Each word is NAME=FILE.npy, and is borrowed. */
int mn_array_inputs_open(struct mn_array_inputs *inputs, const char *const *words, size_t count,
                         const struct mn_net *net, struct mn_error *err);
void mn_array_inputs_release(struct mn_array_inputs *inputs);

/* An input that nobody sets would be zeros, and the results meaningless. */
int mn_array_inputs_expect_all(const struct mn_array_inputs *inputs, const struct mn_net *net,
                               struct mn_error *err);

int mn_array_inputs_bind(struct mn_array_inputs *inputs, struct mn_net *net, struct mn_error *err);

/* A short batch leaves the rows after it as they were. */
void mn_array_inputs_read(struct mn_array_inputs *inputs, uint64_t batch, int64_t rows);
