/* The secret of secret_file, and the keyed hash (libsodium's HMAC-SHA-256) by which a side proves that it has it. */
#ifndef LINK_SECRET_H
#define LINK_SECRET_H

#include <mcax/component.h>

enum { MIN_SECRET_SIZE = 16, MAX_SECRET_FILE_SIZE = 4096, PROOF_SIZE = 32 };

struct secret {
    uint8_t key[32]; /* a hash of the file's contents */
};

struct proof {
    uint8_t bytes[PROOF_SIZE];
};

/* The two directions hash different text, so that one side's proof is useless as the other's. */
enum prover { PROVER_CALLER = 'C', PROVER_LISTENER = 'L' };

/* A missing, empty, short or long file gives MCAX_INVALID. No error message quotes the contents. */
mcax_status_t secret_read(const char *path, struct secret *secret);

/* The keyed hash of the prover, the challenge and the message, in that order. */
struct proof secret_prove(const struct secret *secret, enum prover prover, const struct proof *challenge,
                          const void *message, size_t size);
/* Takes the same time wherever the two differ. */
bool proofs_are_equal(const struct proof *a, const struct proof *b);

#endif
