/*
 * The frames of a look-up, which turns HOST:PORT into an address, or HOST:PORT/NAME into a key. It has a connection of
 * its own, which ends after these four frames:
 *
 *     caller                                                listener
 *     FRAME_LOOKUP: the wire version                 ->
 *                                                    <-     FRAME_CHALLENGE: random bytes
 *     FRAME_QUERY: proof, random bytes, the name     ->
 *                                                    <-     FRAME_ANSWER: proof, the address or the key
 *
 * The caller's proof hashes the challenge and the rest of the query. The listener's hashes the caller's proof, and so
 * both sides' random bytes and the name, and the answer. Each is therefore good for one connection only. The caller
 * proves first, so that a stranger who calls gets no hash against which to try guesses. Neither proof covers the IP
 * address or the port, which NAT and tunnels change. So a program that the caller dials can relay the exchange to a
 * real listener, and read the answer.
 *
 * A listener that will not answer sends FRAME_DENIAL or FRAME_REFUSAL in place of its next frame.
 */
#ifndef CORE_PEER_LOOKUP_WIRE_H
#define CORE_PEER_LOOKUP_WIRE_H

#include "core/peer/wire.h"
#include "link/locator.h"
#include "link/secret.h"

struct query_frame {
    struct proof proof;
    uint8_t random[PROOF_SIZE];
    char name[MAX_REGION_NAME]; /* as long as the frame's size says, and not terminated. Empty asks for the address */
};

struct answer_frame {
    struct proof proof;
    char text[]; /* with its NUL. Empty if no region has the name */
};

/* The argument of FRAME_DENIAL. */
enum { DENIAL_NO_SECRET, DENIAL_WRONG_SECRET };

/* `size` is that of the whole frame's body, in both. */

static inline struct proof query_proof(const struct secret *secret, const struct proof *challenge,
                                       const struct query_frame *query, size_t size)
{
    return secret_prove(secret, PROVER_CALLER, challenge, (const char *)query + sizeof query->proof,
                        size - sizeof query->proof);
}

static inline struct proof answer_proof(const struct secret *secret, const struct proof *callers,
                                        const struct answer_frame *answer, size_t size)
{
    return secret_prove(secret, PROVER_LISTENER, callers, answer->text, size - sizeof answer->proof);
}

#endif
