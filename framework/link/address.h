/* A context's address and a region's key, and their encoding as text without white space, which is what users see. */
#ifndef LINK_ADDRESS_H
#define LINK_ADDRESS_H

#include <mcax/component.h>

/* The version of addresses, keys, control frames and packets. Peers of different versions refuse each other. */
enum { WIRE_VERSION = 2 };

/* The longest link_socket_dir: what fits in sockaddr_un beside the socket's own name, "/mcax-<id>". */
enum { MAX_SOCKET_DIR = 85 };

enum { MAX_HOSTS = 8 };

/* An IPv4 or IPv6 address. */
struct host {
    uint8_t size; /* 4 or 16 */
    uint8_t bytes[16];
};

/* Where a context listens, and what a peer must present to connect to it. */
struct address {
    uint64_t context;                    /* the context's id, which also names its Unix socket */
    uint64_t secret[2];                  /* a connecting peer sends it in its hello */
    char socket_dir[MAX_SOCKET_DIR + 1]; /* empty for an abstract socket */
    uint8_t host_count;                  /* 0 if the context does not listen on TCP */
    uint16_t port;
    struct host hosts[MAX_HOSTS];
};

/* The contents of mcax_region_key: the owner's address, the region's id, and the secret that an attach must present. */
struct key {
    struct address owner;
    uint64_t region, secret;
};

/* These return text that the caller frees, or NULL when out of memory. */
char *address_format(const struct address *address);
char *key_format(const struct key *key);

/* These ignore white space around the text. MCAX_INVALID: malformed. MCAX_UNREACHABLE: another wire version. */
mcax_status_t address_parse(const char *text, struct address *address);
mcax_status_t key_parse(const char *text, struct key *key);

#endif
