#include "scheduler/training/inheritance.h"

#include <inttypes.h>
#include <stdlib.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/model/table_names.h"

static int rename_tables(const Mn__JobSpec *spec, const Mn__Model *before, Mn__Model *after,
                         struct mn_error *err) {
    for (size_t i = 0; i < spec->n_renamed_tables; i++) {
        const char *text = spec->renamed_tables[i], *sign = strchr(text, '=');
        if (!sign || !sign[1])
            return mn_fail(err, MN_EINVAL, "--rename-table takes OLD=NEW, not \"%.100s\"", text);
        char *name = mn_format("%.*s", (int)(sign - text), text);
        uint32_t table;
        int code = mn_model_need_table(before, spec->tables_from, name, &table, err);
        free(name);
        MN_TRY(code);
        mn_replace_text(&after->tables[table]->name, mn_copy_text(sign + 1));
    }
    for (uint32_t i = 0, first = 0; i < after->n_tables; i++)
        if (mn_model_find_table(after, after->tables[i]->name, &first) && first != i)
            return mn_fail(err, MN_EINVAL, "--rename-table leaves two tables named \"%.100s\"",
                           after->tables[i]->name);
    return MN_OK;
}

int mn_inheritance_new(const Mn__JobSpec *spec, const Mn__Checkpoint *checkpoint,
                       const Mn__Model *model, Mn__Restore **out, struct mn_error *err) {
    if (model->n_tables == 0)
        return mn_fail(err, MN_EINVAL, "job %" PRIu64 " has no tables", spec->tables_from);
    Mn__Restore *inheritance = mn_message_copy(
        &(Mn__Restore){MN_MESSAGE(restore), .checkpoint = (Mn__Checkpoint *)checkpoint,
                       .tables_of = (Mn__Model *)model});
    inheritance->checkpoint->job = mn_checkpoint_owner(checkpoint, spec->tables_from);
    inheritance->checkpoint->has_job = true;
    int code = rename_tables(spec, model, inheritance->tables_of, err);
    if (code != MN_OK) mn_message_free(inheritance);
    *out = code == MN_OK ? inheritance : NULL;
    return code;
}

static void note_tables(const Mn__Model *before, const Mn__Model *model, struct mn_job_info *info,
                        const struct mn_job_context *context) {
    uint32_t match;
    for (size_t i = 0; i < before->n_tables; i++)
        if (!mn_model_find_table(model, before->tables[i]->name, &match))
            mn_job_note(info, context, "Table %s is left behind, since this job has no such table",
                        before->tables[i]->name);
    for (size_t i = 0; i < model->n_tables; i++) {
        const Mn__Table *table = model->tables[i];
        if (!mn_model_find_table(before, table->name, &match))
            mn_job_note(info, context, "Table %s is new, and begins empty", table->name);
        else if (before->tables[match]->method != table->method)
            mn_job_note(info, context,
                        "Table %s has another optimizer now, whose state begins afresh",
                        table->name);
    }
}

int mn_inheritance_check(const Mn__Restore *inheritance, const Mn__Model *model,
                         struct mn_job_info *info, const struct mn_job_context *context,
                         struct mn_error *err) {
    const Mn__Model *before = inheritance->tables_of;
    uint64_t earlier = info->spec->tables_from;
    size_t count = 0;
    for (size_t i = 0; i < model->n_tables; i++) {
        const Mn__Table *table = model->tables[i];
        uint32_t match;
        if (!mn_model_find_table(before, table->name, &match)) continue;
        count++;
        if (before->tables[match]->width != table->width)
            return mn_fail(err, MN_EINVAL,
                           "table %s has rows of %" PRIu32 " values, but in job %" PRIu64
                           " of %" PRIu32 "; give it that width, or another name",
                           table->name, table->width, earlier, before->tables[match]->width);
    }
    if (count == 0)
        return mn_fail(err, MN_EINVAL,
                       "there is no table to take over: job %" PRIu64 " has %s, and this job has "
                       "%s; match them with --rename-table OLD=NEW",
                       earlier, mn_model_table_names(before).text,
                       mn_model_table_names(model).text);
    mn_job_note(
        info, context, "Taking over %zu table%s from job %" PRIu64 ", at iteration %" PRIu64, count,
        count == 1 ? "" : "s", earlier, mn_checkpoint_shown_iteration(inheritance->checkpoint));
    note_tables(before, model, info, context);
    return MN_OK;
}

Mn__Restore *mn_inheritance_locate(const Mn__Restore *inheritance, const struct mn_roster *roster) {
    Mn__Checkpoint *checkpoint = inheritance->checkpoint;
    Mn__Restore *restore =
        mn_manifest_locate(checkpoint, inheritance->tables_of, checkpoint->job, roster);
    if (restore) restore->tables_of = mn_message_copy(inheritance->tables_of);
    return restore;
}
