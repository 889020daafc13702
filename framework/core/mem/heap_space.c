/*
 * A block lies in a slab, and a slab is a mapped range of a sealed memfd. There is usually one file, so that any number
 * of blocks cost one descriptor.
 *
 * A slab usually holds one block, which then faults once it is freed. But vm.max_map_count allows a process few
 * mappings, so when it has many, small blocks share slabs of equal slots. Slots are whole pages, so a peer still maps
 * only the block that it was given.
 *
 * Freeing a block punches a hole in the file, which returns the pages even if a peer still maps them. New slabs go at
 * the file's end, unless `ulimit -f` forbids that or the kernel cannot punch holes. Then they go into the first gap. A
 * peer's old mapping of a reused range does no harm: a block is freed only after its regions and sends have ended, no
 * peer touches it after that, and the new block has another segment id.
 */
#include "core/mem/heap_space.h"

#include "core/util/base.h"
#include "core/util/cgroup.h"
#include "link/fork.h"
#include "link/mapping.h"
#include "mca/error.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

enum {
    SLOTS_PER_SLAB = 64,          /* the bits of `used_slots` */
    MAPPINGS_BEFORE_SLOTS = 1024, /* small blocks share slabs once the process has this many mappings */
    MAX_ALLOWANCE = 16 << 20,
};

struct heap_file {
    struct private_fd descriptor;
    uint64_t size;      /* it is sealed against shrinking */
    uint64_t fresh;     /* no slab has ever reached beyond this offset */
    uint64_t stale_end; /* 0 unless a hole could not be punched. Below it, freed ranges may still have their bytes */
    struct slab *slabs; /* by offset */
    struct heap_file *prev, *next;
};

struct slab {
    struct heap_file *file;
    uint64_t offset;
    char *base;
    size_t size, slot_size; /* they are equal in a slab for one block */
    uint64_t used_slots;
    struct slab *prev, *next;                     /* in the file */
    struct slab *prev_with_room, *next_with_room; /* if it has several slots, and one is free */
};

/* ---- Files ---- */

/* Returns NULL, with the error set, on failure. */
static struct heap_file *file_open(struct heap_space *space)
{
    struct heap_file *file = calloc(1, sizeof *file);
    if (!file) {
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record an allocation");
        return NULL;
    }
    private_fd_prepare();
    if (!private_fd_adopt(&file->descriptor, memfd_create("mcax-heap", MFD_CLOEXEC | MFD_ALLOW_SEALING)) ||
        fcntl(file->descriptor.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) < 0) {
        mcax_fail_errno("cannot create shared memory");
        private_fd_close(&file->descriptor);
        free(file);
        return NULL;
    }
    DL_APPEND(space->files, file);
    return file;
}

static void file_close(struct heap_space *space, struct heap_file *file)
{
    DL_DELETE(space->files, file);
    private_fd_close(&file->descriptor);
    free(file);
}

/* The only file stays open for the next block, unless it never had one, or closing it is what frees its pages. */
static void file_close_if_unused(struct heap_space *space, struct heap_file *file)
{
    if (!file->slabs && (space->files->next || file->fresh == 0 || file->stale_end > 0))
        file_close(space, file);
}

static uint64_t align_for(uint64_t offset, size_t size)
{
    return offset + (size >= HUGE_PAGE_SIZE ? -offset % HUGE_PAGE_SIZE : 0);
}

/* Sets the slab's offset, and *next to the slab that follows it or NULL. Returns false if the file has no room. */
static bool file_find_room(const struct heap_file *file, struct slab *slab, struct slab **next)
{
    const uint64_t limit = larger(smaller(mapping_max_file_size(), INT64_MAX), file->size);
    slab->offset = align_for(file->fresh, slab->size);
    *next = NULL;
    if (file->stale_end == 0 && fits(slab->offset, slab->size, limit))
        return true;

    slab->offset = 0;
    for (*next = file->slabs; *next && !fits(slab->offset, slab->size, (*next)->offset); *next = (*next)->next)
        slab->offset = align_for((*next)->offset + (*next)->size, slab->size);
    return fits(slab->offset, slab->size, limit);
}

static mcax_status_t file_grow(struct heap_file *file, uint64_t size)
{
    if (size > file->size && ftruncate(file->descriptor.fd, (off_t)size) < 0)
        return mcax_fail_errno("cannot size shared memory to %" PRIu64 " bytes", size);
    file->size = larger(file->size, size);
    return MCAX_OK;
}

static bool punch_file(int fd, uint64_t offset, uint64_t size)
{
    return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)offset, (off_t)size) == 0;
}

/* ---- Slabs ---- */

