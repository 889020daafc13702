/* link_advertise: where an address tells peers to dial, when that is not where the context listens. */
#ifndef LINK_ADVERTISE_H
#define LINK_ADVERTISE_H

#include "link/address.h"

/*
 * Replaces the address's hosts by those in `text`, unless that is empty, and its port too if `text` has one. That port
 * stands for `first_port`, the first of link_port, and the later ports of a range follow it in step.
 */
mcax_status_t advertise_apply(const char *text, int first_port, struct address *address);

#endif
