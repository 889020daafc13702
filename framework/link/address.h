/* A context's address and a region's key, and their encoding as text without white space, which is what users see. */
#ifndef LINK_ADDRESS_H
#define LINK_ADDRESS_H

#include <mcax/component.h>

/* The version of addresses, keys, control frames and packets. Peers of different versions refuse each other. */
enum { WIRE_VERSION = 2 };

/* The longest link_socket_dir: what fits in sockaddr_un beside the socket's own name, "/mcax-<id>". */
enum { MAX_SOCKET_DIR = 85 };

enum { MAX_HOSTS = 8, MAX_HOST_NAME = 254 };
/* All that a host name may hold, once it is in lower case. */
#define HOST_NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-._"

/* An IPv4 or IPv6 address. */
struct host {
    uint8_t size; /* 4 or 16 */
    uint8_t bytes[16];
};

/* An IP address and a TCP port. */
struct host_port {
    struct host host;
    uint16_t port;
};

/* Where a context listens, and what a peer must present to connect to it. */
struct address {
    uint64_t context;                    /* the context's id, which also names its Unix socket */
    uint64_t secret[2];                  /* a connecting peer sends it in its hello */
    char socket_dir[MAX_SOCKET_DIR + 1]; /* empty for an abstract socket */
    uint8_t host_count;                  /* 0 if the context does not listen on TCP, or has `host_name` */
    uint16_t port;
    struct host hosts[MAX_HOSTS];
    bool is_redirected;                /* see address_redirect. It is not encoded */
    char host_name[MAX_HOST_NAME + 1]; /* from link_advertise, for the side that dials to resolve; or empty */
};

/*
 * Makes this the only host and port to dial, since a look-up has just reached the context there. It may be a load
 * balancer's, so a dial that reaches another context is worth repeating.
 */
void address_redirect(struct address *address, const struct host *host, uint16_t port);

enum { MAX_RANGES = 1 << 20 };

/* DIRECT_ONLY: the target has set require_direct. */
enum { REGION_ON_HOST, REGION_ON_GPU, REGION_ON_GPU_DIRECT_ONLY };

enum {
    SHAPE_IS_LIST = 1,    /* it comes from mcax_register_ranges */
    SHAPE_IS_FLAT = 2,    /* at most one of its ranges is not empty */
    SHAPE_IS_UNIFORM = 4, /* all of its ranges have the same size, which is not 0 */
};

/* What an initiator needs to check an operation before the region is attached. */
struct region_shape {
    uint64_t size;
    uint32_t range_count;
    uint8_t access;
    uint8_t misalignment; /* the address of its first byte modulo 8, by which an atomic's alignment is checked */
    uint8_t gpu;          /* REGION_ON_*. It is on the host only if all of its ranges are */
    uint8_t flags;        /* SHAPE_* */
};

/* The contents of mcax_region_key: the owner's address, the region's id, and the secret that an attach must present. */
struct key {
    struct address owner;
    uint64_t region, secret;
    struct region_shape shape;
};

/* These return text that the caller frees, or NULL when out of memory. */
char *address_format(const struct address *address);
char *key_format(const struct key *key);

/* These ignore white space around the text. MCAX_INVALID: malformed. MCAX_UNREACHABLE: another wire version. */
mcax_status_t address_parse(const char *text, struct address *address);
mcax_status_t key_parse(const char *text, struct key *key);

#endif
