/* monsoon outline: a solver and its nets, or one net, as JSON, for monsoon.spark to edit and write
 * back as text. So the package needs no second reader of Caffe's files. It opens no data.
 *
 * A message is an object of the fields that are set, and a value that takes no quotes in text
 * format (an enum, or a number that JSON lacks) is {"=": "WORD"}. */
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/caffe/net_choice.h"
#include "cli/commands.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/engine/caffe/solver_spec.h"

static json_t *message_json(const ProtobufCMessage *message);

static json_t *word_json(const char *word) {
    return json_pack("{s:s}", "=", word);
}

static json_t *real_json(double value) {
    if (isfinite(value)) return json_real(value);
    return word_json(isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

/* NULL for text that is not UTF-8. Caffe's solvers and nets have no field of another type. */
static json_t *value_json(const ProtobufCFieldDescriptor *field, const void *values, size_t i) {
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT32: return json_integer(((const int32_t *)values)[i]);
    case PROTOBUF_C_TYPE_UINT32: return json_integer(((const uint32_t *)values)[i]);
    case PROTOBUF_C_TYPE_INT64: return json_integer(((const int64_t *)values)[i]);
    case PROTOBUF_C_TYPE_FLOAT: return real_json(((const float *)values)[i]);
    case PROTOBUF_C_TYPE_DOUBLE: return real_json(((const double *)values)[i]);
    case PROTOBUF_C_TYPE_BOOL: return json_boolean(((const protobuf_c_boolean *)values)[i]);
    case PROTOBUF_C_TYPE_STRING: return json_string(((char *const *)values)[i]);
    case PROTOBUF_C_TYPE_MESSAGE: return message_json(((ProtobufCMessage *const *)values)[i]);
    case PROTOBUF_C_TYPE_ENUM:
        return word_json(
            protobuf_c_enum_descriptor_get_value(field->descriptor, ((const int *)values)[i])
                ->name);
    default: return NULL;
    }
}

static size_t count_values(const ProtobufCFieldDescriptor *field, const char *message) {
    const void *quantifier = message + field->quantifier_offset;
    if (field->label == PROTOBUF_C_LABEL_REPEATED) return *(const size_t *)quantifier;
    if (field->quantifier_offset) return *(const protobuf_c_boolean *)quantifier != 0;
    const void *pointer = *(const void *const *)(message + field->offset);
    return pointer && pointer != field->default_value;
}

static json_t *field_json(const ProtobufCFieldDescriptor *field, const void *member, size_t count) {
    if (field->label != PROTOBUF_C_LABEL_REPEATED) return value_json(field, member, 0);
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(list, value_json(field, *(const void *const *)member, i)) == 0)
            continue;
        json_decref(list);
        return NULL;
    }
    return list;
}

static json_t *message_json(const ProtobufCMessage *message) {
    json_t *object = json_object();
    for (size_t i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        size_t count = count_values(field, (const char *)message);
        if (!count) continue;
        json_t *value = field_json(field, (const char *)message + field->offset, count);
        if (json_object_set_new(object, field->name, value) == 0) continue;
        json_decref(object);
        return NULL;
    }
    return object;
}

static int add_net(json_t *nets, const struct mn_net_spec *net, struct mn_error *err) {
    MN_TRY(mn_net_check_layers(net, err));
    json_t *entry = json_pack("{s:s, s:o}", "path", mn_net_spec_path(net), "net",
                              message_json(&mn_net_spec_net(net)->base));
    if (json_array_append_new(nets, entry) == 0) return MN_OK;
    return mn_fail(err, MN_EINVAL, "%s has a name or path that is not UTF-8",
                   mn_net_spec_path(net));
}

static int outline_solver(const char *path, const struct mn_words *overrides, json_t *outline,
                          json_t *nets, struct mn_error *err) {
    struct mn_solver_spec *solver;
    MN_TRY(mn_solver_spec_read(path, overrides->items, overrides->count, &solver, err));
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i <= mn_solver_spec_test_net_count(solver); i++)
        code = add_net(nets, mn_solver_spec_net(solver, i), err);
    if (code == MN_OK &&
        json_object_set_new(outline, "solver",
                            message_json(&mn_solver_spec_settings(solver)->base)) != 0)
        code = mn_fail(err, MN_EINVAL, "%s has a name or path that is not UTF-8", path);
    mn_solver_spec_free(solver);
    return code;
}

static int outline_net(const struct mn_net_choice *choice, json_t *nets, struct mn_error *err) {
    struct mn_net_spec *net;
    MN_TRY(mn_net_choice_read(choice, &net, err));
    int code = add_net(nets, net, err);
    mn_net_spec_free(net);
    return code;
}

int mn_command_outline(int argc, char **argv, struct mn_error *err) {
    struct mn_net_choice choice = {.phase = CAFFE__PHASE__TEST, .level = MN_NO_LEVEL};
    const char *solver_path = NULL;
    struct mn_words overrides = {0};
    const struct mn_flag flags[] = {
        {"solver", "FILE", "A Caffe solver", .text = &solver_path},
        {"set", "FIELD=VALUE", "Replaces a field of that solver", .repeated = &overrides},
        {"model", "NET", "Or else a net, in its TEST phase", .text = &choice.model},
        MN_NET_RULE_FLAGS(choice),
        {0},
    };
    const struct mn_usage usage = {
        .command = "outline",
        .synopsis = "--solver FILE | --model NET",
        .about = "Prints a solver and its nets as JSON, for monsoon.spark.",
        .example = "monsoon outline --solver lenet_solver.prototxt",
        .flags = flags,
    };
    json_t *nets = json_array(), *outline = json_pack("{s:o}", "nets", nets);
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK && !solver_path == !choice.model)
        code = mn_fail(err, MN_EUSAGE, "give --solver or --model");
    if (code == MN_OK)
        code = solver_path ? outline_solver(solver_path, &overrides, outline, nets, err)
                           : outline_net(&choice, nets, err);
    if (code == MN_OK) json_dumpf(outline, stdout, JSON_COMPACT);
    json_decref(outline);
    free(overrides.items);
    free(choice.stages.items);
    return code;
}
