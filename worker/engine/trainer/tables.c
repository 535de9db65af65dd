#include "worker/engine/trainer/tables.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "worker/engine/net/net.h"
#include "worker/engine/trainer/client_calls.h"

/* Tables are numbered in the order of their parameters. */
static size_t table_of(const struct mn_net_training *training, size_t param) {
    size_t count = 0;
    for (size_t i = 0; i < param; i++) count += training->params->params[i].is_table;
    return count;
}

/* RMSProp is Adam with no momentum, but for the correction of its first steps. */
static enum monsoon_method method_of_rows(const struct mn_net_training *training) {
    if (training->method == MONSOON_CAFFE_ADAGRAD) return MONSOON_ADAGRAD;
    bool is_adam =
        training->method == MONSOON_CAFFE_ADAM || training->method == MONSOON_CAFFE_RMSPROP;
    return is_adam ? MONSOON_ADAM : MONSOON_SGD;
}

static int check_name(const struct mn_net_training *training, const char *name,
                      struct mn_error *err) {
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

int mn_tables_check(const struct mn_net_training *training, struct mn_error *err) {
    const struct mn_net_training_options *options = training->options;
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

int mn_tables_declare(struct mn_tables *tables, struct mn_error *err) {
    const struct mn_net_training *training = tables->training;
    uint32_t count = 0;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        if (!param->is_table) continue;
        struct monsoon_table table = {.name = param->layer,
                                      .width = (uint32_t)param->shape.dims[1],
                                      .method = method_of_rows(training),
                                      .group = count++};
        MN_TRY(mn_client_check(tables->session,
                               monsoon_declare_table(tables->session, &table, NULL), err));
    }
    tables->groups = mn_alloc(count, sizeof *tables->groups);
    return MN_OK;
}

static size_t trained_param(const struct mn_net_training *training, const struct mn_net *net,
                            size_t param) {
    for (size_t i = 0; i < training->test_net_count; i++)
        if (training->test_nets[i].net == net) return training->test_nets[i].trained_params[param];
    return param;
}

static int fetch_rows(void *context, const struct mn_net *net, struct mn_error *err) {
    struct mn_tables *tables = context;
    const struct mn_net_training *training = tables->training;
    size_t count = mn_net_lookup_count(net), asked = 0;
    uint64_t *requests = mn_alloc(count, sizeof *requests);
    int code = MONSOON_OK;
    while (code == MONSOON_OK && asked < count) {
        struct mn_lookup lookup = mn_net_lookup(net, asked);
        size_t table = table_of(training, trained_param(training, net, lookup.param));
        code = monsoon_pull_rows(tables->session, table, lookup.ids, lookup.count, lookup.rows,
                                 &requests[asked]);
        asked += code == MONSOON_OK;
    }
    for (size_t i = 0; i < asked; i++) {
        int outcome = monsoon_wait(tables->session, requests[i], MONSOON_FOREVER);
        if (code == MONSOON_OK) code = outcome;
    }
    free(requests);
    return mn_client_check(tables->session, code, err);
}

void mn_tables_connect(struct mn_tables *tables) {
    const struct mn_net_training *training = tables->training;
    mn_net_fetch_rows_with(training->net, fetch_rows, tables);
    for (size_t i = 0; i < training->test_net_count; i++)
        mn_net_fetch_rows_with(training->test_nets[i].net, fetch_rows, tables);
}

void mn_tables_introduce(struct mn_tables *tables) {
    const struct mn_net_training *training = tables->training;
    const Caffe__SolverParameter *settings = training->settings;
    bool loses_momentum = method_of_rows(training) == MONSOON_SGD && settings->momentum != 0;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        if (!param->is_table) continue;
        mn_client_note(tables->session,
                       "Layer \"%s\" is a table: only the rows of a batch travel and change%s%s",
                       param->layer,
                       loses_momentum ? ", at once by as much as momentum would move them" : "",
                       settings->clip_gradients > 0 ? "; clip_gradients leaves them out" : "");
    }
}

void mn_tables_add_groups(struct mn_tables *tables, struct monsoon_step *step) {
    const struct mn_net_training *training = tables->training;
    bool is_sgd = method_of_rows(training) == MONSOON_SGD;
    step->groups = tables->groups;
    for (size_t i = 0; i < training->params->param_count; i++) {
        const struct mn_param *param = &training->params->params[i];
        if (!param->is_table) continue;
        tables->groups[step->group_count++] = (struct monsoon_group){
            .rate = step->rate * param->lr_mult /
                    (is_sgd && step->momentum < 1 ? 1 - step->momentum : 1),
            .momentum = training->method == MONSOON_CAFFE_ADAM ? step->momentum : 0,
            .square_decay = step->square_decay,
            .epsilon = step->epsilon,
            .l2_decay = step->l2_decay * param->decay_mult};
    }
}

int mn_tables_push(struct mn_tables *tables, const struct monsoon_step *step,
                   struct mn_error *err) {
    const struct mn_net *net = tables->training->net;
    for (size_t i = 0; i < mn_net_lookup_count(net); i++) {
        struct mn_lookup lookup = mn_net_lookup(net, i);
        if (!lookup.gradients) continue;
        int code = monsoon_push_rows(tables->session, table_of(tables->training, lookup.param),
                                     lookup.ids, lookup.count, lookup.gradients, step);
        MN_TRY(mn_client_check(tables->session, code, err));
    }
    return MN_OK;
}

