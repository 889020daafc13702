/* What the cases for odd kinds of host memory share. */
#ifndef TESTS_MEMORY_KINDS_H
#define TESTS_MEMORY_KINDS_H

#include "verify/harness.h"

/* A test region has several parts of this size. The first is ordinary memory, and begins with the signals' word. */
#define PART (512 * KIB)

/* ---- accesses.c ---- */

/* What an access must give: a status and, unless that is MCAX_OK, a part of the error message. */
struct outcome {
    mcax_status_t status;
    const char *text;
};

#define MOVES ((struct outcome){.status = MCAX_OK})

void expect_outcome(struct outcome outcome, mcax_status_t status);
/*
 * Accesses part number `part` with every call that reads or writes, in sizes from a word to most of the part. Reads
 * that succeed must find TARGET_SEED, and writes leave it there.
 */
void expect_reads(struct side *side, mcax_remote_t *remote, size_t part, struct outcome outcome);
void expect_writes(struct side *side, mcax_remote_t *remote, size_t part, struct outcome outcome);

/* Like skip_case, but it first ends the peer, which would otherwise report that the lead has gone. */
_Noreturn void skip_with_peer(struct side *side, const char *reason);

/* Anonymous memory, far from where the kernel puts later mappings, so that a hole in it stays a hole. */
char *map_parts(size_t count);
/* Fills the part with TARGET_SEED. */
void fill_with_target_seed(const struct side *side, char *part);
/* Maps the start of a file over this part, shared and writable. */
void map_file_at(char *part, int file);
/* Registers the parts, as one range or as a range each, and sends the key. */
mcax_region_t *publish_parts(struct side *side, char *memory, size_t count, bool is_list);

/* ---- kernels.c: a seccomp filter imitates them, in this process and those that it starts ---- */

enum kernel {
    THIS_KERNEL,
    BEFORE_6_11, /* no PROCMAP_QUERY */
    SANDBOXED,   /* nor MADV_POPULATE_*, process_vm_*, or an mremap that tells anything */
};

/* From now on this process is killed if it makes one of the guard's system calls for writing. */
void forbid_guarded_writes(void);

/* For a BARE case, whose variant is the kernel. Both sides call it. */
void connect_on_kernel(struct side *side);

#endif
