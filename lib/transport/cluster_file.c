#include "lib/transport/cluster_file.h"

#include <assert.h>
#include <jansson.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zmq.h>

#include "lib/base/file.h"
#include "lib/base/memory.h"
#include "lib/base/text.h"

enum { FORMAT_VERSION = 1, KEY_LENGTH = 40, LIMIT_BYTES = 1 << 16 };
static const char format_name[] = "monsoon-cluster";
static const char *const holders[] = {
    [MN_RIGHTS_MEMBER] = "member", [MN_RIGHTS_TASK] = "task", [MN_RIGHTS_PERSON] = "person"};

static int make_pair(struct mn_key_pair *pair, struct mn_error *err) {
    if (zmq_curve_keypair(pair->public_key, pair->secret_key) == 0) return MN_OK;
    return mn_fail(err, MN_EIO, "cannot make keys: this ZeroMQ was built without CURVE");
}

int mn_cluster_make_keys(struct mn_cluster *cluster, struct mn_error *err) {
    MN_TRY(make_pair(&cluster->scheduler, err));
    MN_TRY(make_pair(&cluster->member, err));
    cluster->own = cluster->member;
    return MN_OK;
}

int mn_cluster_make_token(struct mn_cluster *cluster, struct mn_error *err) {
    uint8_t token[32];
    if (getrandom(token, sizeof token, 0) != sizeof token)
        return mn_fail_errno(err, "cannot make a token");
    zmq_z85_encode(cluster->tensor_token, token, sizeof token);
    return MN_OK;
}

bool mn_is_key(const char *text) {
    uint8_t binary[32];
    return text && strlen(text) == KEY_LENGTH && zmq_z85_decode(binary, text);
}

static void derive(const char *key, const char purpose[8], uint64_t number, uint8_t out[32]) {
    uint8_t secret[32] = {0};
    zmq_z85_decode(secret, key);
    crypto_kdf_derive_from_key(out, 32, number, purpose, secret);
}

struct mn_cluster mn_cluster_for_job(const struct mn_cluster *cluster, uint64_t job) {
    assert(cluster->rights == MN_RIGHTS_MEMBER);
    struct mn_cluster tasks = *cluster;
    uint8_t secret[32], public[32], token[32];
    derive(cluster->own.secret_key, "job keys", job, secret);
    crypto_scalarmult_base(public, secret);
    zmq_z85_encode(tasks.own.secret_key, secret, sizeof secret);
    zmq_z85_encode(tasks.own.public_key, public, sizeof public);
    if (*cluster->tensor_token) {
        derive(cluster->tensor_token, "jobtoken", job, token);
        zmq_z85_encode(tasks.tensor_token, token, sizeof token);
    }
    tasks.rights = MN_RIGHTS_TASK;
    tasks.job = job;
    sodium_memzero(tasks.scheduler.secret_key, sizeof tasks.scheduler.secret_key);
    sodium_memzero(tasks.member.secret_key, sizeof tasks.member.secret_key);
    return tasks;
}

int mn_cluster_for_person(const struct mn_cluster *cluster, struct mn_cluster *out,
                          struct mn_error *err) {
    *out = (struct mn_cluster){cluster->scheduler_address, .rights = MN_RIGHTS_PERSON};
    memcpy(out->scheduler.public_key, cluster->scheduler.public_key, KEY_LENGTH + 1);
    return make_pair(&out->own, err);
}

uint64_t mn_cluster_secret_number(const struct mn_cluster *cluster) {
    uint8_t bytes[32];
    uint64_t number;
    derive(cluster->own.secret_key, "monsoon1", 2, bytes);
    memcpy(&number, bytes, sizeof number);
    return number;
}

int mn_cluster_locate(const char *flag, char **path, struct mn_error *err) {
    const char *named = flag ? flag : getenv("MONSOON_CLUSTER");
    if (named && *named) {
        struct stat status;
        bool is_folder = stat(named, &status) == 0 && S_ISDIR(status.st_mode);
        *path = mn_format("%s%s", named, is_folder ? "/cluster.json" : "");
        return MN_OK;
    }
    const char *config = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    *path = config && *config ? mn_format("%s/monsoon/cluster.json", config)
                              : mn_format("%s/.config/monsoon/cluster.json", home ? home : "");
    if (access(*path, F_OK) == 0) return MN_OK;
    mn_error_set(err, MN_EUSAGE,
                 "no cluster: give --cluster FILE, set MONSOON_CLUSTER or create %s", *path);
    free(*path);
    *path = NULL;
    return MN_EUSAGE;
}

static int copy_key(const json_t *root, const char *field, char *key, struct mn_error *err) {
    const char *text = json_string_value(json_object_get(root, field));
    if (!mn_is_key(text))
        return mn_fail(err, MN_EINVAL, "\"%s\" is not a key of %d characters", field, KEY_LENGTH);
    memcpy(key, text, KEY_LENGTH + 1);
    return MN_OK;
}

static int read_holder(const json_t *root, enum mn_rights *rights, struct mn_error *err) {
    const json_t *field = json_object_get(root, "holder");
    const char *holder = field ? json_string_value(field) : holders[MN_RIGHTS_MEMBER];
    for (*rights = 0; holder && *rights < MN_COUNT(holders); ++*rights)
        if (strcmp(holder, holders[*rights]) == 0) return MN_OK;
    return mn_fail(err, MN_EINVAL, "\"holder\" is not member, task or person");
}

