/*
 * A mock of the GPU driver's kernel half, which gives an adapter the pages of GPU memory. It stands between UCX and
 * libibverbs, and has soft-RoCE register the mock driver's own mapping of that memory under the device address. So the
 * real UCX moves the bytes with real verbs, and would fault if it touched a device address with the CPU.
 */
#ifndef RDMA_GPUDIRECT_H
#define RDMA_GPUDIRECT_H

#include <stdatomic.h>
#include <stddef.h>

/* A case's `variant` is a set of these. With none, the guest is as it really is. */
enum {
    PEER_MEMORY = 1 << 0,   /* nvidia-peermem is loaded */
    DMA_BUF = 1 << 1,       /* rxe0 takes dma-bufs; rxe1 never does */
    REFUSES_PAGES = 1 << 2, /* the GPU's pages cannot be had after all, so the kernel's own failure stands */
};

/* The bytes of GPU memory that this process has registered with adapters now. */
extern atomic_size_t registered_gpu_bytes;

#endif
