/*
 * The memory behind mcax_alloc: its files, their mappings, and the limits on both. These functions make system calls
 * that can be slow, so call them without the context's lock. Any thread may.
 */
#ifndef CORE_MEM_HEAP_SPACE_H
#define CORE_MEM_HEAP_SPACE_H

#include <mcax/btl.h>

#include <pthread.h>

/* Blocks that share a mapping take slots of MIN_SLOT_SIZE << n bytes, for n below SLOT_CLASSES. */
enum { MIN_SLOT_SIZE = 4096, SLOT_CLASSES = 9 };

struct heap_space {
    pthread_mutex_t mutex; /* guards the rest, and the files and slabs. It comes before the mutexes that fork takes */
    struct heap_file *files;
    struct slab *with_room[SLOT_CLASSES]; /* the slabs that have a free slot */
    uint64_t live_bytes;
    uint64_t allowance; /* the bytes that may be given out before the memory cgroup is read again */
};

void heap_space_init(struct heap_space *space);
/* Every block must have been given back. */
void heap_space_destroy(struct heap_space *space);

/*
 * Finds zeroed memory for a block of `segment->size` bytes, which are whole pages, and sets the segment's `offset`,
 * `base` and `fd`. A failure changes nothing.
 */
mcax_status_t heap_space_take(struct heap_space *space, mcax_segment_t *segment, struct slab **slab);
void heap_space_give_back(struct heap_space *space, const mcax_segment_t *segment, struct slab *slab);

/* Fails if the memory cgroup can no longer hold the blocks that have been taken. The error is about `size` bytes. */
mcax_status_t heap_space_check_room(struct heap_space *space, size_t size);

#endif
