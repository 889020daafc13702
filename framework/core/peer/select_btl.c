/*
 * From a link to a ready peer. Each hello lists its side's btls. Both sides sort those that they share by the sum of
 * the two priorities, and so get the same order. They try one btl at a time, and tell each other the result in a
 * FRAME_BTL_RESULT. The first that connects on both sides carries all of the peer's packets.
 */
#include "core/peer/btl_glue.h"
#include "core/peer/control.h"
#include "core/peer/data_socket.h"
#include "core/peer/handshake.h"
#include "core/peer/heartbeat.h"
#include "core/peer/hello.h"
#include "core/peer/state.h"

#include <stdlib.h>

static int by_falling_priority(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    return a->priority != b->priority ? (a->priority < b->priority ? 1 : -1) : strcmp(a->btl->name, b->btl->name);
}

static const struct hello_btl *find_offered(const struct btl_offer *offer, const char *name)
{
    for (size_t i = 0; i < offer->btl_count; i++)
        if (strncmp(offer->btls[i].name, name, MAX_BTL_NAME) == 0)
            return &offer->btls[i];
    return NULL;
}

static const struct absence *find_absence(const struct btl_offer *offer, const char *name)
{
    for (size_t i = 0; i < offer->absence_count; i++)
        if (strncmp(offer->absences[i].name, name, MAX_BTL_NAME) == 0)
            return &offer->absences[i];
    return NULL;
}

/* Reports why `side` does not use a btl: each that it has found, and each that only the `other` side has. */
static void report_absences(struct peer *peer, const char *where, const struct btl_offer *side,
                            const struct btl_offer *other)
{
    for (const struct absence *at = side->absences; at < side->absences + side->absence_count; at++)
        handshake_report(peer, at->name, where, at->reason, sizeof at->reason);
    const char *unknown = side->absence_count < MAX_ABSENCES ? "no plugin of that name was found (see component_path)"
                                                             : "it is unused, and `mcax info` says why";
    for (const struct hello_btl *at = other->btls; at < other->btls + other->btl_count; at++)
        if (!find_offered(side, at->name) && !find_absence(side, at->name))
            handshake_report(peer, at->name, where, unknown, MAX_WIRE_ERROR);
}

static void sort_candidates(struct peer *peer, const struct btl_offer *theirs)
{
    struct peers *peers = peers_of(peer->mcax);
    struct handshake *handshake = peer->handshake;
    for (struct btl *btl = peers->btls; btl < peers->btls + peers->btl_count; btl++) {
        if (btl->is_left_out)
            continue;
        const struct hello_btl *offered = find_offered(theirs, btl->name);
        const struct absence *absence = find_absence(theirs, btl->name);
        if (offered)
            handshake->candidates[handshake->candidate_count++] =
                (struct candidate){btl, (int64_t)btl->priority + offered->priority};
        else if (absence && !absence->is_excluded)
            fallback_note_absence(peer, btl, absence);
    }
    qsort(handshake->candidates, handshake->candidate_count, sizeof *handshake->candidates, by_falling_priority);
}

static void compare_hellos(struct peer *peer, const struct frame *frame)
{
    union hello_buffer own;
    const size_t own_size = hello_write(&own, peer, &peer->mcax->address);
    const struct btl_offer ours = hello_offer(&own, own_size), theirs = hello_offer(frame->body, frame->size);
    peer->handshake->shares_kernel =
        own.hello.kernel != 0 && own.hello.kernel == ((const struct hello *)frame->body)->kernel;
    report_absences(peer, "here", &ours, &theirs);
    report_absences(peer, "there", &theirs, &ours);
    sort_candidates(peer, &theirs);
}

