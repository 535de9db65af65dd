#include "cli/jobs/job_files.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"
#include "lib/storage/url.h"
#include "worker/engine/caffe/net_files.h"
#include "worker/runner/inputs.h"
#include "worker/runner/isolation/view.h"

void mn_job_files_flags_release(struct mn_job_files_flags *flags) {
    free(flags->files.items);
    free(flags->archives.items);
    free(flags->inputs.items);
}

static void replace(char **field, char *text) {
    free(*field);
    *field = text;
}

void mn_job_files_release(struct mn_job_files *job_files) {
    mn_bundle_release(&job_files->bundle);
    mn_message_free(job_files->message);
    mn_words_release(&job_files->texts);
}

static const char *lend(struct mn_job_files *job_files, char *text) {
    return mn_words_keep(&job_files->texts, text);
}

/* A name that a job had before is replaced; two new ones are a mistake. */
static int keep_dependency(struct mn_job_files *job_files, const Mn__Dependency *dependency,
                           struct mn_error *err) {
    Mn__JobFiles *message = job_files->message;
    for (size_t i = 0; i < message->n_dependencies; i++) {
        if (strcmp(message->dependencies[i]->name, dependency->name) != 0 ||
            strcmp(dependency->name, ".") == 0)
            continue;
        if (i >= job_files->earlier_dependencies)
            return mn_fail(err, MN_EUSAGE,
                           "two things would be called \"%s\" in the task's folder; name one with "
                           "#NAME",
                           dependency->name);
        mn_message_free(message->dependencies[i]);
        memmove(&message->dependencies[i], &message->dependencies[i + 1],
                (--message->n_dependencies - i) * sizeof *message->dependencies);
        job_files->earlier_dependencies--;
        break;
    }
    MN_APPEND(message->dependencies, message->n_dependencies, mn_message_copy(dependency));
    return MN_OK;
}

/* An input that is not here, or is too much to send, may still be on the workers. */
static int ship_input(struct mn_job_files *job_files, const char *path, Mn__Dependency *dependency,
                      struct mn_error *err) {
    if (access(path, F_OK) != 0) {
        mn_log("%s is not on this machine, so the workers will look for it", dependency->location);
        return MN_OK;
    }
    int code = mn_bundle_add(&job_files->bundle, path, MN_SHIP_DATA, err);
    dependency->is_shipped = code == MN_OK;
    if (code != MN_ENOMEM) return code;
    mn_log("%s; so it is not sent, and the workers must have it at %s", err->text,
           dependency->location);
    return MN_OK;
}

static int add_dependency(struct mn_job_files *job_files, Mn__Dependency__Kind kind,
                          const char *text, struct mn_error *err) {
    if (strcmp(text, ".") == 0 || strcmp(text, "./") == 0) text = ".#.";
    size_t length = strlen(text);
    bool is_archive = kind == MN__DEPENDENCY__KIND__ARCHIVE;
    bool is_in_place =
        kind != MN__DEPENDENCY__KIND__INPUT && length > 2 && strcmp(text + length - 2, "#.") == 0;
    struct mn_input input;
    MN_TRY(mn_input_parse(lend(job_files, mn_format("%.*s%s", (int)length - is_in_place, text,
                                                    is_in_place ? "_" : "")),
                          &input, err));
    Mn__Dependency dependency = {MN_MESSAGE(dependency), .kind = kind,
                                 .location = (char *)lend(job_files, input.location),
                                 .name = (char *)lend(job_files, input.name)};
    if (is_in_place) dependency.name = ".";
    struct stat info;
    if (is_in_place && !is_archive && (stat(input.location, &info) != 0 || !S_ISDIR(info.st_mode)))
        return mn_fail(err, MN_EUSAGE, "#. can follow only an archive or a folder on this machine");
    if (mn_url_is_remote(input.location)) return keep_dependency(job_files, &dependency, err);

    const char *path = lend(job_files, mn_url_local_path(input.location));
    dependency.location = (char *)lend(job_files, mn_path_absolute(path, job_files->bundle.folder));
    if (strcmp(path, input.location) != 0)
        return keep_dependency(job_files, &dependency, err); /* file: */
    if (kind == MN__DEPENDENCY__KIND__INPUT) {
        MN_TRY(ship_input(job_files, path, &dependency, err));
    } else {
        MN_TRY(
            mn_bundle_add(&job_files->bundle, path, is_archive ? MN_SHIP_FILE : MN_SHIP_TREE, err));
        dependency.is_shipped = true;
    }
    return keep_dependency(job_files, &dependency, err);
}

