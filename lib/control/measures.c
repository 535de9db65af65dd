#include "lib/control/measures.h"

static struct mn_measure ratio(const char *field, const char *tag, double sum, uint64_t count) {
    return (struct mn_measure){field, tag, count > 0, count ? sum / (double)count : 0};
}

struct mn_measures mn_measures_of(const Mn__Stretch *stretch) {
    const Mn__StepTimes *times = stretch->times;
    return (struct mn_measures){{
        ratio("loss", "train/loss", stretch->loss_sum, stretch->losses),
        {"learning_rate", "train/learning_rate", stretch->has_rate, stretch->rate},
        ratio("samples_per_second", "speed/samples_per_second", 1000.0 * (double)stretch->samples,
              stretch->duration_ms),
        ratio("data_ms", "speed/data_ms", (double)times->data_us / 1000, stretch->tickets),
        ratio("compute_ms", "speed/compute_ms", (double)times->compute_us / 1000, stretch->tickets),
        ratio("network_ms", "speed/network_ms", (double)times->network_us / 1000, stretch->tickets),
        ratio("staleness_mean", "staleness/mean", (double)stretch->staleness_sum, stretch->updates),
        {"staleness_max", "staleness/max", stretch->updates > 0, (double)stretch->staleness_max},
    }};
}
