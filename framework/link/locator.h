/* A locator is what people type in place of an address, "HOST:PORT", or of a key, "HOST:PORT/NAME". */
#ifndef LINK_LOCATOR_H
#define LINK_LOCATOR_H

#include "link/address.h"
#include "mca/text.h"

enum { MAX_REGION_NAME = 255 };

struct locator {
    char host_name[MAX_HOST_NAME + 1]; /* in lower case, and without the brackets of an IPv6 address */
    struct host host;                  /* its size is 0 unless `host_name` is an IP address */
    uint16_t port;
    char region[MAX_REGION_NAME + 1]; /* empty if none was given */
};

/* Whether `text` is meant as a locator, and not as an address or a key. It may still be malformed. Accepts NULL. */
bool locator_is_meant(const char *text);
/* Ignores white space around the text, and a "tcp://" before it. Fails with MCAX_INVALID. */
mcax_status_t locator_parse(const char *text, struct locator *locator);
/* Copies a region's name without the white space around it. Fails with MCAX_INVALID. */
mcax_status_t region_name_parse(struct slice text, char name[MAX_REGION_NAME + 1]);

/* "HOST:PORT", with brackets where they are needed. It is returned by value, so that it can be used as an argument. */
struct locator_text {
    char text[MAX_HOST_NAME + sizeof "[]:65535"];
};
struct locator_text locator_text(const struct locator *locator);
/* The same for an address's host name, or its first IP address other than loopback. Loopback is the last resort. */
struct locator_text locator_text_of_address(const struct address *address);

#endif
