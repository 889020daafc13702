/* A look-up frame by frame, against a caller and a listener that the cases play by hand. */
#include "core/peer/lookup_wire.h"
#include "link/link.h"
#include "names.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sodium.h>
#include <unistd.h>

struct raw_frame {
    struct frame_header header;
    uint8_t body[2000];
};

static void send_frame(int fd, enum frame_type type, const void *body, size_t size)
{
    struct raw_frame frame = {{type, 0, (uint16_t)size}};
    memcpy(frame.body, body, size);
    EXPECT_EQUAL(sizeof frame.header + size, send(fd, &frame, sizeof frame.header + size, MSG_NOSIGNAL));
}

/* Its type is 0 after a hang-up. No frame may hold the secret. */
static struct raw_frame receive_frame(int fd)
{
    struct raw_frame frame = {0};
    if (recv(fd, &frame.header, sizeof frame.header, MSG_WAITALL) <= 0)
        return frame;
    EXPECT_BELOW(sizeof frame.body, frame.header.size);
    if (frame.header.size > 0)
        EXPECT_EQUAL(frame.header.size, recv(fd, frame.body, frame.header.size, MSG_WAITALL));
    EXPECT(!memmem(frame.body, sizeof frame.body, SECRET, 8));
    return frame;
}

/* Fills in the proof at the start of a frame's body, without the library's help. */
static void sign(struct raw_frame *frame, char prover, const uint8_t *challenge)
{
    uint8_t key[crypto_hash_sha256_BYTES], text[1 + sizeof frame->body] = {(uint8_t)prover};
    crypto_hash_sha256(key, (const uint8_t *)SECRET, strlen(SECRET));
    memcpy(text + 1, frame->body, frame->header.size);
    memcpy(text + 1, challenge, PROOF_SIZE);
    crypto_auth_hmacsha256(frame->body, text, 1 + frame->header.size, key);
}

static void send_again(int fd, enum frame_type type, const struct raw_frame *frame)
{
    send_frame(fd, type, frame->body, frame->header.size);
}

static struct sockaddr_in loopback_at(int port)
{
    return (struct sockaddr_in){AF_INET, htons((uint16_t)port), {htonl(INADDR_LOOPBACK)}};
}

/* ---- Playing the caller ---- */

static int dial(const struct side *side)
{
    const struct sockaddr_in address = loopback_at(mcax_port(side->mcax));
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(connect(fd, (const struct sockaddr *)&address, sizeof address) == 0);
    return fd;
}

static int dial_for_challenge(const struct side *side, struct raw_frame *challenge)
{
    int fd = dial(side);
    send_frame(fd, FRAME_LOOKUP, &(uint32_t){WIRE_VERSION}, sizeof(uint32_t));
    *challenge = receive_frame(fd);
    EXPECT(challenge->header.type == FRAME_CHALLENGE && challenge->header.size == PROOF_SIZE);
    return fd;
}

static struct raw_frame query_for(char name, char prover, const struct raw_frame *challenge)
{
    struct raw_frame query = {{.size = offsetof(struct query_frame, name) + 1}};
    query.body[offsetof(struct query_frame, name)] = (uint8_t)name;
    sign(&query, prover, challenge->body);
    return query;
}

/* Sends the connection's last frame, and returns the only one that comes back. */
static struct raw_frame finish_with(int fd, enum frame_type type, const struct raw_frame *frame)
{
    send_again(fd, type, frame);
    const struct raw_frame reply = receive_frame(fd);
    EXPECT_EQUAL(0, receive_frame(fd).header.type);
    close(fd);
    return reply;
}

static void expect_denial(int fd, const struct raw_frame *query)
{
    const struct raw_frame reply = finish_with(fd, FRAME_QUERY, query);
    EXPECT(reply.header.type == FRAME_DENIAL && reply.header.size == 0 && reply.header.argument == DENIAL_WRONG_SECRET);
}

