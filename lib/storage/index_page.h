/* The names that a web server's page for a folder links to. Nothing here does I/O. */
#pragma once

#include "lib/storage/store.h"

/* A folder's URL as it was asked for, and the one that answered after any redirects. Behind a
 * proxy, a page's links may be written for either. */
struct mn_page_address {
    const char *asked, *answered;
};

/* Adds the name of what `link` points to, if that is below the folder. A folder's name ends with a
 * slash. A relative link is relative to `base`. */
void mn_index_add_link(const struct mn_page_address *address, const char *base, const char *link,
                       struct mn_listing *names);

/* Does so for each link of an HTML page. A name may be added more than once. */
void mn_index_add_page(const struct mn_page_address *address, const char *html,
                       struct mn_listing *names);
