/*
 * Lines keep messages in order while one of them is out of the send queue. An eager message from GPU memory steps out
 * until its bytes have been copied to the host. Later messages of its thread and tag then wait in a line behind it, and
 * return to the send queue one by one. All other traffic passes.
 */
#ifndef CORE_MSG_SEND_LINE_H
#define CORE_MSG_SEND_LINE_H

#include "core/msg/send.h"

/* The line of the send's thread and tag, or NULL. */
struct send_line *send_line_find(struct op *op);
/* Starts a line, with this send at its head. Returns false when out of memory. */
bool send_line_start(struct op *op);
/* Unless the send is the line's head, it moves from the send queue to the end of the line, and this returns true. */
bool send_line_join(struct send_line *line, struct op *op);
/* The head has sent its first packet, or has ended. The next send takes its place, or else the line is freed. */
void send_line_advance(struct peer *peer, struct send_line *line);
/* For a send that is about to end: advances its line if it is the head of one. */
void send_line_leave(struct op *op);

#endif
