#include "worker/engine/trainer/tables.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/net/lookups.h"

size_t mn_tables_number(const struct mn_training *training, size_t param) {
    size_t count = 0;
    for (size_t i = 0; i < param; i++) count += training->params->params[i].is_table;
    return count;
}

/* RMSProp is Adam with no momentum, but for the correction of its first steps. */
enum monsoon_method mn_tables_method(const struct mn_training *training) {
    if (training->method == MONSOON_CAFFE_ADAGRAD) return MONSOON_ADAGRAD;
    bool is_adam =
        training->method == MONSOON_CAFFE_ADAM || training->method == MONSOON_CAFFE_RMSPROP;
    return is_adam ? MONSOON_ADAM : MONSOON_SGD;
}

static int check_name(const struct mn_training *training, const char *name, struct mn_error *err) {
    const struct mn_param_table *params = training->params;
    struct mn_suggestion suggestion = {.word = name};
    for (size_t i = 0; i < params->owner_count; i++) {
        const struct mn_param_owner *owner = &params->owners[i];
        if (strcmp(owner->layer->type, "Embed") != 0) continue;
        mn_suggestion_offer(&suggestion, owner->layer->name);
        if (strcmp(owner->layer->name, name) != 0) continue;
        const struct mn_param *param = &params->params[owner->params[0]];
        if (param->is_table) return MN_OK;
        return mn_fail(err, MN_EINVAL,
                       "--table %s: it shares the weights of layer \"%s\"; name that one", name,
                       param->layer);
    }
    if (!suggestion.best)
        return mn_fail(err, MN_EINVAL, "--table %s: the TRAIN net has no Embed layer of that name",
                       name);
    return mn_fail(
        err, MN_EINVAL,
        "--table %s: the TRAIN net has no Embed layer of that name; did you mean \"%s\"?", name,
        suggestion.best);
}

int mn_tables_check(const struct mn_training *training, struct mn_error *err) {
    const struct mn_training_options *options = training->options;
    const Caffe__SolverParameter *settings = training->settings;
    if (options->table_count == 0) return MN_OK;
    for (size_t i = 0; i < options->table_count; i++)
        MN_TRY(check_name(training, options->tables[i], err));
    if (training->method == MONSOON_CAFFE_ADADELTA)
        return mn_fail(err, MN_EINVAL,
                       "--table does not work with AdaDelta; choose another solver type");
    if (strcmp(settings->regularization_type, "L1") == 0 && settings->weight_decay != 0)
        return mn_fail(err, MN_EINVAL, "--table does not work with L1 regularization");
    return MN_OK;
}

int mn_tables_declare(struct mn_trainer *trainer, struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    uint32_t count = 0;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        if (!param->is_table) continue;
        struct monsoon_table table = {.name = param->layer,
                                      .width = (uint32_t)param->shape.dims[1],
                                      .method = mn_tables_method(training),
                                      .group = count++};
        MN_TRY(
            mn_trainer_check(trainer, monsoon_declare_table(trainer->session, &table, NULL), err));
    }
    trainer->groups = mn_alloc(count, sizeof *trainer->groups);
    return MN_OK;
}

static size_t trained_param(const struct mn_training *training, const struct mn_net *net,
                            size_t param) {
    for (size_t i = 0; i < training->test_net_count; i++)
        if (mn_tester_net(training->test_nets[i]) == net)
            return mn_tester_trained_param(training->test_nets[i], param);
    return param;
}

static int fetch_rows(void *context, const struct mn_net *net, struct mn_error *err) {
    struct mn_trainer *trainer = context;
    const struct mn_training *training = trainer->training;
    size_t count = mn_net_lookup_count(net), asked = 0;
    uint64_t *requests = mn_alloc(count, sizeof *requests);
    int code = MONSOON_OK;
    while (code == MONSOON_OK && asked < count) {
        struct mn_lookup lookup = mn_net_lookup(net, asked);
        size_t table = mn_tables_number(training, trained_param(training, net, lookup.param));
        code = monsoon_pull_rows(trainer->session, table, lookup.ids, lookup.count, lookup.rows,
                                 &requests[asked]);
        asked += code == MONSOON_OK;
    }
    for (size_t i = 0; i < asked; i++) {
        int outcome = monsoon_wait(trainer->session, requests[i], MONSOON_FOREVER);
        if (code == MONSOON_OK) code = outcome;
    }
    free(requests);
    return mn_trainer_check(trainer, code, err);
}

void mn_tables_connect(struct mn_trainer *trainer) {
    const struct mn_training *training = trainer->training;
    mn_net_fetch_rows_with(training->net, fetch_rows, trainer);
    for (size_t i = 0; i < training->test_net_count; i++)
        mn_net_fetch_rows_with(mn_tester_net(training->test_nets[i]), fetch_rows, trainer);
}

void mn_tables_introduce(struct mn_trainer *trainer) {
    const struct mn_training *training = trainer->training;
    const Caffe__SolverParameter *settings = training->settings;
    bool loses_momentum = mn_tables_method(training) == MONSOON_SGD && settings->momentum != 0;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        if (!param->is_table) continue;
        mn_trainer_note(
            trainer, "Layer \"%s\" is a table: only the rows of a batch travel and change%s%s",
            param->layer, loses_momentum ? ", at once by as much as momentum would move them" : "",
            settings->clip_gradients > 0 ? "; clip_gradients leaves them out" : "");
    }
}

void mn_tables_add_groups(struct mn_trainer *trainer, struct monsoon_step *step) {
    const struct mn_training *training = trainer->training;
    bool is_sgd = mn_tables_method(training) == MONSOON_SGD;
    step->groups = trainer->groups;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        if (!param->is_table) continue;
        trainer->groups[step->group_count++] = (struct monsoon_group){
            .rate = step->rate * param->lr_mult /
                    (is_sgd && step->momentum < 1 ? 1 - step->momentum : 1),
            .momentum = training->method == MONSOON_CAFFE_ADAM ? step->momentum : 0,
            .square_decay = step->square_decay,
            .epsilon = step->epsilon,
            .l2_decay = step->l2_decay * param->decay_mult};
    }
}

int mn_tables_push(struct mn_trainer *trainer, const struct monsoon_step *step,
                   struct mn_error *err) {
    const struct mn_net *net = trainer->training->net;
    for (size_t i = 0; i < mn_net_lookup_count(net); i++) {
        struct mn_lookup lookup = mn_net_lookup(net, i);
        if (!lookup.gradients) continue;
        int code =
            monsoon_push_rows(trainer->session, mn_tables_number(trainer->training, lookup.param),
                              lookup.ids, lookup.count, lookup.gradients, step);
        MN_TRY(mn_trainer_check(trainer, code, err));
    }
    return MN_OK;
}
