/* Finds the folder of this process's memory cgroup, and reads the limit and the usage of each level from there up. */
#include "core/util/cgroup.h"

#include "core/util/base.h"

#include <mcax/component.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysinfo.h>

/* Version 1 shows "no limit" as a number near 2^63, and version 2 as "max". */
#define UNLIMITED ((uint64_t)1 << 62)

static uint64_t minus(uint64_t from, uint64_t amount)
{
    return from > amount ? from - amount : 0;
}

static FILE *open_file(const char *path)
{
    mcax_guard_stdio();
    FILE *file = fopen(path, "re");
    mcax_unguard_stdio(-1);
    return file;
}

/* ---- Finding the folder ---- */

/* Cuts up the list, which is separated by commas. */
static bool lists_memory(char *list)
{
    while (list)
        if (strcmp(strsep(&list, ","), "memory") == 0)
            return true;
    return false;
}

/* Each line is ID:CONTROLLERS:PATH. Version 2's names no controller, and has those that version 1 has not taken. */
static bool find_own_path(char path[PATH_MAX], bool *is_v1)
{
    FILE *file = open_file("/proc/self/cgroup");
    if (!file)
        return false;
    char *line = NULL;
    *path = '\0';
    *is_v1 = false;
    for (size_t capacity = 0; !*is_v1 && getline(&line, &capacity, file) > 0;) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        if (!rest)
            continue;
        const bool is_v2 = !*controllers;
        *is_v1 = lists_memory(controllers);
        if (is_v2 || *is_v1)
            snprintf(path, PATH_MAX, "%s", strsep(&rest, "\n"));
    }
    free(line);
    fclose(file);
    return *path == '/';
}

/* mountinfo writes a space or a backslash in a path as a backslash and three octal digits. */
static void unescape(char *text)
{
    for (; (text = strchr(text, '\\')) != NULL && strspn(text + 1, "01234567") >= 3; text++) {
        *text = (char)((text[1] - '0') << 6 | (text[2] - '0') << 3 | (text[3] - '0'));
        memmove(text + 1, text + 4, strlen(text + 4) + 1);
    }
}

/*
 * A line of mountinfo is "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS". In a container, ROOT is often
 * the container's own cgroup. If the mount shows the cgroup `path`, this sets `folder`, and returns the length of the
 * mount point at its start. Otherwise it returns 0.
 */
static size_t folder_in_mount(char *line, const char *path, bool is_v1, char folder[PATH_MAX])
{
    char *tail = strstr(line, " - ");
    if (!tail)
        return 0;
    *tail = '\0';
    tail += strlen(" - ");
    const char *type = strsep(&tail, " ");
    strsep(&tail, " ");
    if (strcmp(type, is_v1 ? "cgroup" : "cgroup2") != 0 || (is_v1 && !lists_memory(strsep(&tail, "\n"))))
        return 0;

    for (int i = 0; i < 3; i++)
        strsep(&line, " ");
    char *root = strsep(&line, " "), *mount_point = strsep(&line, " ");
    if (!mount_point)
        return 0;
    unescape(root);
    unescape(mount_point);
    const size_t length = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(path, root, length) != 0 || (path[length] != '/' && path[length] != '\0'))
        return 0;
    const char *below = strcmp(path + length, "/") == 0 ? "" : path + length;
    return snprintf(folder, PATH_MAX, "%s%s", mount_point, below) < PATH_MAX ? strlen(mount_point) : 0;
}

/* Returns what folder_in_mount does, for the last mount that shows the cgroup, since that may cover earlier ones. */
static size_t find_folder(char folder[PATH_MAX], bool *is_v1)
{
    char path[PATH_MAX];
    FILE *file = find_own_path(path, is_v1) ? open_file("/proc/self/mountinfo") : NULL;
    if (!file)
        return 0;
    char *line = NULL;
    size_t top = 0;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        const size_t length = folder_in_mount(line, path, *is_v1, folder);
        top = length > 0 ? length : top;
    }
    free(line);
    fclose(file);
    return top;
}

