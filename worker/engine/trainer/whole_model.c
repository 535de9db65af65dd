#include "worker/engine/trainer/whole_model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "worker/engine/trainer/tables.h"

enum { PAGE_VALUES = 1 << 20 };

static size_t history_count(const struct mn_training *training) {
    return monsoon_state_count(training->method) * training->params->param_count;
}

static size_t param_bytes(const struct mn_param *param) {
    return mn_shape_count(&param->shape) * sizeof(float);
}

int mn_whole_model_open(struct mn_trainer *trainer, bool with_state, struct mn_whole_model *model,
                        struct mn_error *err) {
    const struct mn_param *params = trainer->training->params->params;
    size_t count = trainer->training->params->param_count, total = history_count(trainer->training);
    *model = (struct mn_whole_model){mn_alloc(count, sizeof *model->weights),
                                     with_state ? mn_alloc(total, sizeof *model->history) : NULL};
    for (size_t i = 0; i < count; i++) {
        model->weights[i] = params[i].is_table
                                ? mn_pages_new(param_bytes(&params[i]), "a whole table", err)
                                : trainer->weights[i];
        if (!model->weights[i]) return MN_ENOMEM;
        for (size_t at = i; with_state && at < total; at += count) {
            if (params[i].is_table)
                model->history[at] =
                    mn_pages_new(param_bytes(&params[i]), "a table's history", err);
            else if (!(model->history[at] = monsoon_state(trainer->session, i, at / count)))
                mn_trainer_check(trainer, MONSOON_ENOMEM, err);
            if (!model->history[at]) return MN_ENOMEM;
        }
    }
    return MN_OK;
}

void mn_whole_model_release(struct mn_trainer *trainer, struct mn_whole_model *model) {
    const struct mn_param *params = trainer->training->params->params;
    size_t count = trainer->training->params->param_count, total = history_count(trainer->training);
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

static struct columns columns_of(const struct mn_training *training,
                                 const struct mn_whole_model *model, size_t param) {
    const struct mn_shape *shape = &training->params->params[param].shape;
    struct columns columns = {mn_tables_number(training, param),
                              (size_t)shape->dims[0],
                              (size_t)shape->dims[1],
                              1,
                              {model->weights[param]}};
    if (!model->history || mn_tables_method(training) == MONSOON_SGD) return columns;
    if (training->method == MONSOON_CAFFE_RMSPROP) columns.count++;
    for (size_t at = param; at < history_count(training); at += training->params->param_count)
        columns.arrays[columns.count++] = model->history[at];
    return columns;
}

static int store_table(struct mn_trainer *trainer, const struct columns *columns,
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
        code = monsoon_store_rows(trainer->session, columns->table, ids, count, page,
                                  columns->count > 1, MONSOON_FOREVER);
    }
    free(ids);
    free(page);
    return mn_trainer_check(trainer, code, err);
}

static int read_table(struct mn_trainer *trainer, const struct columns *columns,
                      struct mn_error *err) {
    size_t width = columns->width, size = columns->count * width;
    struct monsoon_rows page;
    do {
        int code = monsoon_read_rows(trainer->session, columns->table, columns->count > 1, &page,
                                     MONSOON_FOREVER);
        MN_TRY(mn_trainer_check(trainer, code, err));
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

static int move_tables(struct mn_trainer *trainer, const struct mn_whole_model *model,
                       int (*move)(struct mn_trainer *, const struct columns *, struct mn_error *),
                       struct mn_error *err) {
    const struct mn_training *training = trainer->training;
    for (size_t i = 0; i < training->params->param_count; i++) {
        if (!training->params->params[i].is_table) continue;
        struct columns columns = columns_of(training, model, i);
        MN_TRY(move(trainer, &columns, err));
    }
    return MN_OK;
}

int mn_whole_model_store_tables(struct mn_trainer *trainer, const struct mn_whole_model *model,
                                struct mn_error *err) {
    return move_tables(trainer, model, store_table, err);
}

int mn_whole_model_read_tables(struct mn_trainer *trainer, const struct mn_whole_model *model,
                               struct mn_error *err) {
    return move_tables(trainer, model, read_table, err);
}
