/* Parses what people type to name a TCP endpoint, "HOST:PORT", or a region behind one, "HOST:PORT/NAME". */
#ifndef LINK_ENDPOINT_H
#define LINK_ENDPOINT_H

#include "link/address.h"
#include "mca/text.h"

enum { MAX_REGION_NAME = 255 };

struct endpoint {
    char host_name[MAX_HOST_NAME + 1]; /* in lower case, and without the brackets of an IPv6 address */
    struct host host;                  /* its size is 0 unless `host_name` is an IP address */
    uint16_t port;
    char region[MAX_REGION_NAME + 1]; /* empty if none was given */
};

/* Whether `text` is meant as an endpoint, and not as an address or a key. It may still be malformed. Accepts NULL. */
bool endpoint_is_meant(const char *text);
/* Ignores white space around the text, and a "tcp://" before it. Fails with MCAX_INVALID. */
mcax_status_t endpoint_parse(const char *text, struct endpoint *endpoint);
/* Copies a region's name without the white space around it. Fails with MCAX_INVALID. */
mcax_status_t region_name_parse(struct slice text, char name[MAX_REGION_NAME + 1]);

/* "HOST:PORT", with brackets where they are needed. It is returned by value, so that it can be used as an argument. */
struct endpoint_text {
    char text[MAX_HOST_NAME + sizeof "[]:65535"];
};
struct endpoint_text endpoint_text(const struct endpoint *endpoint);

#endif
