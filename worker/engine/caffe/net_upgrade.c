#include "worker/engine/caffe/net_upgrade.h"

#include <string.h>

#include "lib/base/memory.h"

#define V1(name) [CAFFE__V1_LAYER_PARAMETER__LAYER_TYPE__##name]

static const char *const v1_types[] = {
    V1(ABSVAL) = "AbsVal",
    V1(ACCURACY) = "Accuracy",
    V1(ARGMAX) = "ArgMax",
    V1(BNLL) = "BNLL",
    V1(CONCAT) = "Concat",
    V1(CONTRASTIVE_LOSS) = "ContrastiveLoss",
    V1(CONVOLUTION) = "Convolution",
    V1(DATA) = "Data",
    V1(DECONVOLUTION) = "Deconvolution",
    V1(DROPOUT) = "Dropout",
    V1(DUMMY_DATA) = "DummyData",
    V1(ELTWISE) = "Eltwise",
    V1(EUCLIDEAN_LOSS) = "EuclideanLoss",
    V1(EXP) = "Exp",
    V1(FLATTEN) = "Flatten",
    V1(HDF5_DATA) = "HDF5Data",
    V1(HDF5_OUTPUT) = "HDF5Output",
    V1(HINGE_LOSS) = "HingeLoss",
    V1(IM2COL) = "Im2col",
    V1(IMAGE_DATA) = "ImageData",
    V1(INFOGAIN_LOSS) = "InfogainLoss",
    V1(INNER_PRODUCT) = "InnerProduct",
    V1(LRN) = "LRN",
    V1(MEMORY_DATA) = "MemoryData",
    V1(MULTINOMIAL_LOGISTIC_LOSS) = "MultinomialLogisticLoss",
    V1(MVN) = "MVN",
    V1(POOLING) = "Pooling",
    V1(POWER) = "Power",
    V1(RELU) = "ReLU",
    V1(SIGMOID) = "Sigmoid",
    V1(SIGMOID_CROSS_ENTROPY_LOSS) = "SigmoidCrossEntropyLoss",
    V1(SILENCE) = "Silence",
    V1(SLICE) = "Slice",
    V1(SOFTMAX) = "Softmax",
    V1(SOFTMAX_LOSS) = "SoftmaxWithLoss",
    V1(SPLIT) = "Split",
    V1(TANH) = "TanH",
    V1(THRESHOLD) = "Threshold",
    V1(WINDOW_DATA) = "WindowData",
};

int mn_layer_blame(const void *layer, const char *name, struct mn_error *err) {
    if (name && *name) mn_error_prefix(err, "layer \"%s\"", name);
    return mn_place_blame(mn_place_of(layer, NULL), err);
}

static const ProtobufCFieldDescriptor *field_of(const void *message, const char *name) {
    return protobuf_c_message_descriptor_get_field_by_name(
        ((const ProtobufCMessage *)message)->descriptor, name);
}

/* Adds the values of `from`'s field to the field of the same name and type in `to`, if any. */
static void copy_field(struct mn_document *document, void *to, const void *from,
                       const ProtobufCFieldDescriptor *field, struct mn_place place) {
    const ProtobufCFieldDescriptor *target = field_of(to, field->name);
    if (!target || target->type != field->type || target->descriptor != field->descriptor) return;
    for (size_t i = 0; i < mn_field_count(from, field); i++)
        memcpy(mn_document_add(document, to, target, place), mn_field_item(from, field, i),
               mn_field_item_bytes(field));
}

static void upgrade_v1_params(struct mn_document *document, const Caffe__V1LayerParameter *old,
                              Caffe__LayerParameter *layer) {
    size_t count = MN_MAX(MN_MAX(old->n_param, old->n_blob_share_mode),
                          MN_MAX(old->n_blobs_lr, old->n_weight_decay));
    struct mn_place place = {.source = mn_document_path(document)};
    for (size_t i = 0; i < count; i++) {
        Caffe__ParamSpec *param =
            mn_document_message(document, &caffe__param_spec__descriptor, place);
        *(void **)mn_document_add(document, layer, field_of(layer, "param"), place) = param;
        param->name = i < old->n_param ? old->param[i] : NULL;
        param->has_share_mode = i < old->n_blob_share_mode;
        param->has_lr_mult = i < old->n_blobs_lr;
        param->has_decay_mult = i < old->n_weight_decay;
        if (param->has_share_mode)
            param->share_mode = (Caffe__ParamSpec__DimCheckMode)old->blob_share_mode[i];
        if (param->has_lr_mult) param->lr_mult = old->blobs_lr[i];
        if (param->has_decay_mult) param->decay_mult = old->weight_decay[i];
    }
}

static int upgrade_v1(struct mn_document *document, Caffe__NetParameter *net,
                      struct mn_error *err) {
    if (net->n_layers && net->n_layer) {
        mn_error_set(err, MN_EINVAL,
                     "this is a `layers` block in a net that has `layer` blocks; "
                     "write them all in one of the two forms");
        return mn_layer_blame(net->layers[0], net->layers[0]->name, err);
    }
    for (size_t i = 0; i < net->n_layers; i++) {
        const Caffe__V1LayerParameter *old = net->layers[i];
        if (old->layer) {
            mn_error_set(err, MN_EINVAL,
                         "Caffe's first (V0) syntax, `layers { layer { } }`, is not supported; "
                         "convert the file with Caffe's upgrade_net_proto_text");
            return mn_layer_blame(old, old->layer->name, err);
        }
        struct mn_place place = mn_place_of(old, NULL);
        Caffe__LayerParameter *layer =
            mn_document_message(document, &caffe__layer_parameter__descriptor, place);
        for (unsigned f = 0; f < old->base.descriptor->n_fields; f++)
            copy_field(document, layer, old, &old->base.descriptor->fields[f], place);
        layer->type = (char *)v1_types[old->type];
        upgrade_v1_params(document, old, layer);
        *(void **)mn_document_add(document, net, field_of(net, "layer"), place) = layer;
    }
    net->n_layers = 0;
    return MN_OK;
}

