/* A person's keys are made here, and the scheduler learns only the public one. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/jobs/job_status.h"
#include "cli/jobs/remote.h"
#include "lib/base/text.h"
#include "lib/node/key_files.h"

static json_t *person_json(const Mn__Person *person) {
    return json_pack("{so ss sb so so so}", "name", mn_json_text(person->name), "state",
                     person->public_key ? "valid" : "revoked", "read_only", person->is_read_only,
                     "reads", mn_json_text(person->reads), "issued_ms",
                     mn_json_time_ms(person->issued_ms), "revoked_ms",
                     mn_json_time_ms(person->revoked_ms));
}

static int list(struct mn_remote *remote, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(LIST_PEOPLE, list_people, true), &response, err));
    json_t *array = remote->as_json ? json_array() : NULL;
    if (!array) mn_print_line("%-20s  %-16s  %-16s  %s", "NAME", "ISSUED", "REVOKED", "MAY");
    for (size_t i = 0; i < response->people->n_people; i++) {
        const Mn__Person *person = response->people->people[i];
        if (array)
            json_array_append_new(array, person_json(person));
        else
            mn_print_line("%-20s  %-16s  %-16s  %s%s", person->name,
                          mn_time_text(person->issued_ms).text,
                          mn_time_text(person->revoked_ms).text,
                          !person->is_read_only ? "submit"
                          : person->reads       ? "read the jobs of "
                                                : "read all jobs",
                          person->reads ? person->reads : "");
    }
    if (array) mn_print_json(array);
    return MN_OK;
}

/* The flags of `issue`. */
struct terms {
    const char *output, *user;
    bool is_read_only;
};

static int issue(struct mn_remote *remote, const char *name, const char *path,
                 const struct terms *terms, struct mn_error *err) {
    if (access(path, F_OK) == 0)
        return mn_fail(err, MN_EINVAL, "%s exists; give another --output", path);
    struct mn_cluster theirs;
    MN_TRY(mn_cluster_for_person(&remote->cluster, &theirs, err));
    /* The file comes first, so that no key is admitted that nobody holds. */
    MN_TRY(mn_cluster_write(path, &theirs, err));
    mn_key_files_note(path);
    const Mn__Response *response;
    Mn__Person person = {MN_MESSAGE(person),
                         .name = (char *)name,
                         .public_key = theirs.own.public_key,
                         .has_is_read_only = terms->is_read_only,
                         .is_read_only = terms->is_read_only,
                         .reads = (char *)terms->user};
    if (mn_remote_ask(remote, MN_REQUEST(ADMIT, admit, &person), &response, err) != MN_OK) {
        unlink(path);
        return err->code;
    }
    if (remote->as_json)
        mn_print_json(json_pack("{so so}", "name", mn_json_text(name), "file", mn_json_text(path)));
    else if (terms->is_read_only)
        mn_print_line("%s reads the models of %s%s, and can change nothing", path,
                      terms->user ? terms->user : "all jobs", terms->user ? "'s jobs" : "");
    else
        mn_print_line("Give %s to %s, to keep as ~/.config/monsoon/cluster.json", path, name);
    return MN_OK;
}

static int revoke_person(struct mn_remote *remote, const char *name, struct mn_error *err) {
    const Mn__Response *response;
    MN_TRY(mn_remote_ask(remote, MN_REQUEST(REVOKE, revoke, (char *)name), &response, err));
    if (remote->as_json)
        mn_print_json(json_pack("{so ss}", "name", mn_json_text(name), "state", "revoked"));
    else
        mn_print_line(
            "The credential of %s is revoked. Their jobs go on: see `monsoon jobs --user %s`", name,
            name);
    return MN_OK;
}

static int run(struct mn_remote *remote, const struct mn_usage *usage, const struct terms *terms,
               struct mn_error *err) {
    const struct mn_words *words = usage->positional;
    const char *verb = words->count ? words->items[0] : "list";
    bool lists = strcmp(verb, "list") == 0 && words->count <= 1,
         issues = strcmp(verb, "issue") == 0;
    if (!(lists || (words->count == 2 && (issues || strcmp(verb, "revoke") == 0))) ||
        ((terms->output || terms->is_read_only) && !issues))
        return mn_fail(err, MN_EUSAGE, "usage: monsoon credentials %s", usage->synopsis);
    if (terms->user && !terms->is_read_only)
        return mn_fail(err, MN_EUSAGE, "--user is for `issue --read-only`");
    MN_TRY(mn_remote_open(remote, err));
    if (lists) return list(remote, err);
    const char *name = words->items[1];
    if (!issues) return revoke_person(remote, name, err);
    if (strchr(name, '/')) return mn_fail(err, MN_EUSAGE, "\"%s\" cannot name a person", name);
    char *path = terms->output ? mn_copy_text(terms->output) : mn_format("%s.json", name);
    int code = issue(remote, name, path, terms, err);
    free(path);
    return code;
}

int mn_command_credentials(int argc, char **argv, struct mn_error *err) {
    struct mn_remote remote = {0};
    struct terms terms = {0};
    const struct mn_flag flags[] = {
        MN_REMOTE_FLAGS(remote),
        {"output", "FILE", "Where `issue` writes the credential (default: NAME.json)",
         .text = &terms.output},
        {"read-only", NULL, "Issue one that can only read jobs' models, as for serving",
         .present = &terms.is_read_only},
        {"user", "NAME", "With --read-only: only this user's jobs (default: all)",
         .text = &terms.user},
        MN_JSON_FLAG(remote),
        {0}};
    const struct mn_usage usage = {
        .command = "credentials",
        .synopsis = "[list | issue NAME [--output FILE] | revoke NAME] [FLAGS]",
        .actions = (const char *[]){"list", "issue", "revoke", NULL},
        .about =
            "For the operator. A credential is a cluster file with which one person can submit "
            "jobs and manage\nthose, but not run a node.",
        .example = "monsoon credentials issue analyst --cluster cluster.json",
        .flags = flags,
        .positional = &remote.words};
    int code = mn_flags_parse(&usage, argc, argv, err);
    if (code == MN_OK) code = run(&remote, &usage, &terms, err);
    mn_remote_close(&remote);
    return code;
}