static int read_fields(const json_t *root, struct mn_cluster *out, struct mn_error *err) {
    const char *format = json_string_value(json_object_get(root, "format"));
    if (!format || strcmp(format, format_name) != 0)
        return mn_fail(err, MN_EINVAL,
                       "not a cluster file; the scheduler writes one in its --state");
    long long version = json_integer_value(json_object_get(root, "version"));
    if (version != FORMAT_VERSION)
        return mn_fail(err, MN_EINVAL, "format version %lld, but this monsoon reads version %d",
                       version, FORMAT_VERSION);
    const char *address = json_string_value(json_object_get(root, "scheduler"));
    MN_TRY(mn_address_parse(address ? address : "", &out->scheduler_address, err));
    MN_TRY(copy_key(root, "scheduler_public_key", out->scheduler.public_key, err));
    if (json_object_get(root, "scheduler_secret_key"))
        MN_TRY(copy_key(root, "scheduler_secret_key", out->scheduler.secret_key, err));
    if (json_object_get(root, "tensor_token"))
        MN_TRY(copy_key(root, "tensor_token", out->tensor_token, err));
    MN_TRY(copy_key(root, "public_key", out->own.public_key, err));
    MN_TRY(copy_key(root, "secret_key", out->own.secret_key, err));
    MN_TRY(read_holder(root, &out->rights, err));
    if (out->rights == MN_RIGHTS_MEMBER) out->member = out->own;
    if (out->rights != MN_RIGHTS_TASK) return MN_OK;
    out->job = (uint64_t)json_integer_value(json_object_get(root, "job"));
    return copy_key(root, "server_public_key", out->member.public_key, err);
}

int mn_cluster_read(const char *path, struct mn_cluster *out, struct mn_error *err) {
    *out = (struct mn_cluster){0};
    char *text;
    size_t bytes;
    MN_TRY(mn_file_read(path, LIMIT_BYTES, &text, &bytes, err));
    size_t mark_bytes = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    json_error_t problem;
    json_t *root = json_loadb(text + mark_bytes, bytes - mark_bytes, 0, &problem);
    free(text);
    /* jansson's own message would quote the file, keys and all. */
    if (!root)
        return mn_fail(err, MN_EINVAL, "%s:%d:%d: not a cluster file: invalid JSON", path,
                       problem.line, problem.column);
    int code = read_fields(root, out, err);
    json_decref(root);
    if (code != MN_OK) return mn_error_prefix(err, "%s", path);
    /* Links stay unresolved: Kubernetes renews a Secret by pointing one elsewhere. */
    char *here = *path == '/' ? NULL : getcwd(NULL, 0);
    snprintf(out->path, sizeof out->path, "%s%s%s", here ? here : "", here ? "/" : "", path);
    free(here);
    return MN_OK;
}

bool mn_cluster_follow(struct mn_cluster *cluster) {
    struct stat status;
    struct mn_cluster latest;
    struct mn_error ignored;
    if (!*cluster->path) return false;
    mn_refresh_folder_of(cluster->path);
    if (stat(cluster->path, &status) != 0 || !S_ISREG(status.st_mode) ||
        mn_cluster_read(cluster->path, &latest, &ignored) != MN_OK ||
        strcmp(latest.scheduler.public_key, cluster->scheduler.public_key) != 0)
        return false;
    struct mn_address before = cluster->scheduler_address, now = latest.scheduler_address;
    cluster->scheduler_address = now;
    return now.port != before.port || strcmp(now.host, before.host) != 0;
}

int mn_private_json_write(const char *path, json_t *root, struct mn_error *err) {
    /* A scheduler writes its files at each start, which must work on a full disk too. */
    struct stat info;
    bool is_private =
        lstat(path, &info) == 0 && info.st_mode == (S_IFREG | 0600) && info.st_uid == geteuid();
    json_t *present = is_private ? json_load_file(path, 0, NULL) : NULL;
    bool is_same = json_equal(present, root);
    json_decref(present);
    if (is_same) {
        json_decref(root);
        return MN_OK;
    }
    struct mn_output output;
    int code = mn_output_open(&output, path, 0600, err);
    if (code == MN_OK) {
        json_dumpf(root, output.stream, JSON_INDENT(2));
        fputc('\n', output.stream);
        code = mn_output_commit(&output, err);
    }
    json_decref(root);
    return code;
}

int mn_cluster_write(const char *path, const struct mn_cluster *cluster, struct mn_error *err) {
    const char *secret = cluster->scheduler.secret_key;
    json_t *root = json_pack(
        "{ss si ss ss ss ss* ss* ss ss ss*}", "format", format_name, "version", FORMAT_VERSION,
        "holder", holders[cluster->rights], "scheduler",
        mn_address_text(&cluster->scheduler_address).text, "scheduler_public_key",
        cluster->scheduler.public_key, "scheduler_secret_key", *secret ? secret : NULL,
        "server_public_key", cluster->rights == MN_RIGHTS_TASK ? cluster->member.public_key : NULL,
        "public_key", cluster->own.public_key, "secret_key", cluster->own.secret_key,
        "tensor_token", *cluster->tensor_token ? cluster->tensor_token : NULL);
    if (!root) return mn_fail(err, MN_EINVAL, "cannot write %s: the address is not UTF-8", path);
    if (cluster->job) json_object_set_new(root, "job", json_integer((json_int_t)cluster->job));
    return mn_private_json_write(path, root, err);
}
