/* Addresses and keys, and the one word of text that each travels as. */
#ifndef LINK_ADDRESS_H
#define LINK_ADDRESS_H

#include <mcax/component.h>

/* Covers addresses, keys, control frames and packets. Peers of different versions refuse each other. */
enum { WIRE_VERSION = 1 };

/* What sockaddr_un leaves of a path after "/mcax-<id>". */
enum { MAX_SOCKET_DIR = 85 };

enum { MAX_HOSTS = 8 };

/* An IPv4 or IPv6 address. */
struct host {
    uint8_t size; /* 4 or 16 */
    uint8_t bytes[16];
};

struct address {
    uint64_t context;
    uint64_t secret[2];
    char socket_dir[MAX_SOCKET_DIR + 1]; /* empty for an abstract socket */
    uint8_t host_count;                  /* 0 where it does not listen on TCP */
    uint16_t port;
    struct host hosts[MAX_HOSTS];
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
