/*
 * Writes the first inputs of the fuzzers of addresses, frames and packets, into the folders found-NAME. They are made
 * from wire.h, and each is tried on a victim, so a seed that the protocol has left behind makes this program fail.
 */
#include "link/address.h"
#include "tcp_victim.h"

#include <stdio.h>
#include <stdlib.h>

enum verdict { DROPS_PEER, KEEPS_PEER };
enum { PEERS_OP = 5, HALF = VICTIM_SIZE / 2 };

static struct victim ids; /* a victim that has been closed */
static const char filler[255];

/* ---- The seed that is being made ---- */

static struct {
    uint8_t bytes[16384];
    size_t size;
} seed;

static void append(const void *data, size_t size)
{
    if (size > 0)
        memcpy(seed.bytes + seed.size, data, size);
    seed.size += size;
}

static void add_packet(struct packet packet, const void *data, size_t size)
{
    const mcax_btl_header_t header = packet_encode(packet);
    append(&(uint8_t){(uint8_t)size}, 1);
    append(&header, sizeof header);
    append(data, size);
}

static void add_header(struct packet packet)
{
    add_packet(packet, NULL, 0);
}

static void add_frame(enum frame_type type, uint8_t argument, const void *body, size_t size)
{
    append(&(struct frame_header){type, argument, (uint16_t)size}, sizeof(struct frame_header));
    append(body, size);
}

static _Noreturn void fail(const char *name, const char *problem)
{
    fprintf(stderr, "the seed %s %s\n", name, problem);
    exit(EXIT_FAILURE);
}

static void save(const char *fuzzer, const char *name)
{
    char path[100];
    snprintf(path, sizeof path, "found-%s/seed-%s", fuzzer, name);
    FILE *file = fopen(path, "we");
    if (!file || fwrite(seed.bytes, seed.size, 1, file) != 1 || fclose(file) != 0)
        fail(path, "cannot be written");
    seed.size = 0;
}

typedef bool take_fn(const struct victim *victim, const uint8_t *data, size_t size);

static void try_and_save(const char *fuzzer, take_fn *take, const char *name, enum verdict verdict)
{
    struct victim victim;
    victim_open(&victim);
    const bool is_connected = take(&victim, seed.bytes, seed.size);
    victim_close(&victim);
    if (is_connected != (verdict == KEEPS_PEER))
        fail(name, is_connected ? "was accepted" : "made the victim drop its peer");
    save(fuzzer, name);
}

/* The same packets must have the same effect in each kind of frame of the tcp btl. */
static void save_streams(const char *name, enum verdict verdict)
{
    const __typeof__(seed) packets = seed;
    if (4 * packets.size > sizeof seed.bytes)
        fail(name, "is too long");
    for (unsigned kind = 0; kind < FRAME_KINDS; kind++) {
        char full_name[64];
        snprintf(full_name, sizeof full_name, "%s-%u", name, kind);
        seed.size = stream_of_packets(kind, packets.bytes, packets.size, seed.bytes);
        try_and_save("stream", victim_take_stream, full_name, verdict);
    }
    seed = packets;
}

static void save_packets(const char *name, enum verdict verdict)
{
    save_streams(name, verdict);
    try_and_save("packets", victim_take_packets, name, verdict);
}

static void save_frames(const char *name, enum verdict verdict)
{
    try_and_save("frames", victim_take_frames, name, verdict);
}

/* ---- Packets ---- */

