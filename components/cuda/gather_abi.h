/*
 * What the gather kernel reads: its parameter and its two tables. gather.ptx has these offsets as numbers. The mock
 * driver and the probe include this header too.
 */
#ifndef CUDA_GATHER_ABI_H
#define CUDA_GATHER_ABI_H

#include <stddef.h>
#include <stdint.h>

/* A block has GATHER_THREADS threads. Each warp, of GATHER_WARP threads, copies one piece at a time. */
enum { GATHER_WARP = 32, GATHER_THREADS = 256, GATHER_MAX_STRIDES = 4 };

struct gather_row {
    uint64_t from, to, size;
};

struct gather_base {
    uint64_t from, to;
};

struct gather_stride {
    uint64_t from, to;
    uint32_t count; /* at least 1 */
};

/*
 * A piece is one row, moved by one base and by one step count of each stride; the sums wrap around. Pieces are numbered
 * with the first stride counting fastest, then the other strides, the base, and last the row.
 */
struct gather_launch {
    uint64_t rows, bases; /* the device addresses of the tables */
    uint32_t pieces;      /* rows * bases * each stride's count. At most INT32_MAX, so that no counter wraps */
    uint32_t base_count;  /* at least 1 */
    uint32_t stride_count;
    struct gather_stride strides[GATHER_MAX_STRIDES];
};

_Static_assert(sizeof(struct gather_row) == 24 && sizeof(struct gather_base) == 16 &&
                   sizeof(struct gather_stride) == 24 && offsetof(struct gather_launch, strides) == 32 &&
                   sizeof(struct gather_launch) == 128,
               "gather.ptx depends on this layout");

#endif