static void offer_stale_proofs(struct side *side)
{
    open_with_secret(side, SECRET, NULL);
    const char *key = mcax_region_key(name_new_region(side, "a", SMALL, 1));
    struct raw_frame challenge;
    int fd = dial_for_challenge(side, &challenge);
    const struct raw_frame good = query_for('a', 'C', &challenge), answer = finish_with(fd, FRAME_QUERY, &good);
    struct raw_frame expected = answer;
    sign(&expected, 'L', good.body);
    EXPECT(answer.header.type == FRAME_ANSWER && memcmp(answer.body, expected.body, PROOF_SIZE) == 0);
    EXPECT_TEXT(key, (const char *)answer.body + PROOF_SIZE);

    expect_denial(dial_for_challenge(side, &challenge), &good);
    fd = dial_for_challenge(side, &challenge);
    struct raw_frame query = query_for('a', 'L', &challenge);
    expect_denial(fd, &query);
    fd = dial_for_challenge(side, &challenge);
    query = query_for('b', 'C', &challenge);
    query.body[offsetof(struct query_frame, name)] = 'a';
    expect_denial(fd, &query);

    /* Without a challenge, a proof of the zeroes that stand in its place is worth nothing. */
    query = query_for('a', 'C', &(struct raw_frame){0});
    EXPECT(finish_with(dial(side), FRAME_QUERY, &query).header.type != FRAME_ANSWER);
    const struct raw_frame version = {{.size = sizeof(uint32_t)}, {WIRE_VERSION}};
    EXPECT_EQUAL(0, finish_with(dial_for_challenge(side, &challenge), FRAME_LOOKUP, &version).header.type);
    const struct raw_frame refusal = finish_with(dial(side), FRAME_LOOKUP, &(struct raw_frame){{.size = 4}, {99}});
    EXPECT(refusal.header.type == FRAME_REFUSAL && strstr((const char *)refusal.body, "wire version 99"));
    EXPECT(counter_of(side, "lookups_answered") == 1 && counter_of(side, "lookups_denied") == 3);
}

static void stall_after_challenges(struct side *side)
{
    enum { STALLERS = 400, MOST_KEPT = 256 };
    open_with_secret(side, SECRET, "connect_timeout=1000s");
    name_new_region(side, "a", SMALL, 1);
    struct pollfd stallers[STALLERS];
    struct raw_frame challenge;
    for (size_t i = 0; i < STALLERS; i++)
        stallers[i] = (struct pollfd){dial_for_challenge(side, &challenge), POLLIN};
    EXPECT_SOON(poll(stallers, STALLERS, 0) >= STALLERS - MOST_KEPT);
    expect_region(side, loopback_name(side, "/a").text, 1);

    struct side impatient = new_side(SECRET, "connect_timeout=200ms");
    EXPECT_EQUAL(0, receive_frame(dial_for_challenge(&impatient, &challenge)).header.type);
    close_context(&impatient);
}

/* ---- Playing the listener ---- */

static int listen_at_any_port(struct text *name, const char *rest)
{
    struct sockaddr_in address = loopback_at(0);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    EXPECT(bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 8) == 0 &&
           getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    *name = text_of("127.0.0.1:%d%s", ntohs(address.sin_port), rest);
    return fd;
}

static int accept_lookup(int listener)
{
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    EXPECT_EQUAL(FRAME_LOOKUP, receive_frame(fd).header.type);
    return fd;
}

/* The challenge is always the same, as that of a listener that replays would be. */
static int accept_query(int listener, struct raw_frame *query)
{
    int fd = accept_lookup(listener);
    send_frame(fd, FRAME_CHALLENGE, (uint8_t[PROOF_SIZE]){1}, PROOF_SIZE);
    *query = receive_frame(fd);
    EXPECT_EQUAL(FRAME_QUERY, query->header.type);
    return fd;
}

static struct raw_frame answer_with(const char *text, char prover, const struct raw_frame *query)
{
    struct raw_frame answer = {{.size = (uint16_t)(PROOF_SIZE + strlen(text) + 1)}};
    memcpy(answer.body + PROOF_SIZE, text, strlen(text) + 1);
    sign(&answer, prover, query->body);
    return answer;
}

