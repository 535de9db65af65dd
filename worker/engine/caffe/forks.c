#include "worker/engine/caffe/forks.h"

#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/layers/layers.h"

/* Layer types and fields, with blanks between them. Some are here only because they look like a
 * misspelling of one of Caffe's. */
static const struct {
    const char *origin, *words;
} forks[] = {
    {"the SSD fork of Caffe",
     "AnnotatedData DetectionEvaluate DetectionOutput MultiBoxLoss PriorBox VideoData resize_param "
     "distort_param expand_param noise_param emit_constraint eval_type ap_version "
     "show_per_class_result plateau_winsize"},
    {"the Fast R-CNN forks of Caffe",
     "ROIPooling ROIAlign PSROIPooling SmoothL1Loss BoxAnnotatorOHEM Proposal scale_train"},
    {"the SegNet, DeepLab or PSPNet fork of Caffe",
     "BN Upsample Interp DenseImageData ImageSegData SegAccuracy bn_param hole class_weighting "
     "weight_by_label_freqs sample_weights_test scale_factors update_interval"},
    {"the C3D fork of Caffe",
     "Convolution3D Deconvolution3D Pooling3D NdConvolution NdPooling kernel_d stride_d pad_d "
     "kernel_depth temporal_stride temporal_pad"},
    {"NVIDIA's fork of Caffe",
     "DetectNetTransformation L1Loss scale_bias default_forward_type default_backward_type "
     "default_forward_math default_backward_math forward_type backward_type forward_math "
     "backward_math global_grad_scale solver_data_type rampup_interval rampup_lr min_lr larc "
     "cudnn_convolution_algo_seeker store_blobs_in_old_format"},
    {"Intel's fork of Caffe", "engine warmup_iter warmup_start_lr"},
    {"a fork of Caffe",
     "CenterLoss TripletLoss FocalLoss MarginInnerProduct ReLU6 CReLU RReLU TReLU SELU GELU GRU "
     "Lstm Mish HSwish HardSwish HardSigmoid Sin Cos Max Min Pad Norm Normalization L2Norm Resize "
     "Reorg Region Reverse Transpose DepthwiseConvolution bn_mode crop_h crop_w"},
    {"Caffe2, which has another format", "op external_input external_output"},
};

static const char *find_origin(const char *word) {
    size_t bytes = strlen(word);
    for (size_t i = 0; i < MN_COUNT(forks); i++)
        for (const char *known = forks[i].words; *known; known += strspn(known, " ")) {
            size_t known_bytes = strcspn(known, " ");
            if (known_bytes == bytes && strncmp(known, word, bytes) == 0) return forks[i].origin;
            known += known_bytes;
        }
    return NULL;
}

bool mn_fork_explain_type(const char *type, struct mn_error *err) {
    const char *origin = find_origin(type);
    if (origin)
        mn_error_set(err, MN_EINVAL, "the layer type \"%s\" is from %s, and is not supported", type,
                     origin);
    return origin != NULL;
}

bool mn_fork_explain_field(const char *layer_type, const char *field, struct mn_error *err) {
    /* A type that is unknown is the cause of its unknown settings. */
    const struct mn_layer_type *type;
    if (layer_type && mn_find_layer_type(layer_type, &type, err) != MN_OK) return true;
    /* In a layer, Caffe has an engine too, one level down. */
    const char *origin = layer_type && strcmp(field, "engine") == 0 ? NULL : find_origin(field);
    if (origin)
        mn_error_set(err, MN_EINVAL, "the field \"%s\" is from %s, and is not supported", field,
                     origin);
    return origin != NULL;
}
