#include "cli/local/torchrun.h"

#include <netinet/in.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/socket.h>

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
