/* The one place that knows every protocol: the handler of each packet and frame, and the steps of losing a peer. */
#include "core/dispatch.h"

#include "core/mem/gpu_relay.h"
#include "core/mem/gpu_staging.h"
#include "core/mem/zcopy.h"
#include "core/msg/active_message.h"
#include "core/msg/match.h"
#include "core/msg/orphans.h"
#include "core/msg/recv_data.h"
#include "core/msg/rndv_recv.h"
#include "core/msg/send.h"
#include "core/progress/progress_thread.h"
#include "core/report/report.h"
#include "core/rma/attach.h"
#include "core/rma/dormancy.h"
#include "core/rma/gpu_importers.h"
#include "core/rma/initiator.h"
#include "core/rma/region_name.h"
#include "core/rma/remap.h"
#include "core/rma/request.h"
#include "core/rma/run.h"
#include "core/rma/target.h"
#include "core/rma/target_guard.h"

#include <string.h>

static bool dispatch_windowed(struct peer *peer, struct packet packet, const void *data, size_t size);

static bool dispatch_other_packet(struct peer *peer, struct packet packet, const void *data, size_t size)
{
    if (packet.type & URGENT)
        progress_thread_linger(peer->mcax);
    switch (packet.type) {
    case PACKET_EAGER_MORE:
        return recv_on_eager_more(peer, packet, data, size);
    case PACKET_EAGER_ABORT:
        return recv_on_eager_abort(peer, packet);
    case PACKET_EAGER_REFUSAL:
        return send_on_eager_refusal(peer, packet);
    case PACKET_CREDIT:
        return send_on_credit(peer, packet);
    case PACKET_PAUSE:
        return send_on_pause(peer, packet);
    case PACKET_RTS:
        return match_on_rts(peer, packet, data, size);
    case PACKET_RTS_CANCEL:
        return match_on_rts_cancel(peer, packet);
    case PACKET_CTS:
        return send_on_cts(peer, packet);
    case PACKET_RKEY_REQUEST:
        return send_on_rkey_request(peer, packet);
    case PACKET_RKEY:
        return rndv_on_rkey(peer, packet, data, size);
    case PACKET_DATA:
        return rndv_on_data(peer, packet, data, size);
    case PACKET_DATA_ABORT:
        return rndv_on_data_abort(peer, packet);
    case PACKET_DATA_REFUSAL:
        return send_on_data_refusal(peer, packet);
    case PACKET_FIN:
        return send_on_fin(peer, packet);

    case PACKET_PUT:
        return target_on_put(peer, packet, data, size);
    case PACKET_PUTV:
        return target_on_putv(peer, packet, data, size);
    case PACKET_GET:
        return target_on_get(peer, packet, data, size);
    case PACKET_ATOMIC:
        return target_on_atomic(peer, packet, data, size);
    case PACKET_SIGNAL:
        return target_on_signal(peer, packet, data, size);
    case PACKET_RUN:
        return target_on_run(peer, packet, data, size);
    case PACKET_RUN_PUT_DATA:
        return target_on_run_put_data(peer, packet, data, size);
    case PACKET_WITHDRAW:
        return target_on_withdraw(peer, packet);
    case PACKET_WAKE: /* the poll that has delivered it also looks at the words that threads wait for */
        return true;
    case PACKET_GET_DATA:
        return initiator_on_get_data(peer, packet, data, size);
    case PACKET_RUN_GET_DATA:
        return run_on_get_data(peer, packet, data, size);
    case PACKET_ACK:
        return request_on_ack(peer, packet);
    case PACKET_WINDOW:
        return window_on_update(peer, packet);

    case PACKET_RELAY:
        return target_on_relay(peer, packet, data, size);
    case PACKET_RELAY_MESSAGE:
        return send_on_relay(peer, packet, data, size);
    case PACKET_RELAY_ANSWER:
        return relay_on_answer(peer, packet, data, size);
    default:
        return dispatch_windowed(peer, packet, data, size);
    }
}

static __attribute__((noinline)) bool dispatch_windowed(struct peer *peer, struct packet packet, const void *data,
                                                        size_t size)
{
    bool is_valid;
    switch (packet.type ^ IN_WINDOW) {
    case PACKET_DATA:
        is_valid = rndv_on_data(peer, packet, data, size);
        break;
    case PACKET_PUT:
        is_valid = target_on_put(peer, packet, data, size);
        break;
    case PACKET_PUTV:
        is_valid = target_on_putv(peer, packet, data, size);
        break;
    case PACKET_RUN_PUT_DATA:
        is_valid = target_on_run_put_data(peer, packet, data, size);
        break;
    case PACKET_GET_DATA:
        is_valid = initiator_on_get_data(peer, packet, data, size);
        break;
    case PACKET_RUN_GET_DATA:
        is_valid = run_on_get_data(peer, packet, data, size);
        break;
    default:
        return false;
    }
    return is_valid && window_on_received(peer, size);
}

