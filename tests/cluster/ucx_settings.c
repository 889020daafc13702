/* Implements ucx_settings.h, with a shim on ucp_init. */
#include "ucx_settings.h"

#include "ucx_shim.h"
#include "verify/harness.h"

#include <dlfcn.h>
#include <stdio.h>
#include <ucp/api/ucp.h>

static __typeof__(ucp_init_version) *real_init;
static char listing[64 << 10];

static void *find_in_libucp(const char *name)
{
    void *libucp = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD), *function = libucp ? dlsym(libucp, name) : NULL;
    EXPECT(function != NULL);
    return function;
}

static ucs_status_t record_and_init(unsigned major, unsigned minor, const ucp_params_t *params,
                                    const ucp_config_t *config, ucp_context_h *context)
{
    if (*listing) /* a later context is the TCP sender's */
        return real_init(major, minor, params, config, context);
    FILE *memory_file = fmemopen(listing, sizeof listing - 1, "w");
    EXPECT(memory_file != NULL);
    ((__typeof__(ucp_config_print) *)find_in_libucp("ucp_config_print"))(config, memory_file, "",
                                                                         UCS_CONFIG_PRINT_CONFIG);
    EXPECT(fclose(memory_file) == 0);
    return real_init(major, minor, params, config, context);
}

void record_ucx_settings(void)
{
    real_init = (__typeof__(real_init))shim_ucx_call("ucp_init_version", (void *)record_and_init);
}

bool has_ucx_setting(const char *line)
{
    char text[MAX_TEXT];
    snprintf(text, sizeof text, "%s\n", line);
    return strstr(listing, text) != NULL;
}

void expect_ucx_setting(const char *line)
{
    set_failure_note("%s", line);
    EXPECT(has_ucx_setting(line));
}

unsigned ucx_minor_version(void)
{
    unsigned minor;
    ((__typeof__(ucp_get_version) *)find_in_libucp("ucp_get_version"))(&(unsigned){0}, &minor, &(unsigned){0});
    return minor;
}
