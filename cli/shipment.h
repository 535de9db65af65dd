/* The files of this machine that a cargo lists, until the vault has them. */
#pragma once

#include "cli/vault_line.h"

struct mn_shipment {
    Mn__Cargo *cargo;   /* whose list of files grows */
    const char *folder; /* the working directory */

    struct mn_shipment_item *items;
    size_t count;
};

enum mn_ship {
    MN_SHIP_FILE,
    MN_SHIP_TREE, /* a file or a folder */
    MN_SHIP_DATA, /* likewise, with a limit on its size */
};

/* Of a folder it leaves out .git, and what git ignores.
 * MN_ENOMEM means that it is over a limit, and nothing was added. */
int mn_shipment_add(struct mn_shipment *shipment, const char *path, enum mn_ship what,
                    struct mn_error *err);

/* Gives the cargo's new files their digests, and sends those that the vault lacks. */
int mn_shipment_send(struct mn_shipment *shipment, struct mn_vault_line *line,
                     struct mn_error *err);

void mn_shipment_release(struct mn_shipment *shipment);
