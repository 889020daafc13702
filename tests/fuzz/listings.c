/*
 * A folder's listing, as `mcax fetch` gets it from a server. The first byte counts the entries. Each entry is five
 * bytes, which are widened so that most are nearly valid, and the rest is the text.
 */
#include "tools/listing.c" /* NOLINT(bugprone-suspicious-include): the command is not among the linked objects */

#include <stdio.h>

enum { ENTRY_BYTES = 5 };

static bool has_component(const char *path, const char *component)
{
    char framed[PATH_MAX + 2];
    snprintf(framed, sizeof framed, "/%s/", path);
    return strstr(framed, component);
}

static void check_paths(const struct listing *listing)
{
    char buffer[PATH_MAX], other[PATH_MAX];
    for (uint32_t i = 1; i < listing->entry_count; i++) {
        const char *path = listing_path(listing, i, buffer);
        if (has_component(path, "//") || has_component(path, "/./") || has_component(path, "/../"))
            abort();
        for (uint32_t j = 1; j < i; j++)
            if (strcmp(path, listing_path(listing, j, other)) == 0)
                abort();
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const uint32_t count = size > 0 ? data[0] % 32 + 1 : 1;
    const size_t text_offset = 1 + count * ENTRY_BYTES;
    if (size <= text_offset)
        return 0;

    struct listing listing = {calloc(count, sizeof *listing.entries), malloc(size - text_offset), count,
                              (uint32_t)(size - text_offset)};
    memcpy(listing.text, data + text_offset, listing.text_size);
    for (uint32_t i = 0; i < count; i++) {
        const uint8_t *bytes = data + 1 + i * ENTRY_BYTES;
        listing.entries[i] = (struct listing_entry){.size = bytes[0] ? UINT64_C(1) << bytes[0] % 64 : 0,
                                                    .parent = bytes[1],
                                                    .name = bytes[2],
                                                    .target = bytes[3],
                                                    .kind = bytes[4] % 8};
    }
    const char *culprit;
    if (!listing_check(&listing, &culprit))
        check_paths(&listing);
    else if (strlen(culprit) > NAME_MAX)
        abort();
    listing_free(&listing);
    return 0;
}
