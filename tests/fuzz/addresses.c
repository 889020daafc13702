/*
 * Addresses and keys, as they are and with a checksum that lets them through. What parses must format back to itself.
 */
#include "link/address.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static void parse(const char *text)
{
    struct key key, again;
    address_parse(text, &key.owner);
    if (key_parse(text, &key) != MCAX_OK)
        return;
    char *formatted = key_format(&key);
    if (key_parse(formatted, &again) != MCAX_OK || again.secret != key.secret ||
        memcmp(&again.shape, &key.shape, sizeof key.shape) != 0 || again.owner.host_count != key.owner.host_count ||
        strcmp(again.owner.host_name, key.owner.host_name) != 0 ||
        strcmp(again.owner.socket_dir, key.owner.socket_dir) != 0)
        abort();
    free(formatted);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    enum { CHECKSUM_ROOM = 17 };
    char *text = calloc(1, size + CHECKSUM_ROOM);
    parse(memcpy(text, data, size));
    size_t length = strlen(text);
    snprintf(text + length, CHECKSUM_ROOM, "%016" PRIx64, (uint64_t)XXH3_64bits(text, length));
    parse(text);
    free(text);
    return 0;
}