void select_btl_begin(struct peer *peer, struct frame *frame)
{
    const struct hello *hello = frame->body;
    const struct link *link = peer->link;
    if (frame->fd < 0 && !link->is_tcp) /* the kernel has dropped the peer's life token */
        peer_fail(peer, MCAX_NO_RESOURCE, "no descriptor is left for another peer; raise `ulimit -n`");
    if (!peer_start_selecting(peer))
        return;

    peer->life.theirs = frame_take_fd(frame);
    peer->info = (mcax_btl_peer_info_t){.is_local = !link->is_tcp,
                                        .is_leader = peer->mcax->address.context < peer->context,
                                        .pid = link->pid,
                                        .host = peer->host.text,
                                        .own_host = peer->own_host.text,
                                        .name = peer->name.text};
    peer->host = peer->own_host = (struct host_text){"127.0.0.1"};
    peer->eager_budget = hello->eager_budget;
    if (link->is_tcp) {
        tcp_get_addresses(link->socket.fd, &peer->own_host, &peer->host);
        heartbeat_start(peer, hello->peer_timeout);
    }
    peer_set_identity(peer, hello->host_name, hello->pid, hello->rank);
    compare_hellos(peer, frame);
}

static void drop_candidate(struct peer *peer)
{
    btl_disconnect(peer);
    timer_clear(progress_loop(peer->mcax), &peer->handshake->patience);
    peer->handshake->is_trying = false;
    peer->handshake->ours = peer->handshake->theirs = BTL_PENDING;
}

void select_btl_reset(struct peer *peer)
{
    drop_candidate(peer);
    life_close(&peer->life);
    peer->btl_index = 0;
    peer->handshake->candidate_count = 0;
    peer->handshake->is_incoming = false;
    peer->handshake->failed_btl = peer->handshake->missed_btl = NULL;
    *peer->handshake->report = '\0';
}

static struct btl *current_candidate(const struct peer *peer)
{
    return peer->handshake->candidates[peer->btl_index].btl;
}

static void report_decline(struct peer *peer, const char *where, const char *reason, size_t length)
{
    handshake_report(peer, current_candidate(peer)->name, where, reason, length);
    fallback_note(peer, current_candidate(peer), where, reason, length);
}

/* Only the side that declines first is reported, since the other side's refusal is just a consequence. */
void select_btl_on_own_result(struct peer *peer, mcax_status_t status, const char *error)
{
    struct handshake *handshake = peer->handshake;
    handshake->lacks_resource |= status == MCAX_NO_RESOURCE;
    if (status == MCAX_OK && peer->transport.connection.max_send_size < MCAX_BTL_MIN_SEND_SIZE)
        error = "its max_send_size is below MCAX_BTL_MIN_SEND_SIZE";
    if (error && !*error) /* an empty frame would mean success */
        error = "it gave no reason";

    size_t length = error ? strnlen(error, MAX_WIRE_ERROR) : 0;
    if (error && handshake->theirs != BTL_DECLINED)
        report_decline(peer, "here", error, length);
    handshake->ours = error ? BTL_DECLINED : BTL_CONNECTED;
    control_send(peer, FRAME_BTL_RESULT, error, length);
    peer_schedule(peer);
}

void select_btl_on_their_result(struct peer *peer, const struct frame *frame)
{
    struct handshake *handshake = peer->handshake;
    if (frame->size > 0 && handshake->ours != BTL_DECLINED)
        report_decline(peer, "there", frame->body, frame->size);
    handshake->theirs = frame->size > 0 ? BTL_DECLINED : BTL_CONNECTED;
    peer_schedule(peer);
}

bool select_btl_on_early_packet(struct peer *peer)
{
    if (peer->state != PEER_SELECTING || peer->handshake->ours != BTL_CONNECTED)
        return false;
    peer_become_ready(peer);
    return true;
}

/* ---- Running out of time ---- */

static const char *timeout_advice(const struct peer *peer)
{
    const char *advice = peer->transport.btl ? peer->transport.connection.timeout_advice : NULL;
    return advice ? advice
           : peer->data_sockets && !peer->info.is_local
               ? "a firewall must admit the port of its data sockets, unless the peer is stopped or overloaded"
               : "the peer may be stopped or overloaded";
}

