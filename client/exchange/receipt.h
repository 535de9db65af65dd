/* Whether a rebuilt chunk has a contribution that was under way, in a job with its own data.
 *
 * Its tickets alone cannot say. A restarted scheduler may lease one twice, so a chunk that has them
 * all may have them from another task. But a rebuilt chunk keeps the version of the weights that it
 * was made from, and the lost server's answers tell which versions have the contribution. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct mn_round_receipt {
    bool was_sent;
    uint64_t absent_at;  /* no version up to this has it */
    uint64_t present_at; /* each from this on does; UINT64_MAX if none is known to */
};

enum mn_verdict { MN_LACKS_IT, MN_HAS_IT, MN_CANNOT_TELL };

static inline enum mn_verdict mn_receipt_judge(struct mn_round_receipt receipt,
                                               uint64_t rebuilt_version, bool has_all_tickets,
                                               bool may_share_tickets) {
    if (!receipt.was_sent || !has_all_tickets || rebuilt_version <= receipt.absent_at)
        return MN_LACKS_IT;
    return rebuilt_version >= receipt.present_at || !may_share_tickets ? MN_HAS_IT : MN_CANNOT_TELL;
}
