#include "lib/node/key_files.h"

#include <dirent.h>
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

/* One symbolic link for each, so that commands which run at once lose none of one another's. */
#define FOLDER "%s/.config/monsoon/key-files"

void mn_key_files_visit(const char *home, void (*visit)(void *context, const char *path),
                        void *context) {
    struct mn_path folder = mn_path(FOLDER, home);
    DIR *listing = opendir(folder.text);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (entry->d_name[0] == '.') continue;
        struct mn_path link = mn_path("%s/%s", folder.text, entry->d_name);
        char *path = realpath(link.text, NULL);
        if (path && visit) visit(context, path);
        if (!path && !visit && errno == ENOENT) unlink(link.text);
        free(path);
    }
    if (listing) closedir(listing);
}

void mn_key_files_note(const char *path) {
    const char *home = getenv("HOME");
    const struct passwd *user = home && *home ? NULL : getpwuid(geteuid());
    if (user) home = user->pw_dir;
    struct stat info;
    char *real = realpath(path, NULL);
    if (home && real && stat(real, &info) == 0) {
        mn_key_files_visit(home, NULL, NULL);
        struct mn_path link =
            mn_path(FOLDER "/%ju-%ju", home, (uintmax_t)info.st_dev, (uintmax_t)info.st_ino);
        unlink(link.text);
        if (mn_make_folder_of(link.text, &(struct mn_error){0}) != MN_OK ||
            symlink(real, link.text) != 0)
            mn_log("Cannot make %s, so tasks on this host may be able to read %s", link.text, path);
    }
    free(real);
}
