/* Looking for unexpected messages without receiving them. */
#ifndef CORE_MSG_PROBE_H
#define CORE_MSG_PROBE_H

#include "core/msg/match.h"

/* The message that a receive from `from` would match now, or NULL. The peer may be lost. */
struct unexpected *probe_next_message(mcax_t *mcax, mcax_peer_t from, uint64_t tag);
/* Finishes the operations of mcax_probe_later that wait for this queued message. Safe inside a btl's call. */
void probes_on_message(const struct unexpected *message);

#endif