/*
 * Gives the slab a range of a file, and maps it. Its size must be within `ulimit -f`. If the gaps are all too small
 * under that limit, this opens another file. Returns false, with the error set, on failure.
 */
static bool slab_map(struct heap_space *space, struct slab *slab)
{
    struct slab *next = NULL;
    struct heap_file *file = space->files;
    while (file && !file_find_room(file, slab, &next))
        file = file->next;
    if (!file) {
        slab->offset = 0;
        next = NULL;
        if (!(file = file_open(space)))
            return false;
    }

    if (file_grow(file, slab->offset + slab->size) == MCAX_OK)
        slab->base = mapping_create_dumpable(file->descriptor.fd, slab->offset, slab->size);
    if (!slab->base) {
        file_close_if_unused(space, file);
        return false;
    }
    slab->file = file;
    file->fresh = larger(file->fresh, slab->offset + slab->size);
    DL_PREPEND_ELEM(file->slabs, next, slab);
    return true;
}

/* Returns NULL, with the error set, on failure. */
static struct slab *slab_create(struct heap_space *space, size_t slot_size, size_t slots)
{
    if (mapping_check_share(SHARE_FOR_OWN_BLOCKS) != MCAX_OK)
        return NULL;
    struct slab *slab = malloc(sizeof *slab);
    if (!slab) {
        mcax_fail(MCAX_NO_RESOURCE, "no memory is left to record an allocation");
        return NULL;
    }
    *slab = (struct slab){.size = slot_size * slots, .slot_size = slot_size};
    if (slab_map(space, slab))
        return slab;
    free(slab);
    return NULL;
}

static bool has_many_slots(const struct slab *slab)
{
    return slab->slot_size < slab->size;
}

/* Slots that never held a block can have pages too, as after mlockall. Those are zeroes, so a failure is harmless. */
static void slab_destroy(struct heap_space *space, struct slab *slab)
{
    mcax_btl_unmap_file(slab->base, slab->size);
    if (has_many_slots(slab))
        punch_file(slab->file->descriptor.fd, slab->offset, slab->size);
    DL_DELETE(slab->file->slabs, slab);
    file_close_if_unused(space, slab->file);
    free(slab);
}

/* The smallest class whose slots hold the size, or SLOT_CLASSES if none does. */
static unsigned class_of(size_t size)
{
    unsigned slot_class = 0;
    while (slot_class < SLOT_CLASSES && (size_t)MIN_SLOT_SIZE << slot_class < size)
        slot_class++;
    return slot_class;
}

/* Returns NULL if the block should get a slab of its own. That is also the way out if a large slab cannot be made. */
static struct slab *find_slab_to_share(struct heap_space *space, size_t size)
{
    const unsigned slot_class = class_of(size);
    if (slot_class == SLOT_CLASSES)
        return NULL;
    const size_t slot_size = (size_t)MIN_SLOT_SIZE << slot_class;
    if (!space->with_room[slot_class] && mapping_count() >= MAPPINGS_BEFORE_SLOTS &&
        slot_size * SLOTS_PER_SLAB <= mapping_max_file_size()) {
        mca_error_divert();
        struct slab *slab = slab_create(space, slot_size, SLOTS_PER_SLAB);
        mca_error_undivert();
        if (slab)
            DL_PREPEND2(space->with_room[slot_class], slab, prev_with_room, next_with_room);
    }
    return space->with_room[slot_class];
}

/* Returns the slot's offset in the slab. */
static size_t take_slot(struct heap_space *space, struct slab *slab)
{
    const unsigned slot = (unsigned)__builtin_ctzll(~slab->used_slots);
    slab->used_slots |= (uint64_t)1 << slot;
    if (slab->used_slots == UINT64_MAX)
        DL_DELETE2(space->with_room[class_of(slab->slot_size)], slab, prev_with_room, next_with_room);
    return slot * slab->slot_size;
}

static void free_slot(struct heap_space *space, struct slab *slab, size_t offset)
{
    if (slab->used_slots == UINT64_MAX)
        DL_PREPEND2(space->with_room[class_of(slab->slot_size)], slab, prev_with_room, next_with_room);
    slab->used_slots &= ~((uint64_t)1 << offset / slab->slot_size);
    if (slab->used_slots != 0)
        return;
    if (has_many_slots(slab))
        DL_DELETE2(space->with_room[class_of(slab->slot_size)], slab, prev_with_room, next_with_room);
    slab_destroy(space, slab);
}

/* ---- Limits ---- */

/* The bytes that the kernel has given pages so far, which it has also charged to the cgroup. */
static uint64_t charged_bytes(const struct heap_space *space)
{
    uint64_t bytes = 0;
    struct stat about;
    for (const struct heap_file *file = space->files; file; file = file->next)
        bytes += fstat(file->descriptor.fd, &about) == 0 ? (uint64_t)about.st_blocks * S_BLKSIZE : file->size;
    return bytes;
}

