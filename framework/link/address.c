/*
 * Encodes and parses addresses and keys. The text is a prefix, followed by these fields in hexadecimal:
 *
 * - the wire version, in one byte;
 * - 64-bit words: the context's id and secret and, in a key, the region's id, secret and shape;
 * - the number of IP addresses and, unless that is 0, the TCP port and each address's size and bytes,
 *   or else HAS_HOST_NAME, the TCP port, and the length and bytes of a host name;
 * - the bytes of the socket folder's path;
 * - a 64-bit checksum of all the text before it.
 *
 * The prefix, the wire version and the checksum keep their places in every version, so that a version mismatch can be
 * told from damaged text.
 */
#include "link/address.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { PREFIX_LENGTH = 7, VERSION_DIGITS = 2, WORD_DIGITS = 16, BYTE_DIGITS = 2, PORT_DIGITS = 4, MAX_TEXT = 4096 };
enum { ADDRESS_WORDS = 3, SHAPE_WORD = 5, KEY_WORDS = 7 };
enum { HAS_HOST_NAME = 0xff };
_Static_assert(sizeof(struct region_shape) == (KEY_WORDS - SHAPE_WORD) * sizeof(uint64_t), "a shape has no padding");

/* What differs between the text of an address and that of a key. `noun` and `source` are for error messages. */
struct text_form {
    const char *prefix, *noun, *source;
    size_t words;
};

static const struct text_form address_form = {"mcax-a-", "address", "mcax_address", ADDRESS_WORDS};
static const struct text_form key_form = {"mcax-k-", "key", "mcax_region_key", KEY_WORDS};

static const char digits[] = "0123456789abcdef";
static const char white_space[] = " \t\n\v\f\r";

static char *put_hex(char *text, uint64_t value, size_t count)
{
    for (size_t i = count; i-- > 0; value >>= 4)
        text[i] = digits[value & 15];
    return text + count;
}

/* Parses `count` digits and advances past them. The caller has checked that they are hexadecimal. */
static uint64_t take_hex(const char **text, size_t count)
{
    uint64_t value = 0;
    for (; count > 0; count--, ++*text)
        value = value << 4 | (uint64_t)(**text <= '9' ? **text - '0' : **text - 'a' + 10);
    return value;
}

static char *put_text(char *end, const char *text)
{
    for (; *text; text++)
        end = put_hex(end, (unsigned char)*text, BYTE_DIGITS);
    return end;
}

static size_t fixed_length(size_t words)
{
    return PREFIX_LENGTH + VERSION_DIGITS + (words + 1) * WORD_DIGITS;
}

static char *format_text(const struct text_form *form, const struct key *key)
{
    const struct address *owner = &key->owner;
    uint64_t words[KEY_WORDS] = {owner->context, owner->secret[0], owner->secret[1], key->region, key->secret};
    memcpy(&words[SHAPE_WORD], &key->shape, sizeof key->shape);
    size_t max_bytes = 1 + sizeof owner->port + owner->host_count * sizeof *owner->hosts + 1 +
                       strlen(owner->host_name) + strlen(owner->socket_dir);
    char *text = malloc(fixed_length(form->words) + BYTE_DIGITS * max_bytes + 1);
    if (!text)
        return NULL;

    char *end = put_hex(stpcpy(text, form->prefix), WIRE_VERSION, VERSION_DIGITS);
    for (size_t i = 0; i < KEY_WORDS && i < form->words; i++)
        end = put_hex(end, words[i], WORD_DIGITS);
    const bool has_name = owner->host_count == 0 && *owner->host_name;
    end = put_hex(end, has_name ? HAS_HOST_NAME : owner->host_count, BYTE_DIGITS);
    if (owner->host_count > 0 || has_name)
        end = put_hex(end, owner->port, PORT_DIGITS);
    if (has_name)
        end = put_text(put_hex(end, strlen(owner->host_name), BYTE_DIGITS), owner->host_name);
    for (const struct host *host = owner->hosts; host < owner->hosts + owner->host_count; host++) {
        end = put_hex(end, host->size, BYTE_DIGITS);
        for (size_t i = 0; i < host->size; i++)
            end = put_hex(end, host->bytes[i], BYTE_DIGITS);
    }
    end = put_text(end, owner->socket_dir);
    *put_hex(end, XXH3_64bits(text, (size_t)(end - text)), WORD_DIGITS) = '\0';
    return text;
}

/* Returns the length without trailing white space, or 0 if the prefix, a character or the checksum is wrong. */
static size_t verified_length(const struct text_form *form, const char *text)
{
    if (strnlen(text, MAX_TEXT) == MAX_TEXT || strncmp(text, form->prefix, PREFIX_LENGTH) != 0)
        return 0;
    size_t length = PREFIX_LENGTH + strspn(text + PREFIX_LENGTH, digits);
    if (length < fixed_length(0) || text[length + strspn(text + length, white_space)] != '\0')
        return 0;
    const char *checksum = text + length - WORD_DIGITS;
    return take_hex(&checksum, WORD_DIGITS) == XXH3_64bits(text, length - WORD_DIGITS) ? length : 0;
}