/* ---- Reading one level ---- */

/* The number on the file's first line that begins with `key`. */
static uint64_t read_value(const char *folder, const char *name, const char *key, uint64_t if_none)
{
    char text[PATH_MAX];
    FILE *file = snprintf(text, sizeof text, "%s/%s", folder, name) < PATH_MAX ? open_file(text) : NULL;
    if (!file)
        return if_none;
    bool is_found = false;
    while (!is_found && fgets(text, sizeof text, file))
        is_found = strncmp(text, key, strlen(key)) == 0;
    fclose(file);
    if (!is_found)
        return if_none;
    char *end;
    const uint64_t value = strtoull(text + strlen(key), &end, 10);
    return end > text + strlen(key) ? value : if_none;
}

static uint64_t read_statistic(const char *folder, const char *key, uint64_t if_none)
{
    return read_value(folder, "memory.stat", key, if_none);
}

static uint64_t free_swap(void)
{
    struct sysinfo machine;
    return sysinfo(&machine) == 0 ? (uint64_t)machine.freeswap * machine.mem_unit : 0;
}

/* Version 1 shows the lowest limit from this level up, which covers levels that a container cannot see. */
static uint64_t read_limit(const char *folder, bool is_v1)
{
    return is_v1 ? read_statistic(folder, "hierarchical_memory_limit ", UNLIMITED)
                 : read_value(folder, "memory.max", "", UNLIMITED);
}

/* Its second limit is on memory and swap together. Shared memory is not among the file pages, in either version. */
static uint64_t room_in_v1(const char *folder, uint64_t limit)
{
    const uint64_t caches =
        read_statistic(folder, "total_active_file ", 0) + read_statistic(folder, "total_inactive_file ", 0);
    const uint64_t used = minus(read_value(folder, "memory.usage_in_bytes", "", 0), caches);
    const uint64_t used_with_swap = minus(read_value(folder, "memory.memsw.usage_in_bytes", "", 0), caches);
    return smaller(minus(limit, used) + free_swap(),
                   minus(read_statistic(folder, "hierarchical_memsw_limit ", UNLIMITED), used_with_swap));
}

static uint64_t room_in_v2(const char *folder, uint64_t limit)
{
    const uint64_t caches = read_statistic(folder, "active_file ", 0) + read_statistic(folder, "inactive_file ", 0) +
                            read_statistic(folder, "slab_reclaimable ", 0);
    return minus(limit, minus(read_value(folder, "memory.current", "", 0), caches));
}

static uint64_t swap_room_in_v2(const char *folder)
{
    return minus(read_value(folder, "memory.swap.max", "", UNLIMITED),
                 read_value(folder, "memory.swap.current", "", 0));
}

/* ---- All levels ---- */

void cgroup_find_room(struct cgroup_room *room)
{
    char folder[PATH_MAX];
    bool is_v1;
    const size_t top = find_folder(folder, &is_v1);
    room->bytes = UINT64_MAX;
    if (top == 0)
        return;

    uint64_t swap = is_v1 ? 0 : free_swap(); /* version 2 limits it apart, at any level */
    for (char *end = strchr(folder, '\0'); end; end = strrchr(folder + top, '/')) {
        *end = '\0';
        const uint64_t limit = read_limit(folder, is_v1);
        if (swap > 0)
            swap = smaller(swap, swap_room_in_v2(folder));
        if (limit >= UNLIMITED && is_v1) /* no level above binds this process, and their statistics are slow to read */
            break;
        if (limit >= UNLIMITED)
            continue;
        const uint64_t bytes = is_v1 ? room_in_v1(folder, limit) : room_in_v2(folder, limit);
        if (bytes <= room->bytes) {
            *room = (struct cgroup_room){bytes, limit, .limit_name = is_v1 ? "memory.limit_in_bytes" : "memory.max"};
            memcpy(room->folder, folder, strlen(folder) + 1);
        }
    }
    if (room->bytes != UINT64_MAX)
        room->bytes += swap;
}
