/*
 * Shared mappings, which a forked child does not inherit, and the limits on them. Any thread may call these. btl.h
 * declares mcax_map_shared, mcax_btl_map_file and mcax_btl_unmap_file, which mapping.c defines too.
 */
#ifndef LINK_MAPPING_H
#define LINK_MAPPING_H

#include <mcax/btl.h>

/* A large mapping is aligned so that its address equals its file offset modulo this size. */
enum { HUGE_PAGE_SIZE = 2 << 20 };

/* As mcax_btl_map_file, but for the application's own data, which belongs in its core dump. */
void *mapping_create_dumpable(int fd, uint64_t offset, size_t size);
/* How many mappings this process has from those two functions, in all of its contexts. */
size_t mapping_count(void);

/*
 * A process that reaches vm.max_map_count can start no thread and load no library, so blocks may fill only part of it.
 * Each value is that part, in quarters. A peer's block gets less, since there are other paths to it.
 */
enum mapping_share { SHARE_FOR_PEER_BLOCKS = 2, SHARE_FOR_OWN_BLOCKS = 3 };
/* Fails with MCAX_NO_RESOURCE if mapping_count has reached that share. */
mcax_status_t mapping_check_share(enum mapping_share share);

/* `ulimit -f` in bytes, or UINT64_MAX. Growing any file past it, even a memfd, raises SIGXFSZ. */
uint64_t mapping_max_file_size(void);

#endif
