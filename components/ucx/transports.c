/* Parses the lines of ucp_ep_print_info, such as "lane[0]:  2:rc_mlx5/mlx5_0:1.0 md[3] -> md[3]/ib rma_bw#0 am". */
#include "transports.h"

#include <stdio.h>
#include <string.h>

/* The first release in which srd has puts as well as gets. */
enum { MINOR_WITH_SRD_PUTS = 20 };

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* `device` ends with a dot and the number of a path, which is left out. */
static void add_name(struct transports *transports, const char *transport, char *device)
{
    char name[96], *dot = strrchr(device, '.');
    if (dot)
        *dot = '\0';
    snprintf(name, sizeof name, "%s/%s", transport, device);
    const size_t used = strlen(transports->names);
    if (!strstr(transports->names, name) && used + strlen(", ") + strlen(name) < sizeof transports->names)
        stpcpy(stpcpy(transports->names + used, used > 0 ? ", " : ""), name);
}

struct transports transports_parse(const char *description, unsigned ucx_minor)
{
    struct transports transports = {0};
    bool has_unchecked_rail = false;
    for (const char *line = description; (line = strstr(line, "lane[")) != NULL; line++) {
        char transport[24], device[64];
        if (sscanf(line, "lane[%*[0-9]]: %*[0-9]:%23[^/ ]/%63s", transport, device) != 2)
            continue;
        const bool is_srd = strcmp(transport, "srd") == 0;
        const bool has_keys = starts_with(transport, "rc_") || starts_with(transport, "dc_") ||
                              (is_srd && ucx_minor >= MINOR_WITH_SRD_PUTS);
        transports.has_rdma |= has_keys || is_srd || starts_with(transport, "ud_");
        transports.has_tcp |= strcmp(transport, "tcp") == 0;
        transports.has_keys |= has_keys;
        transports.lacks_events |= is_srd;
        has_unchecked_rail |= !has_keys && memmem(line, strcspn(line, "\n"), " rma_bw#", strlen(" rma_bw#"));
        add_name(&transports, transport, device);
    }
    transports.has_keys &= !has_unchecked_rail;
    return transports;
}
