#include "lib/node/key_files.h"

#include <dirent.h>
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

/* One symbolic link for each, so that commands which run at once lose none of one another's. */
#define FOLDER "%s/.config/monsoon/key-files"

/* With no `visit`, it drops those whose files are gone. */
static void visit_links(const char *home, void (*visit)(void *context, const char *path),
                        void *context) {
    char *folder = mn_format(FOLDER, home);
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (entry->d_name[0] == '.') continue;
        char *link = mn_format("%s/%s", folder, entry->d_name), *path = realpath(link, NULL);
        if (path && visit) visit(context, path);
        if (!path && !visit && errno == ENOENT) unlink(link);
        free(path);
        free(link);
    }
    if (listing) closedir(listing);
    free(folder);
}

void mn_key_files_visit(const char *home, void (*visit)(void *context, const char *path),
                        void *context) {
    visit_links(home, visit, context);
}

void mn_key_files_note(const char *path) {
    const char *home = getenv("HOME");
    const struct passwd *user = home && *home ? NULL : getpwuid(geteuid());
    if (user) home = user->pw_dir;
    struct stat info;
    char *real = realpath(path, NULL);
    if (home && real && stat(real, &info) == 0) {
        visit_links(home, NULL, NULL);
        char *link =
            mn_format(FOLDER "/%ju-%ju", home, (uintmax_t)info.st_dev, (uintmax_t)info.st_ino);
        unlink(link);
        if (mn_make_folder_of(link, &(struct mn_error){0}) != MN_OK || symlink(real, link) != 0)
            mn_log("Cannot make %s, so tasks on this host may be able to read %s", link, path);
        free(link);
    }
    free(real);
}
