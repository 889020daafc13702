/* Parses link_advertise. */
#include "link/advertise.h"

#include "link/locator.h"

#include <stdio.h>
#include <string.h>

static mcax_status_t fail_invalid(const char *text, const char *problem)
{
    return mcax_fail(MCAX_INVALID, "link_advertise is \"%s\", but %s", text, problem);
}

/* Parses HOST or HOST:PORT. Without a port, an IPv6 address needs no brackets, and the locator's port is 0. */
static bool parse_item(struct slice item, struct locator *locator)
{
    static const char *const forms[] = {"%.*s", "%.*s:1", "[%.*s]:1"};
    for (size_t i = 0; i < sizeof forms / sizeof *forms && slice_length(item) < 2 * MAX_HOST_NAME; i++) {
        char text[2 * MAX_HOST_NAME + sizeof "[]:1"];
        (void)snprintf(text, sizeof text, forms[i], SLICE_ARGS(item));
        if (locator_parse(text, locator) != MCAX_OK || *locator->region)
            continue;
        if (i > 0)
            locator->port = 0;
        return true;
    }
    return false;
}

mcax_status_t advertise_apply(const char *text, int first_port, struct address *address)
{
    static const uint8_t any_host[sizeof address->hosts->bytes];
    struct slice rest = slice_of(text);
    size_t count = 0;
    int port = 0;
    for (struct slice item; slice_take_item(&rest, ", \t\n", &item); count++) {
        struct locator locator;
        if (!parse_item(item, &locator))
            return fail_invalid(text, "must be HOST or HOST:PORT, such as node1:7000 or [fd00::1]:7000");
        if (count == MAX_HOSTS || *address->host_name || (count > 0 && locator.host.size == 0))
            return fail_invalid(text, "may list either one host name, or up to 8 IP addresses");
        if (locator.host.size != 0 && memcmp(locator.host.bytes, any_host, sizeof any_host) == 0)
            return fail_invalid(text, "nobody can dial that; give the address by which peers reach this machine");
        if (locator.port != 0 && port != 0 && locator.port != port)
            return fail_invalid(text, "all of its hosts must have the same port");
        port = locator.port != 0 ? locator.port : port;
        address->hosts[count] = locator.host;
        address->host_count = locator.host.size != 0 ? (uint8_t)(count + 1) : 0;
        if (locator.host.size == 0)
            memcpy(address->host_name, locator.host_name, sizeof address->host_name);
    }
    if (port == 0)
        return MCAX_OK;
    if (first_port == 0)
        return fail_invalid(text, "link_port is 0; set it to the port to which that one is forwarded");
    port += address->port - first_port;
    address->port = (uint16_t)port;
    return port <= UINT16_MAX ? MCAX_OK : fail_invalid(text, "link_port's range would take its port past 65535");
}
