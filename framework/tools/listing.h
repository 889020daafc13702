/*
 * The listing of a served folder, which has the same form in memory and on the wire.
 *
 * Entry 0 is the top folder, whose name is never used. Every other entry has one component of a path, and the index of
 * its parent. The entries are sorted by parent and then by the bytes of the name, and each comes after its parent.
 */
#ifndef MCAX_LISTING_H
#define MCAX_LISTING_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These bound the memory that a server can make a fetch use. */
enum { MAX_ENTRIES = 8 << 20, MAX_LISTING_TEXT = 256 << 20 };

enum entry_kind {
    ENTRY_FOLDER,
    ENTRY_FILE,        /* its contents come in runs */
    ENTRY_MAPPED_FILE, /* its contents are in the region; it is larger than MAX_RUN_SIZE */
    ENTRY_SYMLINK,
    ENTRY_HARD_LINK
};

struct listing_entry {
    uint64_t size; /* 0 unless it is a file */
    uint32_t parent;
    uint32_t name;   /* an offset into the text */
    uint32_t target; /* of a symbolic link, an offset into the text; of a hard link, the index of an earlier file */
    uint16_t permissions, kind;
};
_Static_assert(sizeof(struct listing_entry) == 24,
               "an entry has no padding, which would carry stray bytes to the peer");

struct listing {
    struct listing_entry *entries;
    char *text; /* strings that each end with a null byte */
    uint32_t entry_count, text_size;
};

static inline bool entry_is_file(const struct listing_entry *entry)
{
    return entry->kind == ENTRY_FILE || entry->kind == ENTRY_MAPPED_FILE;
}

/*
 * Checks a listing from a peer. Returns NULL if every path in it is unique, fits in PATH_MAX, and stays inside the top
 * folder, as does every link. Otherwise it returns what is wrong, and sets *culprit to the name of the entry at fault.
 */
const char *listing_check(const struct listing *listing, const char **culprit);
/* Returns an entry's path from the top folder, which it builds in `buffer`. It is async-signal-safe. */
const char *listing_path(const struct listing *listing, uint32_t index, char buffer[PATH_MAX]);
void listing_free(struct listing *listing);

/*
 * Whether a link with this target stays inside the top folder, when its own folder is `depth` levels below that. The
 * target may have ".." only at its start. There it climbs through real folders, whereas after a name it could climb
 * from wherever another link has led.
 */
bool link_stays_inside(const char *target, size_t depth);

#endif
