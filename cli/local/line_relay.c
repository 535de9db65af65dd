#include "cli/local/line_relay.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/memory.h"

enum { LINE_BYTES = 64 << 10, LAST_READS = 32 };

struct mn_line_relay mn_line_relay_open(int from, int to) {
    return (struct mn_line_relay){from, to, mn_alloc(LINE_BYTES, 1), 0};
}

static void show(struct mn_line_relay *relay, size_t bytes) {
    for (size_t done = 0; done < bytes;) {
        ssize_t count = write(relay->to, relay->line + done, bytes - done);
        if (count < 0 && errno != EINTR && errno != EAGAIN) break;
        if (count < 0) poll(&(struct pollfd){relay->to, POLLOUT, 0}, 1, -1);
        done += (size_t)MN_MAX(count, 0);
    }
    memmove(relay->line, relay->line + bytes, relay->bytes -= bytes);
}

bool mn_line_relay_read(struct mn_line_relay *relay) {
    ssize_t count = read(relay->from, relay->line + relay->bytes, LINE_BYTES - relay->bytes);
    if (count <= 0) return false;
    size_t whole = relay->bytes += (size_t)count;
    while (whole > 0 && relay->line[whole - 1] != '\n' && relay->line[whole - 1] != '\r') whole--;
    show(relay, whole == 0 && relay->bytes == LINE_BYTES ? LINE_BYTES : whole);
    return true;
}

void mn_line_relay_finish(struct mn_line_relay *relay) {
    for (int reads = 0; reads < LAST_READS && mn_line_relay_read(relay);) reads++;
    if (relay->bytes > 0) relay->line[relay->bytes++] = '\n';
    show(relay, relay->bytes);
}

void mn_line_relay_release(struct mn_line_relay *relay) {
    close(relay->from);
    free(relay->line);
}
