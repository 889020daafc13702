/* Checks a folder's listing, and builds the paths of its entries. listing.h has the format. */
#include "listing.h"

#include "file_protocol.h"

#include <stdlib.h>
#include <string.h>

/* Where an entry lies below the top folder. `path_size` counts the final null byte. */
struct place {
    uint16_t depth, path_size;
};

bool link_stays_inside(const char *target, size_t depth)
{
    if (*target == '\0' || *target == '/')
        return false;
    while (*target) {
        const size_t length = strcspn(target, "/");
        if (length == 2 && strncmp(target, "..", 2) == 0) {
            if (depth-- == 0)
                return false;
        } else if (length != 1 || *target != '.') {
            depth = 0;
        }
        target += length + strspn(target + length, "/");
    }
    return true;
}

/* Returns the string at `offset`, or NULL if it does not end within the text and within `limit` bytes. */
static const char *string_at(const struct listing *listing, uint32_t offset, size_t limit)
{
    if (offset >= listing->text_size)
        return NULL;
    const size_t left = listing->text_size - offset;
    return memchr(listing->text + offset, '\0', left < limit ? left : limit) ? listing->text + offset : NULL;
}

static const char *check_name(const struct listing *listing, uint32_t index, struct place *places)
{
    const struct listing_entry *entry = &listing->entries[index], *previous = entry - 1;
    const char *name = listing->text + entry->name;

    if (*name == '\0' || strchr(name, '/') || strcmp(name, ".") == 0 || strcmp(name, "..") == 0)
        return "a name that is not that of a file in a folder";
    if (entry->parent >= index || listing->entries[entry->parent].kind != ENTRY_FOLDER)
        return "an entry that is not in a folder";
    if (index > 1 && (entry->parent < previous->parent ||
                      (entry->parent == previous->parent && strcmp(listing->text + previous->name, name) >= 0)))
        return "an entry that is repeated or out of order";

    const size_t path_size = places[entry->parent].path_size + strlen(name) + 1;
    if (path_size > PATH_MAX)
        return "a path that is too long";
    places[index] = (struct place){(uint16_t)(places[entry->parent].depth + 1), (uint16_t)path_size};
    return NULL;
}

static const char *check_contents(const struct listing *listing, uint32_t index, size_t depth, uint64_t *total)
{
    const struct listing_entry *entry = &listing->entries[index];
    if (entry->size > (entry_is_file(entry) ? INT64_MAX - *total : 0) ||
        (entry->kind == ENTRY_MAPPED_FILE && entry->size <= MAX_RUN_SIZE))
        return "an impossible size";
    *total += entry->size;

    if (entry->kind == ENTRY_SYMLINK) {
        const char *target = string_at(listing, entry->target, PATH_MAX);
        return target && link_stays_inside(target, depth) ? NULL : "a link that may lead outside the folder";
    }
    if (entry->kind == ENTRY_HARD_LINK)
        return entry->target < index && entry_is_file(&listing->entries[entry->target]) ? NULL
                                                                                        : "a hard link to no file";
    return entry->kind == ENTRY_FOLDER || entry_is_file(entry) ? NULL : "an entry of an unknown kind";
}

const char *listing_check(const struct listing *listing, const char **culprit)
{
    *culprit = ".";
    if (listing->entry_count == 0 || listing->entries[0].kind != ENTRY_FOLDER || listing->entries[0].size != 0)
        return "a top that is not a folder";
    struct place *places = calloc(listing->entry_count, sizeof *places);
    if (!places)
        return "more entries than there is memory for";

    const char *fault = NULL;
    uint64_t total = 0;
    for (uint32_t i = 1; !fault && i < listing->entry_count; i++) {
        const char *name = string_at(listing, listing->entries[i].name, NAME_MAX + 1);
        *culprit = name ? name : "...";
        fault = name ? check_name(listing, i, places) : "a name that is too long";
        if (!fault)
            fault = check_contents(listing, i, places[listing->entries[i].parent].depth, &total);
    }
    free(places);
    return fault;
}

const char *listing_path(const struct listing *listing, uint32_t index, char buffer[PATH_MAX])
{
    if (index == 0)
        return ".";
    char *start = buffer + PATH_MAX;
    for (char separator = '\0'; index != 0; index = listing->entries[index].parent, separator = '/') {
        const char *name = listing->text + listing->entries[index].name;
        const size_t length = strlen(name);
        start -= length + 1;
        *stpcpy(start, name) = separator;
    }
    return start;
}

void listing_free(struct listing *listing)
{
    free(listing->entries);
    free(listing->text);
    *listing = (struct listing){0};
}
