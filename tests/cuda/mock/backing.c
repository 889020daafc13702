/*
 * The storage behind device memory. Each allocation is a range of one memfd per process. An importer opens that file
 * through /proc, maps the range and takes a read lock on it. The lock tells the exporter that the range is imported,
 * and the kernel drops it if the importer dies.
 */
#include "mock.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

/* An allocation that has been freed, but whose storage an importer may still have open. */
struct freed_range {
    struct handle handle;
    struct freed_range *next;
};

static int file = -1;
static uint64_t file_size, used_bytes;
static struct freed_range *freed_ranges;

uint64_t device_capacity(void)
{
    return env_number("CUDA_DOUBLE_MEMORY", (uint64_t)80 << 30);
}

static uint32_t pid_namespace(void)
{
    struct stat status;
    return stat("/proc/self/ns/pid", &status) == 0 ? (uint32_t)status.st_ino : 0;
}

bool backing_is_ours(const struct handle *handle)
{
    return handle->pid == getpid() && handle->pid_namespace == pid_namespace();
}

static char *map_range(int fd, const struct handle *handle)
{
    char *base = mmap(NULL, HEADER_SIZE + handle->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)handle->offset);
    if (base == MAP_FAILED)
        return NULL;
    madvise(base, HEADER_SIZE + handle->size, MADV_DONTFORK);
    return base + HEADER_SIZE;
}

void backing_close(char *bytes, size_t size)
{
    munmap(bytes - HEADER_SIZE, HEADER_SIZE + size);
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

static void release_range(const struct handle *handle)
{
    fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)handle->offset,
              (off_t)round_up(HEADER_SIZE + handle->size, HEADER_SIZE));
    used_bytes -= handle->size;
}

uint64_t backing_reclaim(void)
{
    uint64_t bytes = 0;
    for (struct freed_range **link = &freed_ranges, *item; (item = *link) != NULL;) {
        if (backing_is_imported(&item->handle)) {
            bytes += item->handle.size;
            link = &item->next;
        } else {
            release_range(&item->handle);
            *link = item->next;
            free(item);
        }
    }
    return bytes;
}

uint64_t backing_free_bytes(void)
{
    backing_reclaim();
    return device_capacity() > used_bytes ? device_capacity() - used_bytes : 0;
}

char *backing_create(size_t size, struct handle *handle)
{
    /* framework/verify recognises this name, and leaves the mock's mappings out of its leak check. */
    if (file < 0)
        file = memfd_create("cuda-mock", MFD_CLOEXEC);
    *handle = (struct handle){.offset = file_size, .size = size, .pid = getpid(), .fd = file};
    handle->pid_namespace = pid_namespace();
    uint64_t end = round_up(file_size + HEADER_SIZE + size, HEADER_SIZE);
    if (size > backing_free_bytes() || getentropy(&handle->key, sizeof handle->key) < 0 ||
        ftruncate(file, (off_t)end) < 0)
        return NULL;
    char *bytes = map_range(file, handle);
    if (!bytes)
        return NULL;
    file_size = end;
    used_bytes += size;
    header_of(bytes)->key = handle->key;
    return bytes;
}

/* The lock belongs to the open file, which the mapping keeps alive. So it lasts until munmap or process exit. */
char *backing_open(const struct handle *handle)
{
    if (handle->pid_namespace != pid_namespace())
        return NULL;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct flock lock = lock_of(handle, F_RDLCK);
    uint64_t key = 0;
    bool key_matches = pread(fd, &key, sizeof key, (off_t)handle->offset) == sizeof key && key == handle->key;
    char *bytes = key_matches && fcntl(fd, F_OFD_SETLK, &lock) == 0 ? map_range(fd, handle) : NULL;
    close(fd);
    if (!bytes || !header_of(bytes)->is_freed)
        return bytes;
    backing_close(bytes, handle->size);
    return NULL;
}

/* It is an open file of its own, whose position is the allocation's offset, and which holds an importer's lock. */
int backing_descriptor(const struct handle *handle)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    struct flock lock = lock_of(handle, F_RDLCK);
    uint64_t key = 0;
    if (fd < 0 || (fcntl(fd, F_OFD_SETLK, &lock) == 0 && lseek(fd, (off_t)handle->offset, SEEK_SET) >= 0 &&
                   pread(fd, &key, sizeof key, (off_t)handle->offset) == sizeof key && key == handle->key))
        return fd;
    close(fd);
    return -1;
}

char *backing_open_descriptor(int fd, struct handle *handle)
{
    struct header header;
    const off_t offset = lseek(fd, 0, SEEK_CUR);
    if (offset < 0 || pread(fd, &header, sizeof header, offset) != sizeof header || header.key == 0 ||
        header.handle.key != header.key)
        return NULL;
    *handle = header.handle;
    return map_range(fd, handle);
}

/* The storage is released only after the last importer has closed it. Until then, importers see the old bytes. */
void backing_free(char *bytes, const struct handle *handle)
{
    header_of(bytes)->is_freed = true;
    backing_close(bytes, handle->size);
    struct freed_range *item = new_object(sizeof *item);
    item->handle = *handle;
    LL_PREPEND(freed_ranges, item);
    backing_reclaim();
}