/* A comma separates paths, unless it is part of one's name. */
static struct mn_words split(struct mn_job_files *job_files, const char *list, bool is_one) {
    struct mn_words words = {0};
    char *copy = (char *)lend(job_files, mn_format("%.*s", (int)strcspn(list, "#"), list)), *rest;
    if (is_one || access(list, F_OK) == 0 ||
        (access(copy, F_OK) == 0 && !strchr(list + strlen(copy), ',')) ||
        !list[strspn(list, ",")]) {
        mn_words_add(&words, list);
        return words;
    }
    copy = (char *)lend(job_files, mn_copy_text(list));
    for (char *word = strtok_r(copy, ",", &rest); word; word = strtok_r(NULL, ",", &rest))
        mn_words_add(&words, word);
    return words;
}

static int add_dependencies(struct mn_job_files *job_files, Mn__Dependency__Kind kind,
                            const char *flag, const struct mn_words *lists, struct mn_error *err) {
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < lists->count; i++) {
        const char *list = lists->items[i];
        struct mn_words words =
            split(job_files, list, kind == MN__DEPENDENCY__KIND__INPUT || mn_url_is_remote(list));
        for (size_t j = 0; code == MN_OK && j < words.count; j++)
            code = add_dependency(job_files, kind, words.items[j], err);
        free(words.items);
    }
    return code == MN_OK ? MN_OK : mn_error_prefix(err, "--%s", flag);
}

/* A relative folder, tidied; NULL if it is not below the working directory. */
static char *inner_folder(const char *path) {
    if (path[0] == '/' || fnmatch("*/../*", path, 0) == 0 || fnmatch("../*", path, 0) == 0)
        return NULL;
    char *absolute = mn_path_absolute(path, "/");
    char *inner = absolute[1] ? mn_copy_text(absolute + 1) : NULL;
    free(absolute);
    return inner;
}

static int set_output(struct mn_job_files *job_files, const char *output, bool is_builtin,
                      struct mn_error *err) {
    Mn__JobFiles *message = job_files->message;
    if (!*output) return mn_fail(err, MN_EUSAGE, "the name of a folder cannot be empty");
    const char *mark = is_builtin ? NULL : strrchr(output, '#'), *folder = mark ? mark + 1 : NULL;
    if (mark) output = lend(job_files, mn_format("%.*s", (int)(mark - output), output));
    if (mn_url_is_remote(output))
        MN_TRY(mn_url_check(output, err));
    else
        output = lend(job_files, mn_url_local_path(output));
    bool is_direct = mn_url_is_remote(output) || output[0] == '/';
    if (mark && !is_direct)
        return mn_fail(err, MN_EUSAGE, "#NAME can follow only a URL or an absolute path");
    struct stat info;
    if (!is_direct && (stat(output, &info) == 0 ? !S_ISDIR(info.st_mode) : errno == ENOTDIR))
        return mn_fail(err, MN_EINVAL, "%s cannot be a folder, since a file is in the way", output);
    if (!is_direct) folder = output;
    replace(&message->output, is_direct ? mn_copy_text(output) : NULL);
    replace(&message->output_folder, folder ? inner_folder(folder) : NULL);
    job_files->home_folder = is_direct ? NULL : output;
    if (mark && !message->output_folder)
        return mn_fail(err, MN_EUSAGE, "\"%s\" is not a folder inside the task's own", folder);
    return MN_OK;
}

