/* The syntax of HOST:PORT and HOST:PORT/NAME. */
#include "link/locator.h"

#include "link/tcp.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Errors quote no more than this of the text. */
enum { MAX_QUOTED = 300 };

/*
 * An address or a key may gain a colon by damage, or from a label before it. It must then be neither quoted in an error
 * nor sent to a name server. It has more hexadecimal digits in a row than any label of a host name can.
 */
static bool holds_secret(const char *text)
{
    enum { LONGEST_LABEL = 63 };
    size_t digits = 0;
    for (; *text && *text != '/' && digits <= LONGEST_LABEL; text++)
        digits = strchr("0123456789abcdefABCDEF", *text) ? digits + 1 : *text == ':' ? digits : 0;
    return digits > LONGEST_LABEL;
}

bool locator_is_meant(const char *text)
{
    return text && strchr(text, ':') && !holds_secret(text);
}

mcax_status_t region_name_parse(struct slice text, char name[MAX_REGION_NAME + 1])
{
    text = slice_trim(text);
    if (slice_is_empty(text))
        return mcax_fail(MCAX_INVALID, "the region's name is empty");
    if (slice_length(text) > MAX_REGION_NAME)
        return mcax_fail(MCAX_INVALID, "the region's name has %zu bytes, and may have %d at most", slice_length(text),
                         MAX_REGION_NAME);
    for (const char *letter = text.start; letter < text.end; letter++)
        if ((unsigned char)*letter < ' ' || *letter == '\x7f')
            return mcax_fail(MCAX_INVALID, "the region's name \"%.*s\" has a control character", SLICE_ARGS(text));
    memcpy(name, text.start, slice_length(text));
    name[slice_length(text)] = '\0';
    return MCAX_OK;
}

/* The functions below return NULL, or a phrase that says what is wrong. */

static const char *parse_port(struct slice text, uint16_t *port)
{
    unsigned long value = 0;
    text = slice_trim(text);
    if (slice_is_empty(text))
        return "has no port";
    for (; !slice_is_empty(text) && *text.start >= '0' && *text.start <= '9' && value <= UINT16_MAX; text.start++)
        value = value * 10 + (unsigned long)(*text.start - '0');
    *port = (uint16_t)value;
    return slice_is_empty(text) && value >= 1 && value <= UINT16_MAX ? NULL
                                                                     : "has a port that is no number from 1 to 65535";
}

/* The resolver would take inet_aton's old forms, such as 10.0.1 or 17000, for addresses that nobody meant. */
static bool is_malformed_ipv4(const char *name)
{
    return inet_aton(name, &(struct in_addr){0}) || (strchr(name, '.') && name[strspn(name, "0123456789.")] == '\0');
}

static const char *parse_host(struct slice text, bool has_brackets, struct locator *locator)
{
    text = slice_trim(text);
    if (slice_is_empty(text))
        return "has no host";
    if (slice_length(text) > MAX_HOST_NAME)
        return "has a host name that is too long";
    char *name = locator->host_name;
    for (size_t i = 0; i < slice_length(text); i++)
        name[i] = text_lower(text.start[i]);

    if (inet_pton(AF_INET, name, locator->host.bytes) == 1)
        locator->host.size = sizeof(struct in_addr);
    else if (has_brackets && inet_pton(AF_INET6, name, locator->host.bytes) == 1)
        locator->host.size = sizeof(struct in6_addr);
    else if (has_brackets)
        return strchr(name, '%') ? "has a link-local IPv6 address, on which mcax does not listen"
                                 : "has no IPv6 address between its brackets";
    else if (strchr(name, ':'))
        return "has several colons, so it needs brackets around an IPv6 address, as in [fd00::1]:7000";
    else if (name[strspn(name, HOST_NAME_CHARACTERS)] != '\0')
        return "has a host name with a character other than letters, digits, '-', '_' and '.'";
    else if (is_malformed_ipv4(name))
        return "has an IPv4 address that is not four numbers from 0 to 255";
    return NULL;
}

static const char *parse_host_and_port(struct slice text, struct locator *locator)
{
    const bool has_brackets = slice_take(&text, "[");
    const char *host_end = memrchr(text.start, has_brackets ? ']' : ':', slice_length(text));
    if (!host_end)
        return has_brackets ? "has no closing bracket" : "has no port";
    struct slice port = {host_end + has_brackets, text.end};
    const char *problem = parse_host((struct slice){text.start, host_end}, has_brackets, locator);
    return problem ? problem : slice_take(&port, ":") ? parse_port(port, &locator->port) : "has no port";
}

mcax_status_t locator_parse(const char *text, struct locator *locator)
{
    *locator = (struct locator){0};
    struct slice rest = slice_of(text);
    slice_take(&rest, BYTE_ORDER_MARK);
    const struct slice whole = rest = slice_trim(rest);
    slice_take(&rest, "tcp://");

    const char *slash = memchr(rest.start, '/', slice_length(rest));
    const bool has_scheme = slash && slash > rest.start && slash[-1] == ':' && slash[1] == '/';
    const char *problem = has_scheme
                              ? "begins with a scheme other than tcp://"
                              : parse_host_and_port((struct slice){rest.start, slash ? slash : rest.end}, locator);
    if (problem)
        return mcax_fail(MCAX_INVALID, "\"%.*s\" %s; write HOST:PORT for a peer, or HOST:PORT/NAME for a region",
                         slice_length(whole) < MAX_QUOTED ? (int)slice_length(whole) : MAX_QUOTED, whole.start,
                         problem);
    return slash && slash + 1 < rest.end ? region_name_parse((struct slice){slash + 1, rest.end}, locator->region)
                                         : MCAX_OK;
}

struct locator_text locator_text(const struct locator *locator)
{
    struct locator_text made;
    (void)snprintf(made.text, sizeof made.text, strchr(locator->host_name, ':') ? "[%s]:%u" : "%s:%u",
                   locator->host_name, locator->port);
    return made;
}

static bool is_loopback(const struct host *host)
{
    return host->size == sizeof(struct in_addr) ? host->bytes[0] == IN_LOOPBACKNET
                                                : memcmp(host, &LOOPBACK_HOST_V6, sizeof *host) == 0;
}

struct locator_text locator_text_of_address(const struct address *address)
{
    size_t best = 0;
    while (best < address->host_count && is_loopback(&address->hosts[best]))
        best++;
    best = best < address->host_count ? best : 0;
    const struct host_text first = host_text(address->host_count > 0 ? &address->hosts[best] : &LOOPBACK_HOST);
    struct locator locator = {.port = address->port};
    (void)snprintf(locator.host_name, sizeof locator.host_name, "%s",
                   *address->host_name ? address->host_name : first.text);
    return locator_text(&locator);
}
