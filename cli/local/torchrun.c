#include "cli/local/torchrun.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "lib/base/text.h"

int mn_torchrun_reserve_port(int *fd, int *port, struct mn_error *err) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t bytes = sizeof address;
    *fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*fd < 0 || bind(*fd, (struct sockaddr *)&address, bytes) != 0 ||
        setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        getsockname(*fd, (struct sockaddr *)&address, &bytes) != 0)
        return mn_fail_errno(err, "cannot reserve a port on loopback");
    *port = ntohs(address.sin_port);
    return MN_OK;
}

void mn_torchrun_set_variables(const char *rank, const char *workers, const char *port) {
    setenv("MASTER_ADDR", "127.0.0.1", false);
    setenv("MASTER_PORT", port, false);
    setenv("GLOO_SOCKET_IFNAME", "lo", false);
    setenv("RANK", rank, true);
    setenv("WORLD_SIZE", workers, true);
    /* Scripts pick a GPU by LOCAL_RANK, so a task that sees only its own is a node of its own. */
    const char *gpus = getenv("CUDA_VISIBLE_DEVICES");
    bool is_node = gpus && *gpus;
    setenv("LOCAL_RANK", is_node ? "0" : rank, true);
    setenv("LOCAL_WORLD_SIZE", is_node ? "1" : workers, true);
    setenv("GROUP_RANK", is_node ? rank : "0", true);
    /* Lightning looks for this, and monsoon.torch knows by it that the others are ours. */
    setenv("TORCHELASTIC_RUN_ID", "monsoon", true);
}

void mn_torchrun_add_member(uint32_t member, uint32_t members, bool has_gpu,
                            struct mn_words *variables) {
    const char *id = getenv("TORCHELASTIC_RUN_ID"), *rank_text = getenv("RANK");
    const char *world_text = getenv("WORLD_SIZE");
    int64_t rank, world;
    if (!id || strcmp(id, "monsoon") != 0 || !rank_text || !mn_parse_integer(rank_text, &rank) ||
        !world_text || !mn_parse_integer(world_text, &world))
        return;
    rank = rank * members + member;
    world *= members;
    mn_words_format(variables, "RANK=%" PRId64, rank);
    mn_words_format(variables, "WORLD_SIZE=%" PRId64, world);
    mn_words_format(variables, "LOCAL_RANK=%" PRId64, has_gpu ? 0 : rank);
    mn_words_format(variables, "LOCAL_WORLD_SIZE=%" PRId64, has_gpu ? 1 : world);
    mn_words_format(variables, "GROUP_RANK=%" PRId64, has_gpu ? rank : 0);
}
