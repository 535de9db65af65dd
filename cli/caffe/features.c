#include "cli/caffe/inference_run.h"
#include "cli/commands.h"

int mn_command_features(int argc, char **argv, struct mn_error *err) {
    const struct mn_usage usage = {
        .command = "features",
        .synopsis = "--model NET --weights FILE --blobs A,B --output DIR [FLAGS]",
        .about = "Runs a net's TEST phase, and writes each blob to DIR/<blob>.<format>, in record "
                 "order.",
        .example = "monsoon features --model lenet.prototxt --weights lenet_iter_4000.caffemodel "
                   "--blobs f1,label --output features",
    };
    return mn_inference_command(MN_FEATURES, &usage, argc, argv, err);
}