static void make_message_seeds(void)
{
    add_packet((struct packet){PACKET_EAGER, .op = 1, .a = 0, .b = 12}, filler, 4);
    add_packet((struct packet){PACKET_EAGER_MORE, .op = 1}, filler, 8);
    add_header((struct packet){PACKET_RTS, .op = 7, .a = 1, .b = 5000});
    add_header((struct packet){PACKET_RTS_CANCEL, .op = 7, .a = 1});
    add_header((struct packet){PACKET_CTS, .op = ids.ops[SEND], .a = 9, .b = 100});
    add_header((struct packet){PACKET_CREDIT, .a = 64});
    save_packets("messages", KEEPS_PEER);

    for (uint64_t tag = 0; tag < 2; tag++) {
        add_packet((struct packet){PACKET_EAGER, .op = 1, .a = tag, .b = 12}, filler, 4);
        add_header((struct packet){PACKET_EAGER_ABORT, .op = 1});
    }
    add_header((struct packet){PACKET_EAGER_REFUSAL, .op = 1});
    add_header((struct packet){PACKET_DATA_REFUSAL, .op = ids.ops[SEND], .a = 9});
    add_header((struct packet){PACKET_FIN, .detail = -MCAX_CANCELLED, .op = ids.ops[SEND]});
    save_packets("aborted-messages", KEEPS_PEER);

    add_header((struct packet){PACKET_RTS, RTS_RKEY_ON_REQUEST, .op = 7, .a = 0, .b = 5000});
    add_packet((struct packet){PACKET_RKEY, RTS_HAS_RKEY | RTS_WANTS_CONFIRMATION, .op = ids.ops[RECV]}, filler, 8);
    add_packet((struct packet){PACKET_DATA, .op = ids.ops[RECV]}, filler, 100);
    save_packets("rkey-on-request", KEEPS_PEER);
    add_header((struct packet){PACKET_RKEY_REQUEST, .op = ids.ops[SEND], .a = 9});
    save_packets("rkey-that-was-not-offered", DROPS_PEER);
    add_header((struct packet){PACKET_CTS, .op = ids.ops[SEND], .a = 9, .b = 0});
    save_packets("confirmation-that-was-not-offered", DROPS_PEER);

    add_header((struct packet){PACKET_PAUSE, .a = 5});
    add_header((struct packet){PACKET_PAUSE, .a = NO_TAG});
    add_header((struct packet){PACKET_PAUSE, .a = 0});
    add_header((struct packet){PACKET_CREDIT, .a = 4096});
    const mcax_btl_header_t bundle[] = {packet_encode((struct packet){PACKET_PAUSE, .a = 7}),
                                        packet_encode((struct packet){PACKET_RTS, .op = 7, .a = 7, .b = 5000})};
    add_packet((struct packet){.type = PACKET_BUNDLE}, bundle, sizeof bundle);
    save_packets("pauses", KEEPS_PEER);

    add_packet((struct packet){PACKET_EAGER, .a = 0, .b = 4}, filler, 4);
    for (uint32_t op = 7; op < 10; op++)
        add_header((struct packet){PACKET_RTS, RTS_LACKS_CREDIT, op, 1, op < 9 ? 8 : 3000});
    add_header((struct packet){PACKET_RTS_CANCEL, .op = 8, .a = 1});
    add_packet((struct packet){PACKET_EAGER, .a = 2, .b = 4}, filler, 4);
    add_header((struct packet){PACKET_RTS, RTS_LACKS_CREDIT, 10, 2, 8});
    save_packets("prefetches", KEEPS_PEER);

    add_header((struct packet){PACKET_RTS, RTS_LACKS_CREDIT, 7, 1, (uint64_t)-ENVELOPE_COST});
    save_packets("size-that-wraps", DROPS_PEER);
}

static void make_request_seeds(void)
{
    const struct atomic add = {.value = 1, .op = MCAX_ADD, .width = 8};
    const struct {
        struct putv_entry entry;
        char bytes[8];
    } putv = {{16, 8}, "1234567"};
    add_packet((struct packet){PACKET_PUT, true, PEERS_OP, ids.grants[FLAT], 8}, filler, 8);
    add_packet((struct packet){PACKET_PUTV, true, PEERS_OP, ids.grants[FLAT], 1}, &putv, sizeof putv);
    add_packet((struct packet){PACKET_GET, 0, PEERS_OP, ids.grants[FLAT], 0}, &(mcax_span_t){0, 8, 99}, 24);
    add_packet((struct packet){PACKET_ATOMIC, 0, PEERS_OP, ids.grants[FLAT], 8}, &add, sizeof add);
    save_packets("requests", KEEPS_PEER);

    add_packet((struct packet){PACKET_PUT, false, PEERS_OP, ids.grants[RANGES], HALF}, filler, 20);
    add_packet((struct packet){PACKET_SIGNAL, 0, PEERS_OP, ids.grants[RANGES], HALF + 8}, &add, sizeof add);
    add_header((struct packet){.type = PACKET_WAKE});
    save_packets("signal", KEEPS_PEER);

    add_packet((struct packet){PACKET_PUT, true, PEERS_OP, ids.grants[RANGES], HALF - 1}, filler, 2);
    save_packets("put-across-ranges", DROPS_PEER);
}