void select_btl_on_timeout(struct peer *peer, double seconds)
{
    struct handshake *handshake = peer->handshake;
    *handshake->report = '\0'; /* btls that were out of reach from the start would only distract */
    data_sockets_report(peer);
    peer_fail(peer, MCAX_UNREACHABLE,
              "the peer (%s) answered on the control link, but the btl %s did not connect within connect_timeout "
              "(%g s): %s%s%s%s",
              peer_name(peer).text, peer->btl_index < handshake->candidate_count ? current_candidate(peer)->name : "",
              seconds, timeout_advice(peer), handshake->report, handshake->failed_btl ? "; before that, " : "",
              handshake->failed_btl ? handshake->failure : "");
}

static void set_patience(struct peer *peer, int64_t time_left)
{
    struct handshake *handshake = peer->handshake;
    timer_set(progress_loop(peer->mcax), &handshake->patience, time_left / 2);
    handshake->patience_due_at = handshake->patience.when;
}

/*
 * After a suspension of this process, the btl again gets half of the time that is left. If the handshake's deadline has
 * passed too, it is about to be extended by the time for which it is overdue.
 */
static void on_patience_ended(void *arg)
{
    struct peer *peer = arg;
    if (peer->state != PEER_SELECTING || !select_btl_awaits_result(peer))
        return;
    const int64_t now = clock_now(), time_left = peer->handshake->deadline.when - now;
    if (now - peer->handshake->patience_due_at > LONGEST_LATENESS) {
        set_patience(peer, (int64_t)smaller(llabs(time_left), peer->mcax->config.connect_timeout));
        return;
    }
    mcax_fail(MCAX_UNREACHABLE, "no answer came in half of connect_timeout: %s", timeout_advice(peer));
    select_btl_on_own_result(peer, MCAX_UNREACHABLE, mcax_last_error());
}

/*
 * A btl that dials for itself may wait for ever on a network that drops its packets. If another btl could then take
 * over, the first gets half of the time that is left. One that uses data sockets goes where the link has gone already,
 * so if it is slow, so is the peer.
 */
static void limit_wire_up(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    const mcax_btl_ops_t *ops = current_candidate(peer)->ops;
    bool has_successor = false;
    for (size_t i = peer->btl_index + 1U; i < handshake->candidate_count; i++)
        has_successor |= handshake->candidates[i].btl->ops->uses_network;
    if (!has_successor || !ops->uses_network || ops->take_socket)
        return;
    handshake->patience = (struct timer){.fire = on_patience_ended, .arg = peer};
    set_patience(peer, handshake->deadline.when - clock_now());
}

/* ---- Trying the btls in turn ---- */

static void try_candidate(struct peer *peer)
{
    peer->handshake->is_trying = true;
    mcax_status_t status = btl_connect(peer, current_candidate(peer));
    if (status == MCAX_BUSY && select_btl_awaits_result(peer))
        limit_wire_up(peer);
    if (status == MCAX_BUSY) /* mcax_btl_connected or mcax_btl_failed will follow */
        return;
    if (select_btl_awaits_result(peer))
        select_btl_on_own_result(peer, status, status == MCAX_OK ? NULL : mcax_last_error());
    else if (status != MCAX_OK) /* it reported a result from inside `connect`, and then declined after all */
        btl_fail_connection(peer, mcax_last_error());
}

void select_btl_advance(struct peer *peer)
{
    struct handshake *handshake = peer->handshake;
    if (peer->btl_index == handshake->candidate_count) {
        peer_fail(peer, handshake->lacks_resource ? MCAX_NO_RESOURCE : MCAX_UNREACHABLE,
                  "no transport reaches the peer (%s)%s", peer_name(peer).text, handshake->report);
    } else if (!handshake->is_trying) {
        try_candidate(peer);
    } else if (handshake->ours == BTL_PENDING && handshake->theirs == BTL_DECLINED) {
        select_btl_on_own_result(peer, MCAX_UNREACHABLE, "the other side declined");
    } else if (handshake->ours == BTL_CONNECTED && handshake->theirs == BTL_CONNECTED) {
        peer_become_ready(peer);
    } else if (handshake->ours != BTL_PENDING && handshake->theirs != BTL_PENDING) {
        drop_candidate(peer);
        peer->btl_index++;
        peer_schedule(peer);
    }
}
