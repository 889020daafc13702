/* Counts the descriptors, shared mappings and threads of this process, so that cases can detect leaks. */
#include "harness.h"

#include <dirent.h>
#include <stdio.h>

static size_t count_entries(const char *path)
{
    DIR *folder = opendir(path);
    EXPECT(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

size_t count_shared_mappings(struct side *listener)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    EXPECT(maps);
    size_t count = 0;
    for (char line[MAX_TEXT]; fgets(line, sizeof line, maps);) {
        line[strcspn(line, "\n")] = '\0';
        /* Mappings of the GPU driver, mock or real, are not the library's to release. */
        if (!strstr(line, " rw-s ") || strstr(line, "cuda-mock") || strstr(line, "/dev/nvidia"))
            continue;
        count++;
        if (listener && strchr(line, '/'))
            channel_send_text(listener, strchr(line, '/'));
    }
    fclose(maps);
    return count;
}

struct resource_usage count_resources(void)
{
    return (struct resource_usage){count_entries("/proc/self/fd"), count_shared_mappings(NULL),
                                   count_entries("/proc/self/task")};
}

void expect_no_more_than(struct resource_usage before)
{
    EXPECT_SOON(count_resources().descriptors <= before.descriptors);
    EXPECT_SOON(count_resources().mappings <= before.mappings);
    EXPECT_SOON(count_resources().threads <= before.threads);
}
