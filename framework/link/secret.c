/* Reads secret_file, and hashes with its secret. */
#include "link/secret.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#define HOW_TO_MAKE_ONE "`head -c 32 /dev/urandom | base64 > FILE` makes one"

_Static_assert(sizeof(struct secret) == crypto_hash_sha256_BYTES && PROOF_SIZE == crypto_auth_hmacsha256_BYTES,
               "both are SHA-256 hashes");

/* Returns how many bytes were read, or -1 with errno set. */
static ssize_t read_file(const char *path, unsigned char *bytes, size_t capacity)
{
    const int fd = TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY));
    if (fd < 0)
        return -1;
    size_t size = 0;
    ssize_t got = 1;
    while (size < capacity && (got = TEMP_FAILURE_RETRY(read(fd, bytes + size, capacity - size))) > 0)
        size += (size_t)got;
    const int error = errno;
    close(fd);
    errno = error;
    return got < 0 ? -1 : (ssize_t)size;
}

/*
 * Leaves out what editors and shells add to the same secret: a byte order mark, white space, and the NUL bytes of ASCII
 * that was saved as UTF-16. Returns the new size.
 */
static size_t normalise(unsigned char *bytes, size_t size)
{
    static const char *const marks[] = {"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"};
    size_t next = 0, kept = 0;
    for (size_t i = 0; i < sizeof marks / sizeof *marks; i++)
        if (size >= strlen(marks[i]) && memcmp(bytes, marks[i], strlen(marks[i])) == 0)
            next = strlen(marks[i]);
    for (; next < size; next++)
        if (bytes[next] != '\0' && bytes[next] != ' ' && (bytes[next] < '\t' || bytes[next] > '\r'))
            bytes[kept++] = bytes[next];
    return kept;
}

static mcax_status_t hash_contents(const char *path, unsigned char *bytes, ssize_t got, struct secret *secret)
{
    if (got < 0 && errno == EISDIR)
        return mcax_fail(MCAX_INVALID, "secret_file is %s, which is a folder; name the file in it", path);
    if (got < 0) {
        const mcax_status_t status = mcax_fail_errno("cannot read secret_file, %s", path);
        return status == MCAX_SYSTEM ? MCAX_INVALID : status;
    }
    if (got > MAX_SECRET_FILE_SIZE)
        return mcax_fail(MCAX_INVALID, "secret_file, %s, has over %d bytes, so it is hardly a secret; " HOW_TO_MAKE_ONE,
                         path, MAX_SECRET_FILE_SIZE);
    const size_t size = normalise(bytes, (size_t)got);
    if (size == 0)
        return mcax_fail(MCAX_INVALID, "secret_file, %s, is empty; it must hold a secret, and " HOW_TO_MAKE_ONE, path);
    if (size < MIN_SECRET_SIZE)
        return mcax_fail(MCAX_INVALID,
                         "the secret in secret_file, %s, is too short; it needs %d bytes besides white space, "
                         "and " HOW_TO_MAKE_ONE,
                         path, MIN_SECRET_SIZE);
    crypto_hash_sha256(secret->key, bytes, size);
    return MCAX_OK;
}

mcax_status_t secret_read(const char *path, struct secret *secret)
{
    if (sodium_init() < 0)
        return mcax_fail(MCAX_SYSTEM, "cannot initialise libsodium, which secret_file needs");
    unsigned char bytes[MAX_SECRET_FILE_SIZE + 1];
    const mcax_status_t status = hash_contents(path, bytes, read_file(path, bytes, sizeof bytes), secret);
    sodium_memzero(bytes, sizeof bytes);
    return status;
}

struct proof secret_prove(const struct secret *secret, enum prover prover, const struct proof *challenge,
                          const void *message, size_t size)
{
    crypto_auth_hmacsha256_state state;
    struct proof proof;
    crypto_auth_hmacsha256_init(&state, secret->key, sizeof secret->key);
    crypto_auth_hmacsha256_update(&state, &(unsigned char){(unsigned char)prover}, 1);
    crypto_auth_hmacsha256_update(&state, challenge->bytes, sizeof challenge->bytes);
    crypto_auth_hmacsha256_update(&state, message, size);
    crypto_auth_hmacsha256_final(&state, proof.bytes);
    return proof;
}

bool proofs_are_equal(const struct proof *a, const struct proof *b)
{
    return sodium_memcmp(a->bytes, b->bytes, sizeof a->bytes) == 0;
}
