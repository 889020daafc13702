/* Warns when a peer gets a slower btl than it should have. */
#include "core/peer/handshake.h"

#include <stdio.h>
#include <xxhash.h>

void fallback_note(struct peer *peer, const struct btl *btl, const char *where, const char *reason, size_t length)
{
    static const char barred[] = "the peer is on this machine, but belongs to another user; set link_socket_dir on "
                                 "both sides to a folder that both may use";
    struct handshake *handshake = peer->handshake;
    const bool is_out_of_reach = !btl->ops->uses_network && !peer->info.is_local;
    if (handshake->failed_btl || (is_out_of_reach && !handshake->is_barred))
        return;
    handshake->failed_btl = btl;
    if (is_out_of_reach)
        (void)snprintf(handshake->failure, sizeof handshake->failure, "%s failed: %s", btl->name, barred);
    else
        (void)snprintf(handshake->failure, sizeof handshake->failure, "%s failed %s: %.*s", btl->name, where,
                       (int)smaller(length, sizeof handshake->failure), reason);
}

/* Numbers are left out, so that failures which differ only in a pid, an address or a port have one cause. */
static uint64_t hash_of_cause(const char *failure)
{
    char words[sizeof((struct handshake *)0)->failure];
    size_t length = 0;
    for (const char *at = failure; *at;) {
        const size_t run = strspn(at, "0123456789abcdef:.");
        const size_t step = run > 0 ? run : 1;
        if (strcspn(at, "0123456789") >= step) {
            memcpy(words + length, at, step);
            length += step;
        }
        at += step;
    }
    return XXH3_64bits(words, length);
}

static bool is_new_cause(struct peers *peers, uint64_t hash)
{
    for (size_t i = 0; i < peers->warned_causes.count; i++)
        if (peers->warned_causes.hashes[i] == hash)
            return false;
    if (peers->warned_causes.count == sizeof peers->warned_causes.hashes / sizeof hash)
        return false;
    peers->warned_causes.hashes[peers->warned_causes.count++] = hash;
    return true;
}

void fallback_warn(struct peer *peer)
{
    const struct handshake *handshake = peer->handshake;
    if (!handshake->failed_btl)
        return;
    const bool is_new = is_new_cause(peers_of(peer->mcax), hash_of_cause(handshake->failure));
    mcax_log(peer->mcax->instance, is_new ? MCAX_LOG_WARNING : MCAX_LOG_INFO,
             "falling back to the btl %s for a peer (%s), because %s. To do without %s and this warning, exclude it in "
             "the parameter btl",
             peer->transport.btl->name, peer_name(peer).text, handshake->failure, handshake->failed_btl->name);
}
