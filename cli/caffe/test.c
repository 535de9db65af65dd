#include "cli/caffe/inference_run.h"
#include "cli/commands.h"

int mn_command_test(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "test",
        .synopsis = "--model NET --weights FILE [FLAGS]",
        .about = "Runs a net's TEST phase, and prints the mean of each output.",
        .example = "monsoon test --model lenet.prototxt --weights lenet_iter_4000.caffemodel "
                   "--iterations 100",
    };
    return mn_inference_command(MN_TEST, &usage, argc, argv, err);
}
