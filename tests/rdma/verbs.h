/* What the cases in this folder can ask of the guest's soft-RoCE devices, rxe0 and rxe1. */
#ifndef RDMA_VERBS_H
#define RDMA_VERBS_H

#include "verify/harness.h"

/* Lets UCX use rxe1 as well as rxe0. Each process calls this before its first peer connects. */
void use_both_devices(void);
/* A file of the device's hw_counters, such as "sent_pkts". It counts for all processes, since the guest started. */
uint64_t device_counter(unsigned device, const char *name);
/* How many queue pairs ("qp") or memory regions ("mr") this process has in the kernel. */
size_t count_verbs_objects(const char *kind);
/* How often this process has asked libibverbs to register memory. It is in registration.c. */
unsigned count_verbs_registrations(void);

#endif
