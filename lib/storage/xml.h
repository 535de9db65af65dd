/* The little of XML that the answers of S3 and WebDAV need, through Expat. */
#pragma once

#include <stdbool.h>

/* Calls `visit` at the end of each element, with its name less any prefix, and the text since the
 * last tag. Returns whether the document is well formed. */
typedef void mn_xml_visitor(void *context, const char *element, const char *text);
bool mn_xml_walk(const char *document, mn_xml_visitor *visit, void *context);

/* The text of the first element of that name, or NULL, as also when the document is cut short.
 * Free it. */
char *mn_xml_find(const char *document, const char *element);
