/* The window: back-pressure on a peer whose bytes arrive faster than our GPU takes them. */
#include "core/mem/gpu_staging.h"
#include "core/peer/send_queue.h"

/* ---- The sender ---- */

bool window_admits(struct op *op)
{
    if (peer_mem(op->peer)->window_used < STAGING_WINDOW)
        return true;
    op_enqueue(&peer_mem(op->peer)->awaiting_window, op);
    return false;
}

bool window_on_update(struct peer *peer, struct packet packet)
{
    struct peer_mem *mem = peer_mem(peer);
    if (packet.a > mem->window_used)
        return false;
    mem->window_used -= packet.a;
    while (mem->awaiting_window)
        staging_resume(mem->awaiting_window);
    return true;
}

/* ---- The receiver ---- */

/*
 * Returns all that has been received and is no longer in a chunk, which includes the bytes that were dropped. Less than
 * a quarter of the window can wait, since the sender then has room anyway.
 */
static void update_window(struct peer *peer)
{
    struct peer_mem *mem = peer_mem(peer);
    if (mem->window_owed < mem->staged + STAGING_WINDOW / 4 || peer_is_lost(peer))
        return;
    sendq_reply(peer, (struct packet){.type = PACKET_WINDOW, .a = mem->window_owed - mem->staged});
    mem->window_owed = mem->staged;
}

/* The packet that has filled the window may arrive before earlier ones of other lanes, so only the sum is checked. */
bool window_on_received(struct peer *peer, size_t size)
{
    if (peer_mem(peer)->window_owed + size > STAGING_WINDOW + MAX_WINDOWED_BYTES + MCAX_BTL_MAX_LEAD)
        return false;
    peer_mem(peer)->window_owed += size;
    update_window(peer);
    return true;
}

void window_count_staged(struct peer *peer, int64_t change)
{
    peer_mem(peer)->staged += change;
    if (change < 0)
        update_window(peer);
}
