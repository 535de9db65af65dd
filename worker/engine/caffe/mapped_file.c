#include "worker/engine/caffe/mapped_file.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/base/file.h"

static bool map(const char *path, struct mn_mapped_file *file) {
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode)) return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    void *data = MAP_FAILED;
    if (fstat(fd, &info) == 0)
        data = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_SHARED, fd, 0);
    close(fd);
    if (data == MAP_FAILED) return false;
    *file = (struct mn_mapped_file){{data, (size_t)info.st_size}, true};
    return true;
}

int mn_mapped_file_open(const char *path, struct mn_mapped_file *file, struct mn_error *err) {
    *file = (struct mn_mapped_file){0};
    if (map(path, file)) return MN_OK;
    char *data;
    MN_TRY(mn_file_read(path, INT32_MAX, &data, &file->bytes.size, err));
    file->bytes.data = (const uint8_t *)data;
    return MN_OK;
}

void mn_mapped_file_close(struct mn_mapped_file *file) {
    if (file->is_mapped)
        munmap((void *)file->bytes.data, file->bytes.size);
    else
        free((void *)file->bytes.data);
    *file = (struct mn_mapped_file){0};
}