static void make_window_seeds(void)
{
    add_packet((struct packet){PACKET_PUT | IN_WINDOW, true, PEERS_OP, ids.grants[FLAT], 8}, filler, 8);
    add_packet((struct packet){PACKET_GET_DATA | IN_WINDOW, false, ids.ops[GET], 0, 0}, filler, 150);
    add_packet((struct packet){PACKET_RUN_GET_DATA | IN_WINDOW, false, .op = ids.ops[READ_RUN]}, filler, 50);
    add_packet((struct packet){PACKET_GET, WANTS_WINDOW, PEERS_OP, ids.grants[FLAT], 0}, &(mcax_span_t){0, 8, 99}, 24);
    add_header((struct packet){PACKET_CTS, WANTS_WINDOW, ids.ops[SEND], 9, 100});
    add_header((struct packet){PACKET_WINDOW, .a = 0});
    save_packets("window", KEEPS_PEER);

    add_header((struct packet){PACKET_WINDOW, .a = STAGING_WINDOW});
    save_packets("window-that-was-not-used", DROPS_PEER);

    add_packet((struct packet){PACKET_EAGER | IN_WINDOW, .a = 0, .b = 4}, filler, 4);
    save_packets("eager-message-in-window", DROPS_PEER);
}

/* 240 bytes, from which it selects 200. Its pieces cross from one range into the next, and the last ends the region. */
static const struct run {
    struct run_description description;
    mcax_stride_t strides[2];
    mcax_span_t spans[2];
} good_run = {{.start = 40, .length = 200, .stride_count = 2, .outer = 1},
              {{2, 0, HALF - 215}, {3, 0, 100}},
              {{0, 10, 15}, {0, HALF - 10, 25}}};

static void add_run(bool is_put, const struct run *run)
{
    add_packet((struct packet){PACKET_RUN, is_put, PEERS_OP, ids.grants[RANGES], 0}, run, sizeof *run);
}

static void make_run_seeds(void)
{
    add_run(false, &good_run);
    add_run(true, &good_run);
    add_packet((struct packet){PACKET_RUN_PUT_DATA, false, .op = PEERS_OP}, filler, 77);
    add_packet((struct packet){PACKET_RUN_PUT_DATA, true, .op = PEERS_OP}, filler, 123);
    add_run(true, &good_run);
    add_header((struct packet){PACKET_WITHDRAW, .op = PEERS_OP});
    save_packets("runs", KEEPS_PEER);

    struct run run = good_run;
    run.spans[1].remote++;
    add_run(true, &run);
    save_packets("run-past-the-region", DROPS_PEER);

    run = good_run;
    run.strides[1].remote = (uint64_t)1 << 63;
    add_run(true, &run);
    save_packets("run-that-wraps", DROPS_PEER);

    add_run(true, &good_run);
    add_packet((struct packet){PACKET_RUN_PUT_DATA, true, .op = PEERS_OP}, filler, 201);
    save_packets("run-with-too-many-bytes", DROPS_PEER);
}

static void add_relay(enum packet_type type, uint64_t source, struct relay_request request, mcax_span_t span)
{
    const struct {
        struct relay_request request;
        mcax_span_t span;
        char rkey[8];
    } body = {request, span, "an rkey"};
    add_packet((struct packet){type, 0, PEERS_OP, source, 4096}, &body, sizeof body);
}

/* The victim has only host memory, so it can answer a relay's request only where that names nothing any more. */
static void make_relay_seeds(void)
{
    const struct relay_request request = {.span_count = 1, .rkey_size = 8};
    const mcax_span_t span = {16, 8, 99};
    add_relay(PACKET_RELAY, 0, request, span);
    add_relay(PACKET_RELAY_MESSAGE, ids.ops[GET], request, span);
    add_header((struct packet){PACKET_RTS, RTS_IS_GPU | RELAY_OFFERED << RTS_RELAY_SHIFT, 7, 0, 5000});
    save_packets("relay", KEEPS_PEER);

    add_relay(PACKET_RELAY, ids.grants[FLAT], request, span);
    save_packets("relay-of-host-region", DROPS_PEER);
    add_relay(PACKET_RELAY_MESSAGE, ids.ops[SEND], request, span);
    save_packets("relay-of-host-message", DROPS_PEER);
    add_relay(PACKET_RELAY, 0, (struct relay_request){.span_count = 2, .rkey_size = 8}, span);
    save_packets("relay-that-lacks-spans", DROPS_PEER);
    add_relay(PACKET_RELAY, 0, (struct relay_request){.span_count = 0, .rkey_size = 32}, span);
    save_packets("relay-without-spans", DROPS_PEER);
    add_relay(PACKET_RELAY, 0, request, (mcax_span_t){4000, 8, 97});
    save_packets("relay-past-the-buffer", DROPS_PEER);
    add_relay(PACKET_RELAY, 0, request, (mcax_span_t){UINT64_MAX, 8, 2});
    save_packets("relay-that-wraps", DROPS_PEER);
    add_packet((struct packet){PACKET_RELAY_ANSWER, -MCAX_UNREACHABLE, .op = ids.ops[GET]}, "%s%n", 4);
    save_packets("relay-answer-to-nothing", DROPS_PEER);

    add_frame(FRAME_RELAY_EVICT, 0, &(struct eviction){1, 4096, 4096}, sizeof(struct eviction));
    save_frames("relay-eviction", KEEPS_PEER);
    add_frame(FRAME_RELAY_EVICTED, 0, &(uint64_t){ids.ops[GET]}, sizeof(uint64_t));
    save_frames("relay-eviction-of-nothing", DROPS_PEER);
}

