#include "lib/storage/xml.h"

#include <expat.h>
#include <stdlib.h>
#include <string.h>

#include "lib/base/memory.h"
#include "lib/base/text.h"

struct walk {
    mn_xml_visitor *visit;
    void *context;
    char text[8192]; /* the longest is a key of 1,024 bytes, escaped */
    size_t bytes;
};

static void on_start(void *context, const char *element, const char **attributes) {
    (void)element, (void)attributes;
    ((struct walk *)context)->bytes = 0;
}

static void on_text(void *context, const char *text, int bytes) {
    struct walk *walk = context;
    size_t kept = MN_MIN((size_t)bytes, sizeof walk->text - 1 - walk->bytes);
    memcpy(walk->text + walk->bytes, text, kept);
    walk->bytes += kept;
}

static void on_end(void *context, const char *element) {
    struct walk *walk = context;
    walk->text[walk->bytes] = '\0';
    const char *colon = strchr(element, ':');
    walk->visit(walk->context, colon ? colon + 1 : element, walk->text);
    walk->bytes = 0;
}

bool mn_xml_walk(const char *document, mn_xml_visitor *visit, void *context) {
    struct walk walk = {.visit = visit, .context = context};
    XML_Parser parser = XML_ParserCreate(NULL);
    if (!parser) return false;
    XML_SetUserData(parser, &walk);
    XML_SetElementHandler(parser, on_start, on_end);
    XML_SetCharacterDataHandler(parser, on_text);
    document += strspn(document, " \t\r\n"); /* sent to keep a slow request's connection open */
    bool is_sound = XML_Parse(parser, document, (int)strlen(document), true) == XML_STATUS_OK;
    XML_ParserFree(parser);
    return is_sound;
}

struct search {
    const char *element;
    char *text;
};

static void keep_first(void *context, const char *element, const char *text) {
    struct search *search = context;
    if (!search->text && strcmp(element, search->element) == 0) search->text = mn_copy_text(text);
}

char *mn_xml_find(const char *document, const char *element) {
    struct search search = {element, NULL};
    if (mn_xml_walk(document, keep_first, &search)) return search.text;
    free(search.text);
    return NULL;
}