static __attribute__((noinline)) bool dispatch_bundle(struct peer *peer, const char *data, size_t size)
{
    mcax_btl_header_t header;
    for (; size >= sizeof header; data += sizeof header, size -= sizeof header) {
        memcpy(&header, data, sizeof header);
        if (!dispatch_other_packet(peer, packet_decode(&header), data, 0))
            return false;
    }
    return size == 0;
}

/* Eager messages are the most frequent packets, so they skip the switch. */
inline bool dispatch_packet(struct peer *peer, const struct packet *packet, const void *data, size_t size)
{
    if (packet->type == PACKET_EAGER)
        return match_on_eager(peer, *packet, data, size);
    return packet->type == PACKET_BUNDLE ? dispatch_bundle(peer, data, size)
                                         : dispatch_other_packet(peer, *packet, data, size);
}

bool dispatch_place(struct peer *peer, struct packet packet, struct placement *placement)
{
    packet.type &= ~IN_WINDOW; /* a region of both kinds of memory can have its host bytes placed */
    if (packet.type == PACKET_PUTV)
        return target_place_putv(peer, packet, placement);
    if (placement->data->lead_size > 0)
        return false;
    switch (packet.type) {
    case PACKET_DATA:
        return rndv_place_data(peer, packet, placement);
    case PACKET_PUT:
        return target_place_put(peer, packet, placement);
    case PACKET_RUN_PUT_DATA:
        return target_place_run_put_data(peer, packet, placement);
    case PACKET_GET_DATA:
        return initiator_place_get_data(peer, packet, placement);
    case PACKET_RUN_GET_DATA:
        return run_place_get_data(peer, packet, placement);
    default:
        return false;
    }
}

void dispatch_place_fault(struct packet packet, const mcax_btl_pieces_t *rest)
{
    target_on_place_fault(packet, rest);
}

bool dispatch_frame(struct peer *peer, const struct frame *frame)
{
    switch (frame->type) {
    case FRAME_ATTACH:
        return grant_on_attach(peer, frame);
    case FRAME_ATTACHED:
        return attach_on_reply(peer, frame);
    case FRAME_REVOKE:
        return remote_on_revoke(peer, frame);
    case FRAME_REMAPPED:
        return remap_on_notice(peer, frame);
    case FRAME_EVICT:
        return importer_on_evict(peer, frame);
    case FRAME_RELAY_EVICT:
        return relay_on_evict(peer, frame);
    case FRAME_RELAY_EVICTED:
        return relay_on_evicted(peer, frame);
    case FRAME_EVICT_ALL:
        return importer_on_evict_all(peer, frame);
    case FRAME_EVICTED:
        return importers_on_evicted(peer, frame);
    case FRAME_DETACH:
        return grant_on_detach(peer, frame);
    case FRAME_DORMANCY:
        return grants_on_dormancy(peer, frame);
    default:
        return false;
    }
}

void dispatch_link_drained(struct peer *peer)
{
    grants_on_link_drained(peer);
}

/*
 * First the btl gives back the memory that its packets lie in, and transfers are halted. An operation that has a
 * transfer ends with that, and the later steps pass it over.
 */
void dispatch_peer_lost(struct peer *peer, bool has_gaps)
{
    btl_recall(peer, NULL);
    zcopy_halt(peer, MCAX_PEER_LOST, NULL, NULL);
    match_on_peer_lost(peer, has_gaps);
    peer_abandon_ops(peer);
    remotes_on_peer_lost(peer);
    grants_on_peer_lost(peer);
    if (peer->is_announced)
        callbacks_on_peer_lost(peer);
}

void dispatch_peer_gone(struct peer *peer)
{
    peer_abandon_ops(peer);
    grants_on_peer_gone(peer);
    dormancy_on_peer_gone(peer);
    orphans_on_peer_gone(peer);
    relay_on_peer_gone(peer);
}

struct peer_usage dispatch_peer_usage(const struct peer *peer)
{
    return (struct peer_usage){.has_transfers = peer_mem(peer)->transfers || peer_mem(peer)->imports > 0,
                               .has_grants = peer_rma(peer)->grants != NULL};
}

struct peer_label dispatch_peer_label(const struct peer *peer)
{
    return peer ? (struct peer_label){peer->id, peer->name.text} : (struct peer_label){MCAX_ANY_PEER, ""};
}

void dispatch_count_failure(mcax_t *mcax, mcax_peer_t id)
{
    struct peer *peer = peer_find_any(mcax, id);
    if (peer)
        peer->failures++;
}

void dispatch_clock_started(mcax_t *mcax, int64_t now)
{
    overdue_on_clock_started(mcax, now);
}

const char *dispatch_key_of_name(mcax_t *mcax, const char *name, size_t length)
{
    const mcax_region_t *region = region_find_by_name(mcax, name, length);
    return region ? region->key : NULL;
}

bool dispatch_gpu_exported(struct peer *peer, const mcax_gpu_memory_t *memory)
{
    return importers_add(peer, memory);
}

void dispatch_mapping_changed(struct gpu_mappings *set, uintptr_t address)
{
    remap_revoke(set, address);
}