static mcax_status_t fail_invalid_text(const struct text_form *form, const char *problem)
{
    return mcax_fail(MCAX_INVALID, "the %s %s; pass the text that %s returned, whole and unchanged", form->noun,
                     problem, form->source);
}

static bool parse_host_name(const char **text, const char *end, struct address *address)
{
    const size_t length = *text < end ? take_hex(text, BYTE_DIGITS) : 0;
    if (length == 0 || length > MAX_HOST_NAME || (size_t)(end - *text) < length * BYTE_DIGITS)
        return false;
    for (size_t i = 0; i < length; i++)
        address->host_name[i] = (char)take_hex(text, BYTE_DIGITS);
    return strspn(address->host_name, HOST_NAME_CHARACTERS) == length;
}

/* Parses the IP addresses and the socket folder, which reach up to `end`. Returns whether they are well formed. */
static bool parse_listen_addresses(const char *text, const char *end, struct address *address)
{
    if (end - text < BYTE_DIGITS || (end - text) % BYTE_DIGITS != 0)
        return false;
    size_t count = take_hex(&text, BYTE_DIGITS);
    if ((count > MAX_HOSTS && count != HAS_HOST_NAME) || (count > 0 && end - text < PORT_DIGITS))
        return false;
    if (count > 0)
        address->port = (uint16_t)take_hex(&text, PORT_DIGITS);
    if (count == HAS_HOST_NAME && !parse_host_name(&text, end, address))
        return false;
    while (count != HAS_HOST_NAME && address->host_count < count) {
        struct host *host = &address->hosts[address->host_count++];
        host->size = text < end ? (uint8_t)take_hex(&text, BYTE_DIGITS) : 0;
        if ((host->size != 4 && host->size != 16) || end - text < host->size * BYTE_DIGITS)
            return false;
        for (size_t i = 0; i < host->size; i++)
            host->bytes[i] = (uint8_t)take_hex(&text, BYTE_DIGITS);
    }
    if (end - text > MAX_SOCKET_DIR * BYTE_DIGITS)
        return false;
    for (char *byte = address->socket_dir; text < end; byte++)
        *byte = (char)take_hex(&text, BYTE_DIGITS);
    return true;
}

static mcax_status_t parse_text(const struct text_form *form, const struct text_form *other, const char *text,
                                struct key *key)
{
    text = text ? text + strspn(text, white_space) : "";
    if (!*text)
        return fail_invalid_text(form, "is empty");
    size_t length = verified_length(form, text);
    if (length == 0 && verified_length(other, text) > 0)
        return fail_invalid_text(form, form == &key_form ? "is a context's address" : "is a region's key");
    enum { LONGEST_LABEL = 63 };
    const bool may_be_host = strcspn(text, "./") <= LONGEST_LABEL;
    if (length == 0 && strncmp(text, "mcax-", strlen("mcax-")) != 0)
        return mcax_fail(MCAX_INVALID,
                         "%sthe %s is damaged, truncated or not from mcax; pass the text that %s returned, whole and "
                         "unchanged, or %s",
                         may_be_host ? "the port is missing after the host, or else " : "", form->noun, form->source,
                         form == &key_form ? "HOST:PORT/NAME" : "HOST:PORT");
    if (length == 0)
        return fail_invalid_text(form, "is damaged, truncated or not from mcax");

    const char *checksum = text + length - WORD_DIGITS;
    text += PREFIX_LENGTH;
    unsigned version = (unsigned)take_hex(&text, VERSION_DIGITS);
    if (version != WIRE_VERSION)
        return mcax_fail(MCAX_UNREACHABLE,
                         "the %s is from an mcax of wire version %u, and this one has wire version %d; run the same "
                         "release on both sides",
                         form->noun, version, WIRE_VERSION);
    if (length < fixed_length(form->words))
        return fail_invalid_text(form, "has the wrong length");

    uint64_t words[KEY_WORDS] = {0};
    for (size_t i = 0; i < KEY_WORDS && i < form->words; i++)
        words[i] = take_hex(&text, WORD_DIGITS);
    *key = (struct key){{.context = words[0], .secret = {words[1], words[2]}}, .region = words[3], .secret = words[4]};
    memcpy(&key->shape, &words[SHAPE_WORD], sizeof key->shape);
    return parse_listen_addresses(text, checksum, &key->owner) ? MCAX_OK
                                                               : fail_invalid_text(form, "has the wrong length");
}

char *address_format(const struct address *address)
{
    return format_text(&address_form, &(struct key){.owner = *address});
}

char *key_format(const struct key *key)
{
    return format_text(&key_form, key);
}

mcax_status_t address_parse(const char *text, struct address *address)
{
    struct key key = {0};
    mcax_status_t status = parse_text(&address_form, &key_form, text, &key);
    *address = key.owner;
    return status;
}

mcax_status_t key_parse(const char *text, struct key *key)
{
    return parse_text(&key_form, &address_form, text, key);
}

void address_redirect(struct address *address, const struct host *host, uint16_t port)
{
    address->host_count = 1;
    address->hosts[0] = *host;
    address->port = port;
    *address->host_name = '\0';
    address->is_redirected = true;
}
