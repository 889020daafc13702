/* Warns when a peer gets a slower btl, or a slower path through its btl, than it should have. */
#include "core/peer/fallback.h"

#include "core/peer/handshake.h"
#include "link/socket.h"

#include <errno.h>
#include <stdio.h>
#include <xxhash.h>

/*
 * Why the link is TCP although the peer is on this machine; or NULL if it is not, or if that is as intended. Only the
 * side that dials knows. Network namespaces under one host name are not containers but a way to emulate machines, so
 * they count as intended, unless the peer has set link_socket_dir.
 */
static const char *explain_tcp_link(const struct peer *peer, struct socket_denial *denial)
{
    const struct handshake *handshake = peer->handshake;
    if (handshake->unix_error == EPERM || handshake->unix_error == EACCES) {
        *denial = socket_explain_denial(&handshake->address, peer->mcax->address.socket_dir);
        return denial->text;
    }
    if (handshake->unix_error == 0 || !handshake->shares_kernel)
        return NULL;
    if (*handshake->address.socket_dir)
        return "the peer is on this machine, but the socket in its link_socket_dir is not visible here; mount that "
               "folder here too, and name it in link_socket_dir if its path differs";
    if (strcmp(peer->host_name, peer->mcax->host_name) != 0)
        return "the peer is on this machine, but in a container with another network namespace; mount one folder in "
               "both, and name it in link_socket_dir";
    return NULL;
}

void fallback_note(struct peer *peer, const struct btl *btl, const char *where, const char *reason, size_t length)
{
    struct handshake *handshake = peer->handshake;
    if (handshake->failed_btl)
        return;
    if (btl->ops->uses_network || peer->info.is_local) {
        (void)snprintf(handshake->failure, sizeof handshake->failure, "%s failed %s: %.*s", btl->name, where,
                       (int)smaller(length, sizeof handshake->failure), reason);
    } else {
        struct socket_denial denial;
        const char *cause = explain_tcp_link(peer, &denial);
        if (!cause)
            return;
        (void)snprintf(handshake->failure, sizeof handshake->failure, "%s failed: %s", btl->name, cause);
    }
    handshake->failed_btl = btl;
}

/* The btls come by falling priority. */
void fallback_note_absence(struct peer *peer, const struct btl *btl, const struct absence *absence)
{
    struct handshake *handshake = peer->handshake;
    if (handshake->missed_btl || (!btl->ops->uses_network && !peer->info.is_local))
        return;
    handshake->missed_btl = btl;
    memcpy(handshake->missed_reason, absence->reason, sizeof absence->reason);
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
    struct handshake *handshake = peer->handshake;
    const struct btl *missed = handshake->missed_btl;
    if (!handshake->failed_btl && missed && missed->priority > peer->transport.btl->priority) {
        handshake->failed_btl = missed;
        (void)snprintf(handshake->failure, sizeof handshake->failure, "%s cannot run there: %s", missed->name,
                       handshake->missed_reason);
    }
    if (!handshake->failed_btl)
        return;
    const bool is_new = is_new_cause(peers_of(peer->mcax), hash_of_cause(handshake->failure));
    mcax_log(peer->mcax->instance, is_new ? MCAX_LOG_WARNING : MCAX_LOG_INFO,
             "falling back to the btl %s for a peer (%s), because %s. To do without %s and this warning, exclude it in "
             "the parameter btl",
             peer->transport.btl->name, peer_name(peer).text, handshake->failure, handshake->failed_btl->name);
}

void fallback_warn_of_copies(struct peer *peer)
{
    const char *cause = peer->transport.connection.why_no_direct_access;
    peer->transport.connection.why_no_direct_access = NULL; /* so that each peer comes here once */
    const bool is_new = is_new_cause(peers_of(peer->mcax), XXH3_64bits(cause, strlen(cause)));
    mcax_log(peer->mcax->instance, is_new ? MCAX_LOG_WARNING : MCAX_LOG_INFO,
             "the btl %s cannot reach the memory of a peer (%s) directly, so large transfers take a second copy and "
             "the peer's CPU: %s",
             peer->transport.btl->name, peer_name(peer).text, cause);
}