/*
 * The kernel charges shared memory to the cgroup when a page is first touched, and kills a process if it does not fit.
 * So every page of the blocks that is still untouched needs room, and so does its entry in the page tables. `live` is
 * the sum of the blocks, with the new one of `size` bytes.
 */
static mcax_status_t check_cgroup(struct heap_space *space, uint64_t live, size_t size)
{
    const uint64_t untouched = live - smaller(live, charged_bytes(space));
    const uint64_t needed = untouched + untouched / (uint64_t)getpagesize() * sizeof(uint64_t) + HUGE_PAGE_SIZE;
    struct cgroup_room room;
    cgroup_find_room(&room);
    space->allowance = needed < room.bytes ? smaller((room.bytes - needed) / 2, MAX_ALLOWANCE) : 0;
    if (needed <= room.bytes)
        return MCAX_OK;
    return mcax_fail(MCAX_NO_RESOURCE,
                     "the memory cgroup cannot hold %zu bytes more: the blocks' untouched pages would need %" PRIu64
                     " MiB, and %" PRIu64 " MiB are left of its limit of %" PRIu64
                     " MiB; free some memory, or raise the container's or job's limit, which is %s of %.200s",
                     size, needed >> 20, room.bytes >> 20, room.limit >> 20, room.limit_name, room.folder);
}

mcax_status_t heap_space_check_room(struct heap_space *space, size_t size)
{
    pthread_mutex_lock(&space->mutex);
    const mcax_status_t status = check_cgroup(space, space->live_bytes, size);
    pthread_mutex_unlock(&space->mutex);
    return status;
}

static mcax_status_t check_limits(struct heap_space *space, size_t size)
{
    const uint64_t limit = mapping_max_file_size();
    if (!fits(space->live_bytes, size, limit))
        return mcax_fail(MCAX_NO_RESOURCE,
                         "cannot allocate %zu bytes of shared memory besides the %" PRIu64
                         " in use, since `ulimit -f` allows %" PRIu64 " bytes; free some, or raise it",
                         size, space->live_bytes, limit);
    if (size > space->allowance)
        return check_cgroup(space, space->live_bytes + size, size);
    space->allowance -= size;
    return MCAX_OK;
}

/* ---- Blocks ---- */

static struct slab *take_locked(struct heap_space *space, mcax_segment_t *segment)
{
    if (check_limits(space, segment->size) != MCAX_OK)
        return NULL;
    struct slab *slab = find_slab_to_share(space, segment->size);
    if (!slab && !(slab = slab_create(space, segment->size, 1)))
        return NULL;
    const size_t offset = take_slot(space, slab);
    segment->offset = slab->offset + offset;
    segment->base = slab->base + offset;
    segment->fd = slab->file->descriptor.fd;
    space->live_bytes += segment->size;
    return slab;
}

mcax_status_t heap_space_take(struct heap_space *space, mcax_segment_t *segment, struct slab **slab)
{
    pthread_mutex_lock(&space->mutex);
    *slab = take_locked(space, segment);
    const uint64_t stale_end = *slab ? (*slab)->file->stale_end : 0;
    pthread_mutex_unlock(&space->mutex);
    if (!*slab)
        return mca_error_status();
    if (segment->offset < stale_end)
        memset(segment->base, 0, smaller(segment->size, stale_end - segment->offset));
    return MCAX_OK;
}

/*
 * madvise comes first because the registration caches of UCX and MPI watch it, and a slot is freed with no munmap to
 * tell them. It fails on locked memory, where fallocate works.
 */
static bool punch_hole(const mcax_segment_t *segment)
{
    return madvise(segment->base, segment->size, MADV_REMOVE) == 0 ||
           punch_file(segment->fd, segment->offset, segment->size);
}

void heap_space_give_back(struct heap_space *space, const mcax_segment_t *segment, struct slab *slab)
{
    const bool is_punched = punch_hole(segment);
    pthread_mutex_lock(&space->mutex);
    if (!is_punched)
        slab->file->stale_end = larger(slab->file->stale_end, segment->offset + segment->size);
    space->live_bytes -= segment->size;
    free_slot(space, slab, segment->offset - slab->offset);
    pthread_mutex_unlock(&space->mutex);
}

void heap_space_init(struct heap_space *space)
{
    *space = (struct heap_space){0};
    pthread_mutex_init(&space->mutex, NULL);
}

void heap_space_destroy(struct heap_space *space)
{
    if (space->files)
        file_close(space, space->files);
    pthread_mutex_destroy(&space->mutex);
}
