/* Lists the RDMA ports from sysfs. */
#include "rdma_ports.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Reads the first line of the file `folder`/`name`. The line is empty if it cannot be read. */
static void read_line(const char *folder, const char *name, char *line, int size)
{
    char path[256];
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
    if (!file || !fgets(line, size, file))
        *line = '\0';
    line[strcspn(line, "\n")] = '\0';
    if (file)
        fclose(file);
}

/*
 * `verbs` is a folder such as /sys/class/infiniband_verbs/uverbs0. A container sees its host's devices there, but can
 * use only those whose device file it was given. UCX has no transport for iWARP, whose node type is RNIC.
 */
static bool visit_ports_of(const char *verbs, port_visitor *visit, void *arg)
{
    char device[64], text[64], path[160];
    read_line(verbs, "ibdev", device, sizeof device);
    snprintf(path, sizeof path, "/dev/infiniband/%s", basename(verbs));
    if (!*device || access(path, R_OK | W_OK) < 0)
        return false;
    snprintf(path, sizeof path, "/sys/class/infiniband/%s", device);
    read_line(path, "node_type", text, sizeof text);
    if (strstr(text, "RNIC"))
        return false;

    glob_t ports = {0};
    bool is_done = false;
    snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/*", device);
    glob(path, 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc && !is_done; i++) {
        char name[MAX_DEVICE_NAME];
        snprintf(name, sizeof name, "%s:%s", device, basename(ports.gl_pathv[i]));
        read_line(ports.gl_pathv[i], "state", text, sizeof text);
        is_done = visit(name, strstr(text, "ACTIVE") != NULL, arg);
    }
    globfree(&ports);
    return is_done;
}

bool visit_rdma_ports(port_visitor *visit, void *arg)
{
    glob_t found = {0};
    bool is_done = false;
    glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && !is_done; i++)
        is_done = visit_ports_of(found.gl_pathv[i], visit, arg);
    globfree(&found);
    return is_done;
}
