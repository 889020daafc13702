/* Addresses and keys, and the one word of text that each travels as. */
#ifndef LINK_ADDRESS_H
#define LINK_ADDRESS_H

#include <mcax/component.h>

/* Covers addresses, keys, control frames and packets. Peers of different versions refuse each other. */
enum { WIRE_VERSION = 1 };

/* What sockaddr_un leaves of a path after "/mcax-<id>". */
enum { MAX_SOCKET_DIR = 85 };

struct address {
    uint64_t context;
    uint64_t secret[2];
    char socket_dir[MAX_SOCKET_DIR + 1]; /* empty for an abstract socket */
};

struct key {
    struct address owner;
    uint64_t region, secret;
};

/* The caller frees the text. NULL when out of memory. */
char *address_format(const struct address *address);
char *key_format(const struct key *key);

mcax_status_t address_parse(const char *text, struct address *address);
mcax_status_t key_parse(const char *text, struct key *key);

#endif
