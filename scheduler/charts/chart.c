#include "scheduler/charts/chart.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

Mn__Chart *mn_chart_new(uint64_t first_iteration) {
    return mn_message_copy(&(Mn__Chart){MN_MESSAGE(chart), .first_iteration = first_iteration});
}

uint64_t mn_chart_end_iteration(const Mn__Chart *chart) {
    size_t count = chart->n_stretches;
    return count ? chart->stretches[count - 1]->end_iteration : chart->first_iteration;
}

uint64_t mn_chart_grain(const Mn__Chart *chart) {
    uint64_t span = mn_chart_end_iteration(chart) - chart->first_iteration, grain = 1;
    while (span / grain >= MN_CHART_STRETCHES * 3 / 4) grain *= 2;
    return grain;
}

static void add_times(Mn__StepTimes *sum, const Mn__StepTimes *part) {
    sum->data_us += part->data_us;
    sum->compute_us += part->compute_us;
    sum->network_us += part->network_us;
}

void mn_stretch_extend(Mn__Stretch *stretch, const Mn__Stretch *next) {
    stretch->end_iteration = next->end_iteration;
    stretch->end_ms = next->end_ms;
    stretch->duration_ms += next->duration_ms;
    stretch->tickets += next->tickets;
    stretch->samples += next->samples;
    stretch->losses += next->losses;
    stretch->loss_sum += next->loss_sum;
    stretch->updates += next->updates;
    stretch->staleness_sum += next->staleness_sum;
    stretch->staleness_max = MN_MAX(stretch->staleness_max, next->staleness_max);
    add_times(stretch->times, next->times);
    if (next->has_rate) stretch->rate = next->rate;
    stretch->has_rate |= next->has_rate;
}

/* Leaves one stretch for each grain of iterations. */
static void coarsen(Mn__Chart *chart) {
    uint64_t grain = mn_chart_grain(chart), previous_cell = 0;
    size_t kept = 0;
    for (size_t i = 0; i < chart->n_stretches; i++) {
        Mn__Stretch *stretch = chart->stretches[i];
        uint64_t cell = (stretch->end_iteration - 1 - chart->first_iteration) / grain;
        if (kept > 0 && cell == previous_cell) {
            mn_stretch_extend(chart->stretches[kept - 1], stretch);
            mn_message_free(stretch);
        } else {
            chart->stretches[kept++] = stretch;
        }
        previous_cell = cell;
    }
    chart->n_stretches = kept;
}

void mn_chart_add_stretch(Mn__Chart *chart, const Mn__Stretch *stretch) {
    if (chart->n_stretches >= MN_CHART_STRETCHES) coarsen(chart);
    MN_APPEND(chart->stretches, chart->n_stretches, mn_message_copy(stretch));
}

static void drop_findings_from(Mn__Finding **findings, size_t *count, uint64_t iteration) {
    while (*count > 0 && findings[*count - 1]->iteration >= iteration)
        mn_message_free(findings[--*count]);
}

static void remove_finding(Mn__Finding **findings, size_t *count, size_t index) {
    mn_message_free(findings[index]);
    --*count;
    memmove(findings + index, findings + index + 1, (*count - index) * sizeof *findings);
}

/* The one whose neighbours are closest, so that those left are spread evenly. */
static size_t least_missed(Mn__Finding *const *tests, size_t count) {
    size_t best = 1;
    for (size_t i = 2; i + 1 < count; i++)
        if (tests[i + 1]->iteration - tests[i - 1]->iteration <
            tests[best + 1]->iteration - tests[best - 1]->iteration)
            best = i;
    return best;
}

void mn_chart_add_test(Mn__Chart *chart, const Mn__Finding *test) {
    drop_findings_from(chart->tests, &chart->n_tests, test->iteration);
    if (chart->n_tests >= MN_CHART_FINDINGS)
        remove_finding(chart->tests, &chart->n_tests, least_missed(chart->tests, chart->n_tests));
    Mn__Finding *copy = MN_APPEND(chart->tests, chart->n_tests, mn_message_copy(test));
    while (copy->n_scores > MN_CHART_SCORES) mn_message_free(copy->scores[--copy->n_scores]);
    for (size_t i = 0; i < copy->n_scores; i++)
        mn_replace_text(&copy->scores[i]->name, mn_format("%.100s", copy->scores[i]->name));
}

void mn_chart_add_save(Mn__Chart *chart, const Mn__Finding *save) {
    for (size_t i = chart->n_saves; i-- > 0;)
        if (chart->saves[i]->iteration == save->iteration)
            remove_finding(chart->saves, &chart->n_saves, i);
    if (chart->n_saves >= MN_CHART_FINDINGS) remove_finding(chart->saves, &chart->n_saves, 0);

    Mn__Finding shortened = *save;
    shortened.saved_model = mn_format("%.1000s", save->saved_model);
    MN_APPEND(chart->saves, chart->n_saves, NULL);
    size_t at = chart->n_saves - 1;
    for (; at > 0 && chart->saves[at - 1]->iteration > save->iteration; at--)
        chart->saves[at] = chart->saves[at - 1];
    chart->saves[at] = mn_message_copy(&shortened);
    free(shortened.saved_model);
}

void mn_chart_add_times(Mn__Chart *chart, uint32_t rank, const Mn__StepTimes *times) {
    Mn__StepTimes zero = {MN_MESSAGE(step_times)};
    while (chart->n_ranks <= rank)
        MN_APPEND(chart->ranks, chart->n_ranks,
                  mn_message_copy(
                      &(Mn__RankTimes){MN_MESSAGE(rank_times), .tickets = 0, .times = &zero}));
    chart->ranks[rank]->tickets++;
    add_times(chart->ranks[rank]->times, times);
}

void mn_chart_rewind(Mn__Chart *chart, uint64_t iteration) {
    while (chart->n_stretches > 0 && mn_chart_end_iteration(chart) > iteration)
        mn_message_free(chart->stretches[--chart->n_stretches]);
    drop_findings_from(chart->tests, &chart->n_tests, iteration + 1);
}
