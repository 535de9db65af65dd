/* monsoon test: the mean of each of a net's outputs over some batches. */
#include <stdio.h>

#include "cli/commands.h"
#include "cli/inference.h"
#include "worker/net/evaluation_json.h"

static void print_json(const struct mn_evaluation *evaluation, int64_t iterations) {
    json_t *scores = mn_evaluation_json(evaluation);
    json_t *result = json_pack("{s:I, s:o}", "iterations", (json_int_t)iterations, "test", scores);
    json_dumpf(result, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    putchar('\n');
    json_decref(result);
}

static void print_lines(const struct mn_evaluation *evaluation) {
    for (size_t i = 0; i < evaluation->score_count; i++) {
        const struct mn_score *score = &evaluation->scores[i];
        printf("%s =", score->name);
        for (size_t j = 0; j < score->count; j++) printf(" %.6g", score->means[j]);
        putchar('\n');
    }
}

int mn_command_test(int argc, char **argv, struct mn_error *err) {
    struct mn_inference inference = MN_INFERENCE_DEFAULTS;
    int64_t iterations = 50;
    bool as_json = false;
    const struct mn_flag flags[] = {
        MN_INFERENCE_FLAGS(inference),
        {"iterations", "K", "batches to run (default 50)", .integer = &iterations, .min = 1,
         .max = INT32_MAX},
        {"json", NULL, "print JSON", .present = &as_json},
        {0},
    };
    const struct mn_usage usage = {
        .command = "test",
        .synopsis = "--model NET --weights FILE [FLAGS]",
        .about = "Runs a net's TEST phase, and prints the mean of each output.",
        .example = "monsoon test --model lenet.prototxt --weights lenet_iter_4000.caffemodel "
                   "--iterations 100",
        .flags = flags,
    };
    struct mn_evaluation evaluation = {0};
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = mn_inference_plan(&inference, &(struct mn_net_config){0}, err);
    if (code == MN_OK) code = mn_inference_prepare(&inference, err);
    if (code == MN_OK) code = mn_evaluate(inference.net, 0, (uint64_t)iterations, &evaluation, err);
    if (code == MN_OK && as_json) print_json(&evaluation, iterations);
    if (code == MN_OK && !as_json) print_lines(&evaluation);
    mn_evaluation_clear(&evaluation);
    mn_inference_clear(&inference);
    return code;
}
