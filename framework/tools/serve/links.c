/* Finds out where a symbolic link in the served folder leads, when its text alone does not show that. */
#include "serve.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the part of `path` below the folder that the first `length` bytes of `folder` name, or NULL. */
static const char *part_below(const char *path, const char *folder, size_t length)
{
    if (length == 1) /* the root */
        return path + 1;
    if (strncmp(path, folder, length) != 0 || (path[length] != '/' && path[length] != '\0'))
        return NULL;
    return path + length + (path[length] == '/');
}

static bool is_in_blobs_of(const char *path, const char *folder, size_t length)
{
    const char *rest = part_below(path, folder, length);
    return rest && strncmp(rest, "blobs/", strlen("blobs/")) == 0;
}

/*
 * A Hugging Face cache keeps a revision in CACHE/REPOSITORY/snapshots/REVISION, as links into CACHE/REPOSITORY/blobs.
 * A blob may in turn be a link into CACHE/blobs, which all repositories share.
 */
static bool is_blob_of_snapshot(const char *path, const char *top)
{
    for (const char *end = top; (end = strstr(end, "/snapshots/")); end++) {
        const char *cache_end = memrchr(top, '/', (size_t)(end - top));
        if (cache_end &&
            (is_in_blobs_of(path, top, (size_t)(end - top)) || is_in_blobs_of(path, top, (size_t)(cache_end - top))))
            return true;
    }
    return false;
}

/* Makes the target by which a link at `from` reaches `to`. Both are paths from the same folder. */
static bool make_relative(const char *from, const char *to, char target[PATH_MAX])
{
    for (size_t length; from[length = strcspn(from, "/")] == '/' && strncmp(from, to, length + 1) == 0;) {
        from += length + 1;
        to += length + 1;
    }
    int length = 0;
    for (; length < PATH_MAX && (from = strchr(from, '/')); from++)
        length += snprintf(target + length, (size_t)(PATH_MAX - length), "../");
    errno = ENAMETOOLONG;
    return length < PATH_MAX &&
           snprintf(target + length, (size_t)(PATH_MAX - length), "%s", *to ? to : ".") < PATH_MAX - length;
}

enum link_end resolve_link(const char *top, const char *path, char target[PATH_MAX])
{
    char link[PATH_MAX], end[PATH_MAX];
    errno = ENAMETOOLONG;
    if (snprintf(link, sizeof link, "%s/%s", top, path) >= PATH_MAX || !realpath(link, end))
        return LINK_DANGLES;

    const char *inside = part_below(end, top, strlen(top));
    if (inside)
        return make_relative(path, inside, target) ? LINK_INSIDE : LINK_DANGLES;
    return is_blob_of_snapshot(end, top) ? LINK_TO_BLOB : LINK_OUTSIDE;
}
