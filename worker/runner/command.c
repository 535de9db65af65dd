#include "worker/runner/command.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "lib/base/memory.h"
#include "lib/base/process.h"
#include "lib/base/text.h"
#include "worker/runner/frameworks.h"
#include "worker/runner/isolation/sandbox.h"
#include "worker/runner/isolation/view.h"

/* Below the range from which Linux numbers outgoing connections, any of which could otherwise take
 * the port before the task binds it. */
enum { FIRST_PORT = 20000, PORTS = 10000, TRIES = 200 };

/* On every interface, as frameworks bind. Nothing listens on it. */
static bool bind_port(int fd, bool is_ipv6, int port) {
    struct sockaddr_in four = {AF_INET, .sin_port = htons((uint16_t)port)};
    struct sockaddr_in6 six = {AF_INET6, .sin6_port = htons((uint16_t)port)};
    return (is_ipv6 ? bind(fd, (struct sockaddr *)&six, sizeof six)
                    : bind(fd, (struct sockaddr *)&four, sizeof four)) == 0;
}

int mn_command_reserve_address(const struct mn_cluster *cluster, struct mn_address_text *address,
                               int *holder, struct mn_error *err) {
    struct mn_address here;
    MN_TRY(mn_address_facing(&cluster->scheduler_address, &here, err));
    bool is_ipv6 = strchr(here.host, ':') != NULL;
    *holder = socket(is_ipv6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    for (int tries = 0; *holder >= 0 && tries < TRIES; tries++) {
        here.port = FIRST_PORT + (int)randombytes_uniform(PORTS);
        if (!bind_port(*holder, is_ipv6, here.port)) continue;
        *address = mn_address_text(&here);
        return MN_OK;
    }
    return mn_fail_errno(err, "cannot find a free port for the task");
}

static bool open_pipe(int *ours, int *theirs, bool do_we_read) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return false;
    *ours = ends[!do_we_read];
    *theirs = ends[do_we_read];
    return !do_we_read || fcntl(*ours, F_SETFL, O_NONBLOCK) == 0;
}

static int open_ends(const Mn__JobSpec *spec, struct mn_command *command, int theirs[4],
                     struct mn_error *err) {
    bool streams =
        spec->job_files->input_mode && strcmp(spec->job_files->input_mode, "stream") == 0;
    int pair[2] = {-1, -1};
    bool are_open =
        open_pipe(&command->output, &theirs[STDOUT_FILENO], true) &&
        open_pipe(&command->errors, &theirs[STDERR_FILENO], true) &&
        (!streams || open_pipe(&command->input, &theirs[STDIN_FILENO], false)) &&
        (!spec->is_builtin || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair) == 0);
    command->delivery = pair[0];
    theirs[MN_DELIVERY_FD] = pair[1];
    return are_open ? MN_OK : mn_fail_errno(err, "cannot make pipes for the task");
}

static void explain_missing(const char *program, struct mn_error *err) {
    bool is_here = access(program, F_OK) == 0, is_path = strchr(program, '/') != NULL;
    const char *cause =
        is_here && is_path ? "its interpreter or loader was not found"
        : is_here          ? "not found on the worker's PATH; put ./ before a file of the job"
        : is_path && *program != '/' ? "not found in the task's folder; ship it with --files"
        : is_path                    ? "not found on the worker"
                                     : "command not found on the worker's PATH";
    mn_error_set(err, MN_EIO, "cannot start %s: %s", program, cause);
}

static int launch(const struct mn_workspace *workspace, const struct mn_framework_setup *setup,
                  const int theirs[4], pid_t *pid, struct mn_error *err) {
    const Mn__JobSpec *spec = workspace->order->spec;
    bool is_group = spec->processes > 1, is_ours = spec->is_builtin || is_group;
    char *processes = mn_format("%" PRIu32, spec->processes);
    const char **arguments = NULL, **variables = NULL;
    size_t argument_count = 0, variable_count = 0;
    if (is_ours) MN_APPEND(arguments, argument_count, "monsoon");
    if (is_group) MN_APPEND(arguments, argument_count, "group");
    if (is_group) MN_APPEND(arguments, argument_count, processes);
    for (char **word = setup->command; *word; word++) MN_APPEND(arguments, argument_count, *word);
    MN_APPEND(arguments, argument_count, NULL);
    for (size_t i = 0; i < workspace->withheld_count; i++)
        MN_APPEND(variables, variable_count, workspace->withheld[i]);
    char *output = mn_format("MONSOON_OUTPUT=%s", workspace->output_folder);
    MN_APPEND(variables, variable_count, output);
    for (char **variable = setup->variables; *variable; variable++)
        MN_APPEND(variables, variable_count, *variable);
    if (workspace->staging.list_variable)
        MN_APPEND(variables, variable_count, workspace->staging.list_variable);
    MN_APPEND(variables, variable_count, NULL);

    struct mn_process_spec process = {is_ours ? NULL : arguments[0],
                                      arguments,
                                      variables,
                                      workspace->work_folder,
                                      .orphan_signal = SIGKILL,
                                      .descriptors = theirs,
                                      .descriptor_count = 4};
    int code = mn_sandbox_start(process, pid, err);
    if (code != MN_OK && errno == ENOENT && process.program) explain_missing(process.program, err);
    free(processes);
    free(output);
    free(variables);
    free(arguments);
    return code;
}

int mn_command_start(struct mn_workspace *workspace, const Mn__TaskOrder *order,
                     struct mn_command *command, struct mn_error *err) {
    struct mn_framework_setup setup = {0};
    int theirs[] = {-1, -1, -1, -1};
    int code = mn_framework_set_up(order, workspace->work_folder, &setup, err);
    if (code == MN_OK) code = open_ends(order->spec, command, theirs, err);
    if (code == MN_OK) mn_workspace_mark_start(workspace);
    if (code == MN_OK) code = launch(workspace, &setup, theirs, &command->pid, err);
    for (size_t i = 0; i < MN_COUNT(theirs); i++)
        if (theirs[i] >= 0) close(theirs[i]);
    mn_framework_setup_release(&setup);
    return code;
}
