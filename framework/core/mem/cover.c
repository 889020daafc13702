/* Collecting the registrations for a transfer's spans. */
#include "core/mem/cover.h"

#include "core/mem/registration_cache.h"

#include <stdlib.h>

static bool make_room(struct cover *cover)
{
    if (cover->count < cover->capacity)
        return true;
    const size_t capacity = 8 * cover->capacity;
    struct registration **held = reallocarray(NULL, capacity, sizeof(void *) + sizeof *cover->views);
    if (!held)
        return false;
    memcpy((void *)held, (void *)cover->held, cover->count * sizeof(void *));
    if (cover->held != &cover->only_held)
        free((void *)cover->held);
    cover->held = held;
    cover->views = (mcax_btl_registration_t *)(held + capacity);
    cover->capacity = capacity;
    return true;
}

/* Takes over the reference. Returns the registration if it is in the list, and otherwise NULL. */
static const struct registration *add_once(struct cover *cover, struct registration *registration)
{
    if (registration && !registration->is_listed && make_room(cover)) {
        registration->is_listed = true;
        return cover->held[cover->count++] = registration;
    }
    const bool is_listed = registration && registration->is_listed;
    cover->is_incomplete |= !is_listed;
    registration_release(registration);
    return is_listed ? registration : NULL;
}

static bool contains(const struct registration *registration, const struct need *need)
{
    return registration &&
           fits((uintptr_t)need->base - (uintptr_t)registration->view.base, need->size, registration->view.size);
}

/* A buffer whose first span lies in nothing that can be cached is taken to lie in nothing at all. */
static void add_cached(struct cover *cover, struct peer *peer, const mcax_transfer_t *transfer, struct need need)
{
    const struct registration *latest = NULL;
    for (size_t i = 0; i < transfer->count && (i == 0 || cover->count > 0); i++) {
        need.base = transfer->base + transfer->spans[i].local;
        need.size = transfer->spans[i].size;
        if (!contains(latest, &need))
            latest = add_once(cover, registration_find_or_cache(peer, &need));
    }
}

static void release_all(struct cover *cover)
{
    while (cover->count > 0)
        registration_release(cover->held[--cover->count]);
}

/* Those go on in the background, for later transfers. */
static void drop_pending_if_too_large(struct cover *cover, const struct need *need)
{
    uint64_t pending_bytes = 0;
    for (size_t i = 0; i < cover->count; i++)
        pending_bytes += cover->held[i]->state == REGISTRATION_PENDING ? cover->held[i]->view.size : 0;
    if (registration_is_worth_awaiting(need, pending_bytes))
        return;
    size_t kept = 0;
    for (size_t i = 0; i < cover->count; i++) {
        if (cover->held[i]->state == REGISTRATION_PENDING)
            registration_release(cover->held[i]);
        else
            cover->held[kept++] = cover->held[i];
    }
    cover->count = kept;
}

/* One registration from the lowest byte to the highest. */
static void add_for_once(struct cover *cover, struct peer *peer, const mcax_transfer_t *transfer, struct need need)
{
    uint64_t start = UINT64_MAX, end = 0;
    for (const mcax_span_t *span = transfer->spans; span < transfer->spans + transfer->count; span++) {
        start = smaller(start, span->local);
        end = larger(end, span->local + span->size);
    }
    need.base = transfer->base + start;
    need.size = end - start;
    cover->held[0] = registration_for_once(peer, &need);
    cover->is_incomplete = !cover->held[0];
    cover->count = !cover->is_incomplete;
}

void cover_open(struct cover *cover, struct peer *peer, const mcax_transfer_t *transfer)
{
    const struct need need = {
        .bytes = transfer->bytes, .is_gpu = transfer->gpu != NULL, .is_only_read = transfer->is_put};
    *cover = (struct cover){&cover->only_held, &cover->only_view, .capacity = 1};
    add_cached(cover, peer, transfer, need);
    for (size_t i = 0; i < cover->count; i++)
        cover->held[i]->is_listed = false;
    if (need.is_gpu && cover->is_incomplete)
        release_all(cover);
    if (cover->count > 0)
        drop_pending_if_too_large(cover, &need);
    else
        add_for_once(cover, peer, transfer, need);
    registrations_start(peer->mcax);
}

bool cover_await(struct cover *cover, struct op *op, op_fn *resume)
{
    for (; cover->settled < cover->count; cover->settled++)
        if (registration_await(cover->held[cover->settled], op, resume))
            return true;
    return false;
}

/* Of two with the same base, the larger comes first. */
static int compare_views(const void *left, const void *right)
{
    const mcax_btl_registration_t *a = left, *b = right;
    if (a->base != b->base)
        return (uintptr_t)a->base < (uintptr_t)b->base ? -1 : 1;
    return (a->size < b->size) - (a->size > b->size);
}

/* Regions may overlap, and the btl's list may not. So each view loses the part that earlier ones have. */
static size_t remove_overlaps(mcax_btl_registration_t *views, size_t count)
{
    size_t kept = 0;
    uintptr_t covered = 0;
    qsort(views, count, sizeof *views, compare_views);
    for (size_t i = 0; i < count; i++) {
        const uintptr_t start = larger((uintptr_t)views[i].base, covered),
                        end = (uintptr_t)views[i].base + views[i].size;
        if (start >= end)
            continue;
        views[kept++] = (mcax_btl_registration_t){(void *)start, end - start, views[i].handle};
        covered = end;
    }
    return kept;
}

bool cover_apply(struct cover *cover, mcax_transfer_t *transfer)
{
    size_t ready = 0;
    for (size_t i = 0; i < cover->count; i++)
        if (registration_is_ready(cover->held[i]))
            cover->views[ready++] = cover->held[i]->view;
    transfer->registrations = cover->views;
    transfer->registration_count = ready > 1 ? remove_overlaps(cover->views, ready) : ready;
    return !transfer->gpu || (!cover->is_incomplete && ready == cover->count);
}

void cover_close(struct cover *cover)
{
    release_all(cover);
    if (cover->held != &cover->only_held)
        free((void *)cover->held);
}
