/* The figures that people are shown of a stretch of training, here and in TensorBoard. */
#pragma once

#include "proto/message.h"

struct mn_measure {
    const char *field; /* in the JSON API */
    const char *tag;   /* in TensorBoard */
    bool is_known;
    double value;
};

enum { MN_MEASURES = 8 };
struct mn_measures {
    struct mn_measure items[MN_MEASURES];
};

struct mn_measures mn_measures_of(const Mn__Stretch *stretch);
