/* Fault injection for names: naming a region and reaching it, with both sides of the look-up in this process. */
#include "inject.h"
#include "verify/harness.h"

#include <stdio.h>
#include <sys/mman.h>

static bool succeeded(mcax_status_t status)
{
    EXPECT(status == MCAX_OK || (status != MCAX_TIMEOUT && strchr(mcax_last_error(), ' ')));
    return status == MCAX_OK;
}

static bool reach_by_name(mcax_t *mcax, mcax_region_t *region)
{
    char name[64];
    mcax_peer_t peer;
    mcax_remote_t *remote = NULL;
    snprintf(name, sizeof name, "localhost:%d", mcax_port(mcax));
    if (!succeeded(mcax_region_name(region, "a")) || !succeeded(mcax_connect(mcax, name, &peer, NULL)))
        return false;
    snprintf(name, sizeof name, "127.0.0.1:%d/a", mcax_port(mcax));
    const bool is_attached = succeeded(mcax_attach(mcax, name, &remote, NULL));
    EXPECT(is_attached ? mcax_remote_size(remote) == SMALL : !remote);
    mcax_detach(remote);
    return is_attached;
}

static void fail_each_step(struct side *side)
{
    char setting[64];
    const int secret = memfd_create("secret", MFD_CLOEXEC);
    EXPECT(dprintf(secret, "the secret of this case") > 0);
    snprintf(setting, sizeof setting, "secret_file=/proc/self/fd/%d", secret);
    open_context(side, setting);
    if (mcax_port(side->mcax) == 0)
        skip_case("no btl of this build uses the network");

    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, buffer_new(side, SMALL, BLANK)->data, SMALL, MCAX_READ, &region));
    const struct resource_usage before = count_resources();
    int64_t step = 0;
    do {
        set_failure_note("step %d", (int)++step);
        OK(mcax_region_name(region, NULL));
        inject_at(step);
        const bool is_reached = reach_by_name(side->mcax, region);
        inject_at(0);
        EXPECT(is_reached || injected());
        EXPECT(reach_by_name(side->mcax, region));
    } while (injected());
    EXPECT(step > 20 && counter_of(side, "remotes") == 0);
    expect_no_more_than(before);
}

const struct test_case name_cases[] = {
    {"every_failure_in_a_lookup_is_reported",
     "A failed allocation or system call in a look-up gives an error or a retry, leaks nothing, and harms no later one",
     fail_each_step, NULL, BARE | FIRST_ONLY, .settings = {"btl=", "verbose=-1"}},
    {0},
};