enum { PAGE_VALUES = 1 << 20 };

static size_t history_count(const struct mn_net_training *training) {
    return monsoon_state_count(training->method) * training->params->param_count;
}

static size_t param_bytes(const struct mn_param *param) {
    return mn_shape_count(&param->shape) * sizeof(float);
}

int mn_whole_model_open(struct mn_tables *tables, float *const *weights, bool with_state,
                        struct mn_whole_model *model, struct mn_error *err) {
    const struct mn_param *params = tables->training->params->params;
    size_t count = tables->training->params->param_count, total = history_count(tables->training);
    *model = (struct mn_whole_model){mn_alloc(count, sizeof *model->weights),
                                     with_state ? mn_alloc(total, sizeof *model->history) : NULL};
    for (size_t i = 0; i < count; i++) {
        model->weights[i] = params[i].is_table
                                ? mn_pages_new(param_bytes(&params[i]), "a whole table", err)
                                : weights[i];
        if (!model->weights[i]) return MN_ENOMEM;
        for (size_t at = i; with_state && at < total; at += count) {
            if (params[i].is_table)
                model->history[at] =
                    mn_pages_new(param_bytes(&params[i]), "a table's history", err);
            else if (tables->own_history)
                model->history[at] = tables->own_history[at];
            else if (!(model->history[at] = monsoon_state(tables->session, i, at / count)))
                mn_client_check(tables->session, MONSOON_ENOMEM, err);
            if (!model->history[at]) return MN_ENOMEM;
        }
    }
    return MN_OK;
}

void mn_whole_model_release(struct mn_tables *tables, struct mn_whole_model *model) {
    const struct mn_param *params = tables->training->params->params;
    size_t count = tables->training->params->param_count, total = history_count(tables->training);
    for (size_t i = 0; model->weights && i < count; i++) {
        if (!params[i].is_table) continue;
        mn_pages_free(model->weights[i], param_bytes(&params[i]));
        for (size_t at = i; model->history && at < total; at += count)
            mn_pages_free(model->history[at], param_bytes(&params[i]));
    }
    free(model->weights);
    free(model->history);
}

/* The model's arrays that lie side by side in a row on the servers. NULL where it has none. */
struct columns {
    size_t table, rows, width, count;
    float *arrays[3];
};

static struct columns columns_of(const struct mn_net_training *training,
                                 const struct mn_whole_model *model, size_t param) {
    const struct mn_shape *shape = &training->params->params[param].shape;
    struct columns columns = {table_of(training, param),
                              (size_t)shape->dims[0],
                              (size_t)shape->dims[1],
                              1,
                              {model->weights[param]}};
    if (!model->history || method_of_rows(training) == MONSOON_SGD) return columns;
    if (training->method == MONSOON_CAFFE_RMSPROP) columns.count++;
    for (size_t at = param; at < history_count(training); at += training->params->param_count)
        columns.arrays[columns.count++] = model->history[at];
    return columns;
}

static int store_table(struct mn_tables *tables, const struct columns *columns,
                       struct mn_error *err) {
    size_t width = columns->width, size = columns->count * width,
           page_rows = MN_MAX(PAGE_VALUES / size, 1);
    uint64_t *ids = mn_alloc(page_rows, sizeof *ids);
    float *page = mn_alloc(page_rows * size, sizeof *page);
    int code = MONSOON_OK;
    for (size_t first = 0; code == MONSOON_OK && first < columns->rows; first += page_rows) {
        size_t count = MN_MIN(page_rows, columns->rows - first);
        for (size_t i = 0; i < count; i++) {
            ids[i] = first + i;
            for (size_t j = 0; j < columns->count; j++)
                if (columns->arrays[j])
                    memcpy(page + i * size + j * width, columns->arrays[j] + ids[i] * width,
                           width * sizeof *page);
        }
        code = monsoon_store_rows(tables->session, columns->table, ids, count, page,
                                  columns->count > 1, MONSOON_FOREVER);
    }
    free(ids);
    free(page);
    return mn_client_check(tables->session, code, err);
}

static int read_table(struct mn_tables *tables, const struct columns *columns,
                      struct mn_error *err) {
    size_t width = columns->width, size = columns->count * width;
    struct monsoon_rows page;
    do {
        int code = monsoon_read_rows(tables->session, columns->table, columns->count > 1, &page,
                                     MONSOON_FOREVER);
        MN_TRY(mn_client_check(tables->session, code, err));
        for (size_t i = 0; i < page.count; i++) {
            if (page.ids[i] >= columns->rows)
                return mn_fail(err, MN_EINVAL, "a table has a row %" PRIu64 ", past its input_dim",
                               page.ids[i]);
            for (size_t j = 0; j < columns->count; j++)
                if (columns->arrays[j])
                    memcpy(columns->arrays[j] + page.ids[i] * width,
                           page.values + i * size + j * width, width * sizeof(float));
        }
    } while (page.count > 0);
    return MN_OK;
}

int mn_whole_model_move_tables(struct mn_tables *tables, const struct mn_whole_model *model,
                               enum mn_table_way way, struct mn_error *err) {
    const struct mn_net_training *training = tables->training;
    for (size_t i = 0; i < training->params->param_count; i++) {
        if (!training->params->params[i].is_table) continue;
        struct columns columns = columns_of(training, model, i);
        MN_TRY((way == MN_TO_SERVERS ? store_table : read_table)(tables, &columns, err));
    }
    return MN_OK;
}
