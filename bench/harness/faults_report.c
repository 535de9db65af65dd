#include "bench/harness/faults_report.h"

#include <stdio.h>
#include <stdlib.h>

#include "bench/harness/report.h"
#include "cli/jobs/remote.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

static json_t *list_outages(const json_t *figures) {
    static const struct {
        const char *fault, *field;
    } outages[] = {{"A replicated server is killed", "kill_recovery_seconds"},
                   {"A replicated server freezes", "freeze_recovery_seconds"},
                   {"A task is killed", "task_recovery_seconds"}};
    static const char *const suffixes[] = {"", "_min", "_max"};
    json_t *rows = json_array();
    for (size_t i = 0; i < MN_COUNT(outages); i++) {
        if (!json_object_get(figures, outages[i].field)) continue;
        json_t *row = json_pack("{ss}", "fault", outages[i].fault);
        for (size_t j = 0; j < MN_COUNT(suffixes); j++) {
            char *from = mn_format("%s%s", outages[i].field, suffixes[j]);
            char *to = mn_format("seconds%s", suffixes[j]);
            mn_row_set(row, to, mn_row_get(figures, from));
            free(from);
            free(to);
        }
        json_array_append_new(rows, row);
    }
    return rows;
}

static void print_figures(const json_t *figures, const json_t *outages) {
    printf("%.0f workers, %.0f servers, %.0f values, %.0f ms a step\n\n",
           mn_row_get(figures, "workers"), mn_row_get(figures, "servers"),
           mn_row_get(figures, "values"), mn_row_get(figures, "step_ms"));
    mn_report_table(outages, (struct mn_column[]){{"Fault", .field = "fault"},
                                                  {"Seconds to recover", "seconds", .digits = 2},
                                                  {0}});
    puts("");
    if (json_object_get(figures, "restarting_ratio"))
        printf("A process restarts every %2.0f s:  %.1f%% of the undisturbed %.1f iterations/s\n",
               mn_row_get(figures, "restart_period_seconds"),
               100 * mn_row_get(figures, "restarting_ratio"),
               mn_row_get(figures, "undisturbed_per_second"));
    printf("One worker at a quarter speed:  %.1f%% of the workers' summed %.1f iterations/s\n",
           100 * mn_row_get(figures, "straggler_ratio"), mn_row_get(figures, "summed_per_second"));
    printf("Each of %.0f tickets was applied exactly once.\n",
           mn_row_get(figures, "verified_tickets"));
}

int mn_faults_report(json_t *figures, bool as_json, const char *plot_path, struct mn_error *err) {
    json_t *outages = list_outages(figures);
    if (as_json)
        mn_print_json(json_incref(figures));
    else
        print_figures(figures, outages);
    struct mn_plot plot = {"What a fault costs", "fault",    "Fault", "seconds",
                           "Seconds to recover", {"seconds"}};
    int code = plot_path ? mn_report_bars(plot_path, outages, &plot, err) : MN_OK;
    json_decref(outages);
    return code;
}