/* Scale, mean, crop and mirror once lay in each data layer's own parameters. */
static void upgrade_transform(struct mn_document *document, Caffe__LayerParameter *layer,
                              void *source) {
    static const char *const names[] = {"scale", "mean_file", "crop_size", "mirror"};
    struct mn_place place = {.source = mn_document_path(document)};
    for (size_t i = 0; source && i < MN_COUNT(names); i++) {
        const ProtobufCFieldDescriptor *field = field_of(source, names[i]);
        if (!mn_field_count(source, field)) continue;
        if (!layer->transform_param)
            layer->transform_param =
                mn_document_message(document, &caffe__transformation_parameter__descriptor, place);
        copy_field(document, layer->transform_param, source, field, place);
        mn_field_clear(source, field);
    }
}

/* Old nets gave the three statistics a `param` each; Caffe freezes them whatever it says. */
static void upgrade_batch_norm(Caffe__LayerParameter *layer) {
    for (size_t i = 0; layer->n_param == 3 && i < layer->n_param; i++) {
        Caffe__ParamSpec *param = layer->param[i];
        param->has_lr_mult = param->has_decay_mult = true;
        param->lr_mult = param->decay_mult = 0;
    }
}

/* So that a model that we write says it in the way that Caffe reads. */
static int upgrade_ceil_mode(Caffe__PoolingParameter *pooling, struct mn_error *err) {
    if (!pooling || !pooling->has_ceil_mode) return MN_OK;
    Caffe__PoolingParameter__RoundMode mode = pooling->ceil_mode
                                                  ? CAFFE__POOLING_PARAMETER__ROUND_MODE__CEIL
                                                  : CAFFE__POOLING_PARAMETER__ROUND_MODE__FLOOR;
    if (pooling->has_round_mode && pooling->round_mode != mode)
        return mn_fail(err, MN_EINVAL, "ceil_mode and round_mode disagree; keep one");
    pooling->round_mode = mode;
    pooling->has_round_mode = true;
    pooling->has_ceil_mode = false;
    return MN_OK;
}

static int upgrade_inputs(struct mn_document *document, Caffe__NetParameter *net,
                          struct mn_error *err) {
    if (!net->n_input_dim && !net->n_input_shape) {
        net->n_input = 0; /* as in Caffe, names without shapes make no blobs */
        return MN_OK;
    }
    struct mn_place place =
        mn_place_of(net, net->n_input ? "input" : (net->n_input_dim ? "input_dim" : "input_shape"));
    bool by_dims = net->n_input_dim == 4 * net->n_input && !net->n_input_shape;
    bool by_shapes = !net->n_input_dim && net->n_input &&
                     (net->n_input_shape == net->n_input || net->n_input_shape == 1);
    if (!by_dims && !by_shapes) {
        mn_error_set(err, MN_EINVAL,
                     "each input needs either one input_shape or four input_dim, but there are %zu "
                     "input, %zu input_shape and %zu input_dim",
                     net->n_input, net->n_input_shape, net->n_input_dim);
        return mn_place_blame(place, err);
    }
    for (size_t i = 0; i < net->n_input_dim; i += 4) {
        Caffe__BlobShape *shape =
            mn_document_message(document, &caffe__blob_shape__descriptor, place);
        shape->dim = mn_document_alloc(document, 4, sizeof *shape->dim);
        for (; shape->n_dim < 4; shape->n_dim++)
            shape->dim[shape->n_dim] = net->input_dim[i + shape->n_dim];
        *(void **)mn_document_add(document, net, field_of(net, "input_shape"), place) = shape;
    }
    Caffe__LayerParameter *layer =
        mn_document_message(document, &caffe__layer_parameter__descriptor, place);
    layer->name = "input";
    layer->type = "Input";
    layer->n_top = net->n_input;
    layer->top = net->input;
    layer->input_param = mn_document_message(document, &caffe__input_parameter__descriptor, place);
    layer->input_param->n_shape = net->n_input_shape;
    layer->input_param->shape = net->input_shape;
    net->n_input = net->n_input_dim = net->n_input_shape = 0;

    mn_document_add(document, net, field_of(net, "layer"), place);
    memmove(net->layer + 1, net->layer, (net->n_layer - 1) * sizeof *net->layer);
    net->layer[0] = layer;
    return MN_OK;
}

int mn_net_upgrade(struct mn_document *document, Caffe__NetParameter *net, struct mn_error *err) {
    MN_TRY(upgrade_v1(document, net, err));
    MN_TRY(upgrade_inputs(document, net, err));
    for (size_t i = 0; i < net->n_layer; i++) {
        Caffe__LayerParameter *layer = net->layer[i];
        if (!layer->name) layer->name = "";
        if (!layer->type || !*layer->type) {
            mn_error_set(err, MN_EINVAL, "the layer has no type");
            return mn_layer_blame(layer, layer->name, err);
        }
        if (strcmp(layer->type, "Data") == 0) upgrade_transform(document, layer, layer->data_param);
        if (strcmp(layer->type, "ImageData") == 0)
            upgrade_transform(document, layer, layer->image_data_param);
        if (upgrade_ceil_mode(layer->pooling_param, err) != MN_OK)
            return mn_layer_blame(layer, layer->name, err);
        if (strcmp(layer->type, "BatchNorm") == 0) upgrade_batch_norm(layer);
    }
    return MN_OK;
}