int mn_job_files_open(struct mn_job_files *job_files, const Mn__JobFiles *earlier,
                      const struct mn_job_files_flags *flags, const char *output, bool is_builtin,
                      struct mn_error *err) {
    char *folder = getcwd(NULL, 0);
    if (!folder) return mn_fail_errno(err, "cannot find the working directory");
    job_files->message =
        mn_message_copy(earlier ? earlier : &(Mn__JobFiles){MN_MESSAGE(job_files)});
    job_files->bundle = (struct mn_bundle){job_files->message, .folder = lend(job_files, folder)};
    job_files->earlier_dependencies = job_files->message->n_dependencies;
    if (!job_files->message->origin) job_files->message->origin = mn_copy_text(folder);
    if (flags->input_mode) {
        enum mn_input_mode mode;
        if (mn_input_mode_parse(flags->input_mode, &mode, err) != MN_OK)
            return err->code = MN_EUSAGE;
        if (is_builtin && mode != MN_INPUT_WHOLE)
            return mn_fail(err, MN_EUSAGE,
                           "--input-mode is for a command; a net reads all its data");
        replace(&job_files->message->input_mode, mn_copy_text(flags->input_mode));
    }
    if (output && set_output(job_files, output, is_builtin, err) != MN_OK)
        return mn_error_prefix(err, "--output");
    MN_TRY(add_dependencies(job_files, MN__DEPENDENCY__KIND__FILE, "files", &flags->files, err));
    MN_TRY(add_dependencies(job_files, MN__DEPENDENCY__KIND__ARCHIVE, "archives", &flags->archives,
                            err));
    return add_dependencies(job_files, MN__DEPENDENCY__KIND__INPUT, "input", &flags->inputs, err);
}

bool mn_job_files_is_task_path(const char *path) {
    return strncmp(path, MN_SHIPPED_ROOT "/", strlen(MN_SHIPPED_ROOT "/")) == 0 &&
           access(path, F_OK) != 0;
}

bool mn_path_is_here(const char *path) {
    return path && !strstr(path, "://") && !mn_job_files_is_task_path(path);
}

int mn_job_files_add_file(struct mn_job_files *job_files, const char *path, const char **task_path,
                          struct mn_error *err) {
    if (mn_url_is_remote(path)) MN_TRY(mn_url_check(path, err));
    if (mn_url_is_remote(path) || mn_job_files_is_task_path(path)) {
        *task_path = lend(job_files, mn_copy_text(path));
        return MN_OK;
    }
    path = lend(job_files, mn_url_local_path(path));
    MN_TRY(mn_bundle_add(&job_files->bundle, path, MN_SHIP_FILE, err));
    const char *absolute = lend(job_files, mn_path_absolute(path, job_files->bundle.folder));
    *task_path = lend(job_files, mn_format(MN_SHIPPED_ROOT "%s", absolute));
    return MN_OK;
}

int mn_job_files_add_weights(struct mn_job_files *job_files, const char *paths,
                             const char **task_paths, struct mn_error *err) {
    if (mn_job_files_is_task_path(paths) || mn_url_is_remote(paths))
        return mn_job_files_add_file(job_files, paths, task_paths, err);
    struct mn_words words = split(job_files, paths, false);
    int code = MN_OK;
    for (size_t i = 0; code == MN_OK && i < words.count; i++) {
        const char *one;
        code = mn_job_files_add_file(job_files, words.items[i], &one, err);
        if (code == MN_OK)
            *task_paths = i ? lend(job_files, mn_format("%s,%s", *task_paths, one)) : one;
    }
    free(words.items);
    return code;
}

int mn_job_files_add_net(struct mn_job_files *job_files, const struct mn_net_spec *net,
                         struct mn_error *err) {
    /* Its relative paths start here, even in a job that was first submitted from elsewhere. */
    replace(&job_files->message->origin, mn_copy_text(job_files->bundle.folder));
    const char *ignored;
    MN_TRY(mn_job_files_add_file(job_files, mn_net_spec_path(net), &ignored, err));
    const Caffe__NetParameter *layers = mn_net_spec_net(net);
    for (size_t i = 0; i < layers->n_layer; i++) {
        const char *written = mn_layer_side_file(layers->layer[i]);
        const char *path = written ? lend(job_files, mn_net_file_path(net, written)) : NULL;
        /* One that is not here may lie beside the data, on the workers. */
        if (path && access(path, F_OK) == 0 &&
            mn_bundle_add(&job_files->bundle, path, MN_SHIP_FILE, err) != MN_OK)
            return mn_net_spec_blame(net, layers->layer[i], err);
    }
    return MN_OK;
}

int mn_job_files_ship(struct mn_job_files *job_files, const struct mn_remote *remote,
                      struct mn_error *err) {
    if (job_files->bundle.count == 0) return MN_OK;
    struct mn_artifact_client *line;
    MN_TRY(mn_dial_artifacts(remote->cluster_path, mn_artifacts_patience_ms(remote), &line, err));
    int code = mn_bundle_send(&job_files->bundle, line, err);
    mn_artifacts_hang_up(line);
    return code;
}
