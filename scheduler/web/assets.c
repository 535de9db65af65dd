#include "scheduler/web/assets.h"

#include <string.h>

#include "lib/base/memory.h"

#define SCRIPT "text/javascript; charset=utf-8"
#define ASSETS(X)                                                                                  \
    X(page, "/", MN_ASSETS "/index.html", "text/html; charset=utf-8")                              \
    X(style, "/assets/style.css", MN_ASSETS "/style.css", "text/css; charset=utf-8")               \
    X(icon, "/assets/icon.svg", MN_ASSETS "/icon.svg", "image/svg+xml")                            \
    X(app, "/assets/app.js", MN_ASSETS "/app.js", SCRIPT)                                          \
    X(api, "/assets/api.js", MN_ASSETS "/api.js", SCRIPT)                                          \
    X(dom, "/assets/dom.js", MN_ASSETS "/dom.js", SCRIPT)                                          \
    X(format, "/assets/format.js", MN_ASSETS "/format.js", SCRIPT)                                 \
    X(cluster, "/assets/cluster.js", MN_ASSETS "/cluster.js", SCRIPT)                              \
    X(jobs, "/assets/jobs.js", MN_ASSETS "/jobs.js", SCRIPT)                                       \
    X(job, "/assets/job.js", MN_ASSETS "/job.js", SCRIPT)                                          \
    X(charts, "/assets/charts.js", MN_ASSETS "/charts.js", SCRIPT)                                 \
    X(log, "/assets/log.js", MN_ASSETS "/log.js", SCRIPT)                                          \
    X(library, "/assets/chart.min.js", MN_CHART_JS, SCRIPT)

#define EMBED(name, path, file, type)                                                              \
    __asm__(".pushsection .rodata\n"                                                               \
            "mn_asset_" #name ": .incbin \"" file "\"\n"                                           \
            "mn_asset_" #name "_end:\n"                                                            \
            ".popsection");                                                                        \
    __attribute__((visibility("hidden"))) extern const char mn_asset_##name[],                     \
        mn_asset_##name##_end[];
ASSETS(EMBED)

#define LIST(name, path, file, type) {path, type, mn_asset_##name, mn_asset_##name##_end},
static const struct mn_asset assets[] = {ASSETS(LIST)};

const struct mn_asset *mn_asset_at(const char *path) {
    for (size_t i = 0; i < MN_COUNT(assets); i++)
        if (strcmp(assets[i].path, path) == 0) return &assets[i];
    return NULL;
}
