/* What Slurm's variables say of this process's place. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "lib/transport/address.h"

struct mn_allocation {
    int64_t job;
    bool is_step; /* srun started us; the rest is set only then */
    uint32_t rank, ranks, nodes;
    uint32_t local_rank, local_ranks; /* on this node */
    uint32_t cores;
};

/* Fails outside an allocation. */
int mn_allocation_read(struct mn_allocation *out, struct mn_error *err);

/* CUDA_VISIBLE_DEVICES for this rank's task, or NULL if Slurm's is right already. Free it. */
char *mn_allocation_deal_gpus(const struct mn_allocation *allocation);

/* A free port, at an address of this node that the other nodes reach. `interface` may be NULL. */
int mn_allocation_choose_address(const struct mn_allocation *allocation, const char *interface,
                                 struct mn_address *out, struct mn_error *err);
