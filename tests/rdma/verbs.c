/* Reads the state of the guest's soft-RoCE devices from the kernel. */
#include "verbs.h"

#include <stdio.h>
#include <unistd.h>

void use_both_devices(void)
{
    EXPECT(setenv("UCX_NET_DEVICES", "rxe0:1,rxe1:1", 1) == 0);
}

/* The kernel keeps a value for `lifespan` milliseconds, which `start` sets to 0. */
uint64_t device_counter(unsigned device, const char *name)
{
    char path[MAX_TEXT], text[32];
    snprintf(path, sizeof path, "/sys/class/infiniband/rxe%u/ports/1/hw_counters/%s", device, name);
    FILE *file = fopen(path, "re");
    EXPECT(file && fgets(text, sizeof text, file));
    fclose(file);
    return strtoull(text, NULL, 10);
}

size_t count_verbs_objects(const char *kind)
{
    char text[MAX_TEXT];
    snprintf(text, sizeof text, "rdma resource show %s pid %d", kind, getpid());
    FILE *listing = popen(text, "re"); /* NOLINT(cert-env33-c): the text is the cases' own */
    EXPECT(listing);
    size_t count = 0;
    while (fgets(text, sizeof text, listing))
        count++;
    EXPECT_EQUAL(0, pclose(listing));
    return count;
}
