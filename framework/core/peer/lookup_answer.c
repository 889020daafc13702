/*
 * The listener's side of a look-up. Between its two frames the connection waits among the listener's incoming ones, so
 * the same limits on their number and their time apply, and nothing else is kept for it.
 */
#include "core/dispatch.h"
#include "core/peer/lookup.h"
#include "core/peer/lookup_wire.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

_Static_assert(sizeof(((struct link *)0)->challenge) == sizeof(struct proof), "a challenge has the size of a proof");

/* The socket's empty buffer takes the frame at once. If it does not, the caller sees a hang-up and dials again. */
static void send_last_frame(struct link *link, enum frame_type type, uint8_t argument, const void *body, size_t size)
{
    link_send(link, &(struct frame){type, argument, (uint16_t)size, body, -1});
    link_destroy(link);
}

static void deny(mcax_t *mcax, struct link *link, uint8_t denial)
{
    context_count(mcax, COUNT_LOOKUPS_DENIED, 1);
    struct host_text own = {""}, caller = {"this machine"};
    if (link->is_tcp)
        tcp_get_addresses(link->socket.fd, &own, &caller);
    mcax_log(mcax->instance, MCAX_LOG_INFO, "denied a look-up from %s: %s", caller.text,
             denial == DENIAL_NO_SECRET ? "secret_file is not set here" : "it has another secret than secret_file's");
    send_last_frame(link, FRAME_DENIAL, denial, NULL, 0);
}

static void send_challenge(mcax_t *mcax, struct link *link, const struct frame *frame)
{
    uint32_t version;
    memcpy(&version, frame->body, sizeof version);
    if (version != WIRE_VERSION) {
        char error[200];
        (void)snprintf(error, sizeof error,
                       "it has wire version %d, and the caller has wire version %u; install the same release of mcax "
                       "on both sides",
                       WIRE_VERSION, version);
        send_last_frame(link, FRAME_REFUSAL, 0, error, strlen(error));
    } else if (!*mcax->config.secret_file) {
        deny(mcax, link, DENIAL_NO_SECRET);
    } else {
        link->has_challenge = true;
        const struct frame challenge = {FRAME_CHALLENGE, 0, sizeof link->challenge, link->challenge, -1};
        if (getentropy(link->challenge, sizeof link->challenge) < 0 || link_send(link, &challenge) != MCAX_OK ||
            !listener_keep(&peers_of(mcax)->listener, link))
            link_destroy(link);
    }
}

static void send_answer(mcax_t *mcax, struct link *link, const struct proof *callers, const char *text)
{
    const size_t size = sizeof(struct answer_frame) + strlen(text) + 1;
    struct answer_frame *answer = malloc(size);
    if (!answer) {
        link_destroy(link);
        return;
    }
    memcpy(answer->text, text, strlen(text) + 1);
    answer->proof = answer_proof(&peers_of(mcax)->secret, callers, answer, size);
    context_count(mcax, COUNT_LOOKUPS_ANSWERED, 1);
    send_last_frame(link, FRAME_ANSWER, 0, answer, size);
    free(answer);
}

/* The name is not looked at before the proof has been checked, so a stranger cannot learn which names exist. */
static void check_query(mcax_t *mcax, struct link *link, const struct frame *frame)
{
    struct query_frame query;
    struct proof challenge;
    memcpy(&query, frame->body, frame->size);
    memcpy(challenge.bytes, link->challenge, sizeof challenge.bytes);
    const struct proof expected = query_proof(&peers_of(mcax)->secret, &challenge, &query, frame->size);
    if (!proofs_are_equal(&query.proof, &expected)) {
        deny(mcax, link, DENIAL_WRONG_SECRET);
        return;
    }
    const size_t length = frame->size - offsetof(struct query_frame, name);
    const char *text = length == 0 ? mcax->address_text : dispatch_key_of_name(mcax, query.name, length);
    send_answer(mcax, link, &expected, text ? text : "");
}

void lookup_answer(mcax_t *mcax, struct link *link, const struct frame *frame)
{
    if (!link->has_challenge && frame->size >= sizeof(uint32_t))
        send_challenge(mcax, link, frame);
    else if (link->has_challenge && frame->type == FRAME_QUERY && frame->size >= offsetof(struct query_frame, name) &&
             frame->size <= sizeof(struct query_frame))
        check_query(mcax, link, frame);
    else
        link_destroy(link);
}
