#include "bench/harness/bench.h"

#include <stdio.h>
#include <string.h>

#include "cli/flags.h"
#include "cli/subcommand.h"
#include "lib/base/memory.h"

static const struct {
    const char *name;
    mn_command *run;
    const char *about; /* NULL hides it */
} benchmarks[] = {
    {"wire", mn_bench_wire, "How fast the servers take and return a dense model"},
    {"sparse", mn_bench_sparse, "The same for rows of a table"},
    {"train", mn_bench_train, "How fast a net trains, and what limits it"},
    {"time", mn_bench_time, "Each layer's forward and backward time"},
    {"faults", mn_bench_faults, "What a killed, frozen or slow process costs a job"},
    {"rounds", mn_bench_rounds_task, NULL},
    {"task", mn_bench_task, NULL},
};

int mn_command_bench(int argc, char **argv, struct mn_error *err) {
    const char *name = argc ? argv[0] : "", *bare = name + strspn(name, "-");
    for (int at = 0; at < argc && (at == 0 || argv[0][0] == '-'); at++)
        for (size_t i = 0; i < MN_COUNT(benchmarks); i++)
            if (strcmp(benchmarks[i].name, argv[at]) == 0)
                return mn_run_subcommand(benchmarks[i].run, at, argc, argv, err);
    if (strcmp(bare, "help") != 0 && strcmp(bare, "h") != 0)
        return mn_fail(err, MN_EUSAGE,
                       "bench needs a benchmark's name; see `monsoon bench --help`");
    puts("Usage: monsoon bench NAME [FLAGS]\n");
    for (size_t i = 0; i < MN_COUNT(benchmarks); i++)
        if (benchmarks[i].about) printf("  %-8s%s\n", benchmarks[i].name, benchmarks[i].about);
    puts("\n`monsoon bench NAME --help` says more. For example:\n  monsoon bench faults --quick");
    return MN_HELP_SHOWN;
}
