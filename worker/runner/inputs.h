/* Brings a job's --input to one of its tasks. The calls block, so they belong in the task's own
 * process, whose environment has the job's variables. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum mn_input_mode {
    MN_INPUT_WHOLE,  /* every task gets all of it, at `name` */
    MN_INPUT_DIVIDE, /* each worker gets its share of the files, under `name` */
    MN_INPUT_LIST,   /* `name` is a text file with the locations of its share */
    MN_INPUT_STREAM, /* its share's contents arrive on standard input */
};

/* Reads "whole", "divide", "list" or "stream". */
int mn_input_mode_parse(const char *text, enum mn_input_mode *mode, struct mn_error *err);

struct mn_input {
    char *location; /* of lib/storage/url.h; a local one must be absolute when it is staged */
    char *name;     /* a relative path in the task's folder */
};

/* Splits and checks LOCATION[#NAME], with no I/O. Free both parts, which a failure leaves NULL. */
int mn_input_parse(const char *text, struct mn_input *input, struct mn_error *err);

struct mn_inputs_request {
    const struct mn_input *inputs;
    size_t input_count;
    enum mn_input_mode mode;
    const char *folder;
    uint32_t rank, workers; /* a rank beyond the workers has an empty share */
    bool only_reads;        /* the task is our own, so it can share the cache's files uncopied */
};

/* Starts zeroed, and lasts as long as the process, since the task may be using its cached files. */
struct mn_staged_inputs {
    struct mn_listing *shares; /* one for each input */
    size_t share_count;
    char *list_variable; /* NAME=VALUE for the command, or NULL */
};

int mn_inputs_stage(const struct mn_inputs_request *request, struct mn_staged_inputs *staging,
                    struct mn_error *err);

/* With MN_INPUT_STREAM: writes the share to `fd`, a blocking pipe, while the command runs. A reader
 * that leaves early is no failure; SIGPIPE must be ignored. After a failure, kill the command
 * before closing `fd`, lest it take a part of its input for the whole. */
int mn_inputs_stream(const struct mn_staged_inputs *staging, int fd, struct mn_error *err);
