/* The lists of paths on which traffic is counted: each peer's, and the context's for the peers that have been freed. */
#include "core/peer/traffic.h"

#include "core/peer/peer.h"

#include <stdlib.h>

/* Real btls need a handful. A peer can name methods, and must not make the lists grow without bound. */
enum { MAX_PATHS = 64 };

static struct method method_of(const char *text)
{
    struct method method = {{0}};
    memcpy(method.text, text, strnlen(text, sizeof method.text - 1));
    return method;
}

/* Adds the path if it is new. Returns `first` if it cannot. */
static struct path_traffic *find_path(struct path_traffic *first, const struct btl *btl, struct method method)
{
    struct path_traffic **link = &first;
    size_t count = 0;
    for (; *link; link = &(*link)->next, count++)
        if ((*link)->btl == btl && memcmp(&(*link)->method, &method, sizeof method) == 0)
            return *link;
    struct path_traffic *fresh = count < MAX_PATHS ? malloc(sizeof *fresh) : NULL;
    if (!fresh)
        return first;
    *fresh = (struct path_traffic){.btl = btl, .method = method};
    return *link = fresh;
}

struct path_traffic *traffic_by_method(struct peer *peer, struct method method)
{
    return find_path(&peer->traffic, peer->traffic.btl, method_of(method.text));
}

struct path_traffic *traffic_by_constant(struct peer *peer, const char *method)
{
    struct path_traffic *known = &peer->traffic;
    do {
        if (known->constant == method)
            return known;
    } while ((known = known->next) != NULL);
    struct path_traffic *path = find_path(&peer->traffic, peer->traffic.btl, method_of(method));
    if (path != &peer->traffic)
        path->constant = method;
    return path;
}

struct path_traffic *traffic_in_packets(struct peer *peer, bool is_staged)
{
    return likely(!is_staged) ? &peer->traffic : traffic_by_constant(peer, "staged");
}

struct lane_tally *traffic_open_lanes(struct peer *peer, const char *method)
{
    const size_t size = (PRIVATE_LANES + SHARED_LANES) * sizeof(struct lane_tally);
    struct path_traffic *path = traffic_by_constant(peer, method);
    if (!path->lanes && (path->lanes = aligned_alloc(CACHE_LINE, size)) != NULL)
        memset(path->lanes, 0, size);
    return path->lanes;
}

static uint64_t load_count(const uint64_t *count)
{
    return __atomic_load_n(count, __ATOMIC_RELAXED);
}

static void add_up_lane(const struct lane_tally *lane, struct tally sums[ACTIVITIES])
{
    for (enum activity activity = ACTIVITY_GET; activity <= ACTIVITY_PUT; activity++) {
        const uint64_t words = load_count(&lane->words[activity]);
        sums[activity].operations += words + load_count(&lane->blocks[activity].operations);
        sums[activity].bytes += words * sizeof(uint64_t) + load_count(&lane->blocks[activity].bytes);
    }
    sums[ACTIVITY_ATOMIC].operations += load_count(&lane->words[ACTIVITY_ATOMIC]);
}

void traffic_add_up(const struct path_traffic *path, struct tally sums[ACTIVITIES])
{
    for (enum activity activity = 0; activity < ACTIVITIES; activity++) {
        sums[activity].operations += path->tallies[activity].operations;
        sums[activity].bytes += path->tallies[activity].bytes;
    }
    for (size_t i = 0; path->lanes && i < PRIVATE_LANES + SHARED_LANES; i++)
        add_up_lane(&path->lanes[i], sums);
}

static void free_paths(struct path_traffic *first)
{
    free(first->lanes);
    for (struct path_traffic *path = first->next, *next; path; path = next) {
        next = path->next;
        free(path->lanes);
        free(path);
    }
}

void traffic_retire(struct peer *peer)
{
    struct peers *peers = peers_of(peer->mcax);
    for (const struct path_traffic *path = &peer->traffic; path && path->btl; path = path->next)
        traffic_add_up(path, find_path(&peers->past_traffic, path->btl, path->method)->tallies);
    free_paths(&peer->traffic);
}

void traffic_destroy_past(mcax_t *mcax)
{
    free_paths(&peers_of(mcax)->past_traffic);
}
