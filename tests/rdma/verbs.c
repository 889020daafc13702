/* Reads the state of the guest's soft-RoCE devices from the kernel. */
#include "verbs.h"

#include <dirent.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { MAX_HANDLES = 8192 };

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

/* Asks the kernel for the objects of one type in one open device. `rdma resource` would sort them by thread. */
static size_t count_in_device(int fd, enum uverbs_default_objects type)
{
    uint32_t count = 0, handles[MAX_HANDLES];
    const struct ib_uverbs_attr attributes[] = {
        {.attr_id = UVERBS_ATTR_INFO_OBJECT_ID, .len = sizeof(uint64_t), .data = type},
        {.attr_id = UVERBS_ATTR_INFO_TOTAL_HANDLES, .len = sizeof count, .data = (uintptr_t)&count},
        {.attr_id = UVERBS_ATTR_INFO_HANDLES_LIST, .len = sizeof handles, .data = (uintptr_t)handles},
    };
    struct ib_uverbs_ioctl_hdr *request = malloc(sizeof *request + sizeof attributes);
    EXPECT(request);
    *request = (struct ib_uverbs_ioctl_hdr){.length = sizeof *request + sizeof attributes,
                                            .object_id = UVERBS_OBJECT_DEVICE,
                                            .method_id = UVERBS_METHOD_INFO_HANDLES,
                                            .num_attrs = COUNT_OF(attributes),
                                            .driver_id = RDMA_DRIVER_RXE};
    memcpy(request->attrs, attributes, sizeof attributes);
    EXPECT(ioctl(fd, RDMA_VERBS_IOCTL, request) == 0 && count < MAX_HANDLES);
    free(request);
    return count;
}

size_t count_verbs_objects(const char *kind)
{
    static const char device_prefix[] = "/dev/infiniband/uverbs";
    EXPECT(strcmp(kind, "qp") == 0 || strcmp(kind, "mr") == 0);
    DIR *descriptors = opendir("/proc/self/fd");
    EXPECT(descriptors);
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        char target[sizeof device_prefix] = "";
        if (readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0 &&
            strcmp(target, device_prefix) == 0)
            count += count_in_device((int)strtol(entry->d_name, NULL, 10),
                                     strcmp(kind, "qp") == 0 ? UVERBS_OBJECT_QP : UVERBS_OBJECT_MR);
    }
    closedir(descriptors);
    return count;
}