static void answer_without_proof(struct side *side)
{
    enum { GOOD, REPLAYED, REFLECTED, CALLERS_ROLE, CHANGED, FORGERIES };
    open_with_secret(side, SECRET, NULL);
    struct text name;
    const int listener = listen_at_any_port(&name, "");
    struct raw_frame query, good = {0};
    for (int forgery = GOOD; forgery < FORGERIES; forgery++) {
        set_failure_note("forgery %d", forgery);
        OK(mcax_connect(side->mcax, name.text, &side->peer, side->done));
        const int fd = accept_query(listener, &query);
        struct raw_frame answer = answer_with(mcax_address(side->mcax), forgery == CALLERS_ROLE ? 'C' : 'L', &query);
        good = forgery == GOOD ? answer : good;
        answer.body[PROOF_SIZE] ^= forgery == CHANGED;
        finish_with(fd, FRAME_ANSWER, forgery == REPLAYED ? &good : forgery == REFLECTED ? &query : &answer);
        if (forgery == GOOD)
            OK(await(side->done));
        else
            EXPECT_FAILURE(MCAX_DENIED, "cannot prove", await(side->done));
    }
}

static void answer_with_old_key(struct side *side)
{
    open_with_secret(side, SECRET, NULL);
    mcax_region_t *old = name_new_region(side, "a", SMALL, 1);
    const struct text keys[] = {text_of("%s", mcax_region_key(old)),
                                text_of("%s", mcax_region_key(name_new_region(side, "a", SMALL, 2)))};
    OK(mcax_deregister(old, patience_ms()));
    struct text name;
    const int listener = listen_at_any_port(&name, "/a");
    mcax_remote_t *remote = NULL;
    OK(mcax_attach(side->mcax, name.text, &remote, side->done));
    close(accept_lookup(listener)); /* a hang-up is followed by another dial too */
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        struct raw_frame query;
        const int fd = accept_query(listener, &query);
        const struct raw_frame answer = answer_with(keys[i].text, 'L', &query);
        finish_with(fd, FRAME_ANSWER, &answer);
    }
    OK(await(side->done));
    expect_contents(side, remote, 2);
}

static void give_up_on_silence(struct side *side)
{
    struct text name;
    struct raw_frame query;
    const int listener = listen_at_any_port(&name, "/a");
    mcax_remote_t *remote = NULL;
    open_with_secret(side, SECRET, NULL);
    for (int aborts = 0; aborts <= 1; aborts++) {
        OK(mcax_attach(side->mcax, name.text, &remote, side->done));
        const int fd = accept_query(listener, &query);
        OK(aborts ? mcax_abort(side->done) : mcax_cancel(side->done));
        EXPECT_STATUS(MCAX_CANCELLED, mcax_wait(side->done, 0));
        EXPECT(receive_frame(fd).header.type == 0 && !remote);
    }

    OK(mcax_attach(side->mcax, name.text, &remote, side->done));
    EXPECT(write(accept_lookup(listener), "SSH-2.0-other\r\n", 15) == 15);
    EXPECT_FAILURE(MCAX_UNREACHABLE, "127.0.0.1: another program listens there", await(side->done));
    OK(mcax_attach(side->mcax, name.text, &remote, side->done));
    send_frame(accept_lookup(listener), FRAME_REFUSAL, "%n%s\033", 5);
    EXPECT_FAILURE(MCAX_UNREACHABLE, "%n%s\\x1b", await(side->done));

    OK(mcax_attach(side->mcax, name.text, &remote, side->done));
    accept_query(listener, &query);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    EXPECT_FAILURE(MCAX_CANCELLED, "being closed", mcax_wait(side->done, 0));
    EXPECT_STATUS(MCAX_INVALID, try_attach(side, name.text));

    struct side impatient = new_side(SECRET, "connect_timeout=100ms");
    EXPECT_FAILURE(MCAX_UNREACHABLE, "within connect_timeout (0.1 s)", try_attach(&impatient, name.text));
    close_context(&impatient);
}

const struct test_case protocol_cases[] = {
    {"listener_takes_only_a_fresh_proof", "A replayed, reflected or altered query gets nothing but a denial",
     offer_stale_proofs, NULL, BARE},
    {"caller_takes_only_a_fresh_proof", "A replayed, reflected or altered answer gives MCAX_DENIED",
     answer_without_proof, NULL, BARE},
    {"stalled_callers_are_bounded", "Callers that stop after the challenge are few, time out, and delay nobody",
     stall_after_challenges, NULL, BARE},
    {"attach_follows_a_name_that_has_moved", "If the key that was looked up is revoked, the name is looked up again",
     answer_with_old_key, NULL, BARE},
    {"unanswered_lookup_can_be_ended", "Cancel, abort, close, a stranger's greeting and the timeout each end a look-up",
     give_up_on_silence, NULL, BARE},
    {0},
};
