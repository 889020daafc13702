/* A shim on libibverbs that makes the adapter misbehave. Call the first two before UCX starts in this process. */
#ifndef RDMA_BROKEN_VERBS_H
#define RDMA_BROKEN_VERBS_H

/* No completion raises an event, as on EFA. */
void silence_completion_events(void);
/* Every datagram to this process is dropped without a trace, as with a wrong GID or VLAN. UCX's wire-up needs them. */
void drop_datagrams(void);
/* The adapter is slow to report that a closed queue pair has drained. */
void delay_async_events(void);

#endif
