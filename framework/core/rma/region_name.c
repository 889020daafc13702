/* mcax_region_name, and the hash table of names. */
#include "core/rma/region_name.h"

#include "link/locator.h"

#include <stdlib.h>

/* A name, padded with zeroes, since hash.h takes whole words. */
struct name_key {
    char text[MAX_REGION_NAME + 1];
};
_Static_assert(sizeof(struct name_key) % sizeof(uint64_t) == 0, "a key must be whole words");

struct region_name {
    struct name_key key;
    UT_hash_handle hh;
    mcax_region_t *region;
    struct region_name *prev, *next; /* among the names of that region */
};

static struct region_name *find_name(mcax_t *mcax, const struct name_key *key)
{
    struct region_name *name;
    HASH_FIND(hh, rma_of(mcax)->names, key, sizeof *key, name);
    return name;
}

const mcax_region_t *region_find_by_name(mcax_t *mcax, const char *name, size_t length)
{
    struct name_key key = {{0}};
    memcpy(key.text, name, length);
    const struct region_name *found = find_name(mcax, &key);
    return found ? found->region : NULL;
}

const char *region_first_name(const mcax_region_t *region)
{
    return region->names ? region->names->key.text : NULL;
}

void region_forget_names(mcax_region_t *region)
{
    struct region_name *name, *next;
    DL_FOREACH_SAFE(region->names, name, next) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the table */
        HASH_DEL(rma_of(region->mcax)->names, name);
        free(name);
    }
    region->names = NULL;
}

/* NULL when out of memory. */
static struct region_name *add_name(mcax_t *mcax, const struct name_key *key)
{
    struct region_name *name = calloc(1, sizeof *name);
    if (!name)
        return NULL;
    name->key = *key;
    HASH_ADD(hh, rma_of(mcax)->names, key, sizeof name->key, name);
    if (HASH_WAS_ADDED(name))
        return name;
    free(name);
    return NULL;
}

static mcax_status_t give_name(mcax_region_t *region, const struct name_key *key)
{
    mcax_t *mcax = region->mcax;
    if (mcax->is_closing)
        return fail_closing();
    if (region->is_revoked)
        return mcax_fail(MCAX_REVOKED, "the region has been revoked, so it cannot be named \"%s\"", key->text);
    struct region_name *name = find_name(mcax, key);
    if (name)
        DL_DELETE(name->region->names, name);
    else if (!(name = add_name(mcax, key)))
        return mcax_fail(MCAX_NO_RESOURCE, "no memory is left for a region's name");
    name->region = region;
    DL_APPEND(region->names, name);

    if (!*mcax->config.secret_file && !rma_of(mcax)->has_warned_of_names)
        mcax_log(mcax->instance, MCAX_LOG_WARNING,
                 "no peer can attach \"%s\" by its name, since secret_file is not set", key->text);
    rma_of(mcax)->has_warned_of_names = true;
    return MCAX_OK;
}

mcax_status_t mcax_region_name(mcax_region_t *region, const char *name)
{
    if (!region)
        return fail_null("region");
    struct name_key key = {{0}};
    mcax_status_t status = name ? region_name_parse(slice_of(name), key.text) : MCAX_OK;
    if (status != MCAX_OK)
        return status;
    struct thread *thread = progress_enter(region->mcax);
    if (name)
        status = give_name(region, &key);
    else
        region_forget_names(region);
    return progress_leave(region->mcax, thread, status);
}
