#include "double.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

struct held {
    struct handle handle;
    struct held *next;
};

static int file = -1;
static uint64_t file_size, used_bytes;
static struct held *held;

uint64_t device_capacity(void)
{
    return setting("CUDA_DOUBLE_MEMORY", (uint64_t)16 << 30);
}

static char *map(int fd, const struct handle *handle)
{
    char *base = mmap(NULL, HEADER + handle->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)handle->offset);
    if (base == MAP_FAILED)
        return NULL;
    madvise(base, HEADER + handle->size, MADV_DONTFORK);
    return base + HEADER;
}

void backing_close(char *bytes, size_t size)
{
    munmap(bytes - HEADER, HEADER + size);
}

static struct flock lock_of(const struct handle *handle, short type)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)handle->offset, .l_len = 1};
}

bool backing_is_imported(const struct handle *handle)
{
    struct flock lock = lock_of(handle, F_WRLCK);
    return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static void release(const struct handle *handle)
{
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)handle->offset,
              (off_t)round_up(HEADER + handle->size, HEADER));
    used_bytes -= handle->size;
}

uint64_t backing_held_bytes(void)
{
    uint64_t bytes = 0;
    for (struct held **link = &held, *item; (item = *link) != NULL;) {
        if (backing_is_imported(&item->handle)) {
            bytes += item->handle.size;
            link = &item->next;
        } else {
            release(&item->handle);
            *link = item->next;
            free(item);
        }
    }
    return bytes;
}

uint64_t backing_free_bytes(void)
{
    backing_held_bytes();
    return device_capacity() > used_bytes ? device_capacity() - used_bytes : 0;
}

char *backing_create(size_t size, struct handle *handle)
{
    if (file < 0)
        file = memfd_create("cuda-double", MFD_CLOEXEC);
    *handle = (struct handle){.offset = file_size, .size = size, .pid = getpid(), .fd = file};
    uint64_t end = round_up(file_size + HEADER + size, HEADER);
    if (size > backing_free_bytes() || getentropy(&handle->key, sizeof handle->key) < 0 ||
        ftruncate(file, (off_t)end) < 0)
        return NULL;
    char *bytes = map(file, handle);
    if (!bytes)
        return NULL;
    file_size = end;
    used_bytes += size;
    header_of(bytes)->key = handle->key;
    return bytes;
}

/* The mapping keeps the open file, and so its lock, until munmap or the process's end. */
char *backing_open(const struct handle *handle)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct flock lock = lock_of(handle, F_RDLCK);
    uint64_t key = 0;
    bool is_it = pread(fd, &key, sizeof key, (off_t)handle->offset) == sizeof key && key == handle->key;
    char *bytes = is_it && fcntl(fd, F_OFD_SETLK, &lock) == 0 ? map(fd, handle) : NULL;
    close(fd);
    if (!bytes || !header_of(bytes)->is_freed)
        return bytes;
    backing_close(bytes, handle->size);
    return NULL;
}

/* An importer goes on seeing the old bytes. */
void backing_free(char *bytes, const struct handle *handle)
{
    header_of(bytes)->is_freed = true;
    backing_close(bytes, handle->size);
    struct held *item = new_object(sizeof *item);
    item->handle = *handle;
    LL_PREPEND(held, item);
    backing_held_bytes();
}