static void make_answer_seeds(void)
{
    add_packet((struct packet){PACKET_GET_DATA, false, ids.ops[GET], 0, 0}, filler, 150);
    add_packet((struct packet){PACKET_GET_DATA, true, ids.ops[GET], 1, 50}, filler, 50);
    add_packet((struct packet){PACKET_RUN_GET_DATA, false, .op = ids.ops[READ_RUN]}, filler, 50);
    add_packet((struct packet){PACKET_RUN_GET_DATA, true, .op = ids.ops[READ_RUN]}, filler, 70);
    add_header((struct packet){PACKET_ACK, .op = ids.ops[ATOMIC], .a = 1});
    add_header((struct packet){PACKET_ACK, .op = ids.ops[WRITE_RUN]});
    add_header((struct packet){PACKET_ACK, -MCAX_REVOKED, .op = ids.ops[SIGNAL]});
    add_packet((struct packet){PACKET_GET_DATA, true, .op = ids.ops[ABORTED_GET]}, filler, 100);
    add_header((struct packet){PACKET_ACK, -MCAX_CANCELLED, .op = ids.ops[ABORTED_GET]});
    save_packets("answers", KEEPS_PEER);

    add_packet((struct packet){PACKET_RUN_GET_DATA, true, .op = ids.ops[READ_RUN]}, filler, 121);
    save_packets("answer-with-too-many-bytes", DROPS_PEER);
}

/* ---- Frames ---- */

/* One frame of the answer to a late attach, with one range. The range has an rkey of 5 bytes, or that much text. */
static void add_attached(enum victim_region kind, struct range_entry entry)
{
    struct {
        struct attach_reply reply;
        struct range_entry entry;
        char rkey[8];
    } body = {{ids.late_remotes[kind], 77, MCAX_OK, kind == FLAT ? 1 : 2}, entry, "rkey!"};
    body.entry.rkey_size = 5;
    add_frame(FRAME_ATTACHED, 0, &body, sizeof body);
}

