#include "lib/model/table_names.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

bool mn_model_find_table(const Mn__Model *model, const char *name, uint32_t *index) {
    for (*index = 0; *index < model->n_tables; ++*index)
        if (strcmp(model->tables[*index]->name, name) == 0) return true;
    return false;
}

int mn_model_need_table(const Mn__Model *model, uint64_t job, const char *name, uint32_t *index,
                        struct mn_error *err) {
    if (mn_model_find_table(model, name, index)) return MN_OK;
    return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no table \"%.200s\"; it has %s", job, name,
                   mn_model_table_names(model).text);
}

struct mn_table_names mn_model_table_names(const Mn__Model *model) {
    enum { ROOM_FOR_ONE_MORE = 130 };
    struct mn_table_names names = {"none"};
    size_t used = 0, shown = 0;
    for (; shown < model->n_tables && used + ROOM_FOR_ONE_MORE < sizeof names.text; shown++)
        used += (size_t)snprintf(names.text + used, sizeof names.text - used, "%s\"%.100s\"",
                                 shown ? ", " : "", model->tables[shown]->name);
    if (shown < model->n_tables)
        snprintf(names.text + used, sizeof names.text - used, " and %zu more",
                 model->n_tables - shown);
    return names;
}
