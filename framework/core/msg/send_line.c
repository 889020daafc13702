/* Each peer's hash table of lines. */
#include "core/msg/send_line.h"

#include "core/peer/send_queue.h"

#include <stdlib.h>

struct send_line {
    struct line_key {
        uint64_t lane, tag;
    } key;
    struct op *head, *waiting;
    UT_hash_handle hh;
};

static struct line_key key_of(const struct op *op)
{
    return (struct line_key){op->lane, send_state(op)->tag};
}

struct send_line *send_line_find(struct op *op)
{
    const struct line_key key = key_of(op);
    struct send_line *line;
    HASH_FIND(hh, peer_msg(op->peer)->lines, &key, sizeof key, line);
    return line;
}

bool send_line_start(struct op *op)
{
    struct send_line *line = malloc(sizeof *line);
    if (!line)
        return false;
    *line = (struct send_line){.key = key_of(op), .head = op};
    HASH_ADD(hh, peer_msg(op->peer)->lines, key, sizeof line->key, line);
    if (HASH_WAS_ADDED(line))
        return true;
    free(line);
    return false;
}

bool send_line_join(struct send_line *line, struct op *op)
{
    if (line->head != op)
        op_enqueue(&line->waiting, op);
    return line->head != op;
}

/* The new head may go to the back of the send queue: a later message that is ahead of it there will join the line. */
void send_line_advance(struct peer *peer, struct send_line *line)
{
    line->head = line->waiting;
    if (line->head) {
        sendq_push_ordered(line->head, line->head->emit);
        return;
    }
    HASH_DELETE(hh, peer_msg(peer)->lines, line);
    free(line);
}

void send_line_leave(struct op *op)
{
    struct send_line *line = send_line_find(op);
    if (line && line->head == op)
        send_line_advance(op->peer, line);
}