static void make_frame_seeds(void)
{
    add_frame(FRAME_HELLO, 0, &(struct hello){.wire_version = WIRE_VERSION}, offsetof(struct hello, btls));
    save_frames("hello", DROPS_PEER);

    add_frame(FRAME_HEARTBEAT, 0, &(struct heartbeat){.packets_sent = 1}, sizeof(struct heartbeat));
    add_frame(FRAME_ATTACH, 0, &(struct attach_request){ids.regions[FLAT], .remote = 1}, sizeof(struct attach_request));
    add_frame(FRAME_EVICT_ALL, 0, &(uint64_t){1}, sizeof(uint64_t));
    add_frame(FRAME_EVICTED, 0, &(uint64_t){1}, sizeof(uint64_t));
    add_frame(FRAME_EVICT, 0, &(struct eviction){1, 0, 8}, sizeof(struct eviction));
    add_frame(FRAME_REVOKE, 0, &ids.remotes[RANGES], sizeof(uint64_t));
    add_frame(FRAME_REVOKE, 0, &ids.late_remotes[FLAT], sizeof(uint64_t));
    add_frame(FRAME_DETACH, 0, &ids.grants[RANGES], sizeof(uint64_t));
    add_frame(FRAME_BLOB, 0, "blob", 4);
    save_frames("regions", KEEPS_PEER);

    add_frame(FRAME_REMAPPED, 0, &ids.remotes[RANGES], sizeof(uint64_t));
    add_frame(FRAME_REMAPPED, 0, &ids.late_remotes[FLAT], sizeof(uint64_t));
    save_frames("remapped-regions", KEEPS_PEER);

    add_attached(RANGES, (struct range_entry){HALF, .has_rkey = true});
    add_attached(FLAT, (struct range_entry){VICTIM_SIZE, .misalignment = 4});
    add_attached(RANGES, (struct range_entry){HALF, .gpu = REGION_ON_GPU});
    save_frames("attaches", KEEPS_PEER);

    add_attached(RANGES, (struct range_entry){.size = HALF});
    add_attached(RANGES, (struct range_entry){.size = HALF - 1});
    save_frames("ranges-that-fall-short", DROPS_PEER);

    add_frame(FRAME_ATTACHED, 0, &(struct attach_reply){ids.late_remotes[RANGES], .status = MCAX_DENIED},
              sizeof(struct attach_reply));
    save_frames("refused-attach", KEEPS_PEER);

    add_frame(FRAME_DORMANCY, FILE_IS_SENT, NULL, 0);
    save_frames("dormancy", KEEPS_PEER);
    add_frame(FRAME_DORMANCY, FILE_IS_SENT | FILE_IS_SHORT, NULL, 0);
    save_frames("short-dormancy", DROPS_PEER);
    add_frame(FRAME_DORMANCY, FILE_IS_SENT | FILE_IS_UNSEALED, NULL, 0);
    save_frames("unsealed-dormancy", DROPS_PEER);

    const struct socket_offer offer = {{1}, .targets = {{{4, {127, 0, 0, 1}}, 1}, {{16, {[15] = 1}}, 1}}};
    const size_t offer_size = offsetof(struct socket_offer, targets) + 2 * sizeof *offer.targets;
    add_frame(FRAME_SOCKET_OFFER, 0, &offer, offer_size);
    save_frames("socket-offer", KEEPS_PEER);
    add_frame(FRAME_SOCKET_OFFER, 0, &offer, offer_size + sizeof *offer.targets);
    save_frames("socket-offer-without-target", DROPS_PEER);
    add_frame(FRAME_SOCKET_REQUEST, 0, &(struct socket_notice){0}, sizeof(struct socket_notice));
    add_frame(FRAME_SOCKET_REQUEST, 0, &offer.notice, sizeof offer.notice);
    add_frame(FRAME_SOCKET_FAILURE, 0, &offer, sizeof offer.notice + 4);
    save_frames("socket-requests", KEEPS_PEER);
    add_frame(FRAME_SOCKET_REQUEST, 0, &(struct socket_notice){MCAX_BTL_MAX_SOCKETS}, sizeof(struct socket_notice));
    save_frames("socket-past-the-last", DROPS_PEER);
    add_frame(FRAME_SOCKET_HELLO, 0, &(struct socket_hello){.peer = ids.peer}, sizeof(struct socket_hello));
    save_frames("socket-hello", DROPS_PEER);

    add_frame(FRAME_REASON, 0, "%s%n", 4);
    add_frame(FRAME_CLOSE, 0, &(uint64_t){0}, sizeof(uint64_t));
    save_frames("close", DROPS_PEER);
}

/* ---- Addresses and keys. The fuzzer adds the checksum ---- */

static void save_text(const char *name, char *text)
{
    enum { CHECKSUM_DIGITS = 16 };
    append(text, strlen(text) - CHECKSUM_DIGITS);
    free(text);
    save("addresses", name);
}

int main(void)
{
    const struct key key = {{1, {2, 3}, "/run", 2, 8080, .hosts = {{4, {127, 0, 0, 1}}, {16, {[15] = 1}}}},
                            .shape = {VICTIM_SIZE, 2, MCAX_READ, .flags = SHAPE_IS_LIST | SHAPE_IS_UNIFORM}};
    save_text("address", address_format(&key.owner));
    save_text("key", key_format(&key));
    save_text("advertised", key_format(&(struct key){.owner = {1, {2, 3}, "/run", .port = 80, .host_name = "node"}}));

    victim_open(&ids);
    victim_close(&ids);
    make_message_seeds();
    make_request_seeds();
    make_window_seeds();
    make_run_seeds();
    make_relay_seeds();
    make_answer_seeds();
    make_frame_seeds();
    puts("the victim treats each seed as it should");
    return EXIT_SUCCESS;
}
