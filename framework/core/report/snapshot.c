/*
 * Takes a snapshot. The lock is released between slices, when anything may be freed. So the walks go over tables by
 * index, and keep no pointer into the context, but for the cursor that the list of queued messages keeps valid.
 */
#include "core/report/snapshot.h"

#include "core/msg/match.h"
#include "core/peer/btl_glue.h"
#include "core/progress/listed_wait.h"
#include "core/report/report.h"
#include "core/rma/grant.h"
#include "core/rma/region_name.h"
#include "core/rma/remote.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The work of a slice and of its steps, in rough cache misses. A slice takes some tens of microseconds. */
enum { SLICE_COST = 512, ENTRY_COST = 16, LANES_COST = PRIVATE_LANES + SHARED_LANES };

struct walk {
    struct snapshot *snapshot;
    mcax_t *mcax;
    struct thread *thread;
    size_t cost; /* of this slice so far */
    int64_t now; /* when it began */
    struct region_entry **region_slots;
    size_t region_slot_count;
};

/* ---- Slices ---- */

static void begin_slice(struct walk *walk)
{
    lock_take(&walk->mcax->lock, walk->thread);
    walk->now = clock_now();
    walk->cost = 0;
}

static void end_slice(struct walk *walk)
{
    const int64_t length = clock_now() - walk->now;
    if (length > walk->snapshot->longest_slice)
        walk->snapshot->longest_slice = length;
    walk->snapshot->slices++;
    progress_unlock(walk->mcax, walk->thread);
}

/* Counts a step. If that ends the slice, every thread that waits for the lock has it before this returns. */
static void step(struct walk *walk)
{
    if (++walk->cost < SLICE_COST)
        return;
    end_slice(walk);
    lock_yield_to_contenders(&walk->mcax->lock);
    begin_slice(walk);
}

/* An array of pointers with a place for each slot that the table has now. It is allocated between two slices. */
static void *allocate_slots(struct walk *walk, const struct table *table, size_t *count)
{
    const size_t wanted = table->used;
    end_slice(walk);
    void *slots = arena_alloc(&walk->snapshot->arena, wanted * sizeof(void *));
    begin_slice(walk);
    *count = slots ? wanted : 0;
    return slots;
}

static void *new_entry(struct walk *walk, size_t size)
{
    walk->cost += ENTRY_COST;
    return arena_alloc(&walk->snapshot->arena, size);
}

static const char *copy_text(struct walk *walk, const char *text)
{
    return text && *text ? arena_copy(&walk->snapshot->arena, text, strlen(text)) : "";
}

static void add_to_backlog(struct backlog *backlog, uint64_t bytes, int64_t age)
{
    backlog->count++;
    backlog->bytes += bytes;
    if (age > backlog->greatest_age)
        backlog->greatest_age = age;
}

/* ---- Traffic ---- */

struct path_entry *snapshot_find_path(struct path_entry *list, const char *name)
{
    while (list && strcmp(list->name, name) != 0)
        list = list->next;
    return list;
}

static void add_to_path(struct walk *walk, struct path_entry **list, const char *name, const struct tally *tallies)
{
    struct path_entry *path = snapshot_find_path(*list, name);
    if (!path) {
        path = new_entry(walk, sizeof *path);
        if (!path)
            return;
        path->name = copy_text(walk, name);
        LL_APPEND(*list, path);
    }
    for (enum activity activity = 0; activity < ACTIVITIES; activity++) {
        path->tallies[activity].operations += tallies[activity].operations;
        path->tallies[activity].bytes += tallies[activity].bytes;
    }
}

/* Paths on which nothing has moved are left out. */
static void copy_traffic(struct walk *walk, struct path_entry **list, const struct path_traffic *path)
{
    static const struct tally nothing[ACTIVITIES];
    for (; path; path = path->next) {
        struct tally sums[ACTIVITIES] = {{0}};
        traffic_add_up(path, sums);
        walk->cost += path->lanes ? LANES_COST : 1;
        if (!path->btl || memcmp(sums, nothing, sizeof sums) == 0)
            continue;
        char name[MAX_PATH_NAME];
        (void)snprintf(name, sizeof name, "%s:%s", path->btl->name,
                       *path->method.text ? path->method.text : btl_packet_method(path->btl));
        add_to_path(walk, list, name, sums);
    }
}

/* ---- Peers ---- */

struct peer_entry *snapshot_find_peer(const struct snapshot *snapshot, mcax_peer_t id)
{
    const size_t slot = table_slot_of(id);
    struct peer_entry *entry = slot < snapshot->peer_slot_count ? snapshot->peer_slots[slot] : NULL;
    return entry && entry->id == id ? entry : NULL;
}

static struct peer_entry *entry_of(const struct walk *walk, const struct peer *peer)
{
    return peer ? snapshot_find_peer(walk->snapshot, peer->id) : NULL;
}

static const char *state_name(const struct peer *peer)
{
    return peer->state < PEER_READY    ? "connecting"
           : peer->state == PEER_READY ? "connected"
           : peer->state < PEER_GONE   ? "closing"
                                       : "lost";
}

/* Btls are given a loopback address for any peer on this machine, but only those with data sockets dial it. */
static const char *ip_address_of(const struct peer *peer)
{
    return !peer->is_self && (!peer->info.is_local || peer->data_sockets) ? peer->host.text : NULL;
}

static struct peer_entry *copy_peer(struct walk *walk, const struct peer *peer)
{
    struct peer_entry *entry = new_entry(walk, sizeof *entry);
    if (!entry)
        return NULL;
    *entry = (struct peer_entry){.id = peer->id,
                                 .name = copy_text(walk, peer_name(peer).text),
                                 .host = copy_text(walk, peer->host_name),
                                 .ip_address = copy_text(walk, ip_address_of(peer)),
                                 .transport = peer->traffic.btl ? peer->traffic.btl->name : "",
                                 .state = state_name(peer),
                                 .reason = copy_text(walk, peer->state >= PEER_FAILED ? peer_reason(peer) : NULL),
                                 .pid = peer->pid,
                                 .rank = peer->rank,
                                 .visible_pid = peer->state < PEER_GONE ? peer->info.pid : 0,
                                 .failures = peer->failures};
    copy_traffic(walk, &entry->paths, &peer->traffic);
    DL_APPEND(walk->snapshot->peers, entry);
    walk->snapshot->peer_count++;
    return entry;
}

static void copy_peers(struct walk *walk)
{
    struct snapshot *snapshot = walk->snapshot;
    const struct table *peers = &peers_of(walk->mcax)->by_id;
    snapshot->peer_slots = (struct peer_entry **)allocate_slots(walk, peers, &snapshot->peer_slot_count);
    for (size_t slot = 0; slot < snapshot->peer_slot_count; slot++, step(walk))
        if (table_at(peers, slot))
            snapshot->peer_slots[slot] = copy_peer(walk, table_at(peers, slot));
}

/*
 * The totals must count each peer once, or they would fall between two reports. So the counts of past peers are copied
 * in the same slice that finds which of the copied peers have joined them. That takes one comparison for each peer.
 */
static void copy_past_peers(struct walk *walk)
{
    struct snapshot *snapshot = walk->snapshot;
    const struct peers *peers = peers_of(walk->mcax);
    for (struct peer_entry *entry = snapshot->peers; entry; entry = entry->next)
        entry->is_freed = !table_find(&peers->by_id, entry->id);
    copy_traffic(walk, &snapshot->paths, &peers->past_traffic);
    snapshot->failures = progress_of(walk->mcax)->failures;

    for (size_t back = 1; back <= smaller(peers->loss_count, RECENT_LOSSES); back++) {
        const char *reason = peers->recent_losses[(peers->loss_count - back) % RECENT_LOSSES].reason;
        if (reason)
            snapshot->losses[snapshot->loss_count++] = copy_text(walk, reason);
    }
}

static void add_up_peers(struct walk *walk)
{
    for (const struct peer_entry *peer = walk->snapshot->peers; peer; peer = peer->next)
        for (const struct path_entry *path = peer->paths; path && !peer->is_freed; path = path->next)
            add_to_path(walk, &walk->snapshot->paths, path->name, path->tallies);
}

/* A process that has entered a PID namespace may still have the outer one's /proc, where pids name other processes. */
static bool is_proc_of_own_namespace(void)
{
    char self[16] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

/* The letter by which /proc gives a process's state, or 0. It follows the name, which may itself hold a ')'. */
static char read_process_state(int pid)
{
    char path[32], text[128] = "";
    (void)snprintf(path, sizeof path, "/proc/%d/stat", pid);
    struct private_fd file;
    private_fd_prepare();
    const bool is_read =
        private_fd_adopt(&file, open(path, O_RDONLY | O_CLOEXEC)) && read(file.fd, text, sizeof text - 3) > 0;
    private_fd_close(&file);
    const char *name_end = is_read ? strrchr(text, ')') : NULL;
    if (!name_end)
        return 0;
    return name_end[2];
}

/* The state 't' does not count, since a process under strace is in it at every system call. */
void snapshot_find_stopped_peers(struct snapshot *snapshot)
{
    if (!is_proc_of_own_namespace())
        return;
    for (struct peer_entry *peer = snapshot->peers; peer; peer = peer->next) {
        if (peer->visible_pid == 0)
            continue;
        const char state = read_process_state(peer->visible_pid);
        peer->process = state == 0 ? PROCESS_UNKNOWN : state == 'T' ? PROCESS_STOPPED : PROCESS_RUNS;
    }
}

/* ---- Operations ---- */

static void list_if_old(struct snapshot *snapshot, struct op_entry entry)
{
    size_t place = snapshot->op_count;
    while (place > 0 && snapshot->ops[place - 1].age < entry.age)
        place--;
    if (place == MAX_LISTED_OPERATIONS)
        return;
    snapshot->op_count = smaller(snapshot->op_count + 1, MAX_LISTED_OPERATIONS);
    memmove(&snapshot->ops[place + 1], &snapshot->ops[place], (snapshot->op_count - 1 - place) * sizeof entry);
    snapshot->ops[place] = entry;
}

static void add_unfinished(struct walk *walk, const struct op_description *description, mcax_peer_t awaited,
                           int64_t started_at)
{
    struct peer_entry *peer = snapshot_find_peer(walk->snapshot, awaited);
    struct op_entry entry = {*description, peer, walk->now - started_at};
    entry.description.peer = NULL;
    add_to_backlog(&walk->snapshot->unfinished, entry.description.bytes, entry.age);
    if (peer)
        add_to_backlog(&peer->unfinished, entry.description.bytes, entry.age);
    list_if_old(walk->snapshot, entry);
    walk->cost += 4;
}

static void copy_ops(struct walk *walk)
{
    const size_t count = op_pool_size(walk->mcax);
    for (size_t index = 0; index < count; index++, step(walk)) {
        const struct op *op = op_pool_at(walk->mcax, index);
        if (!op->type || !op->type->name)
            continue;
        const struct op_description description = op_describe(op);
        add_unfinished(walk, &description, op_awaited_peer(op, &description).id, op->started_at);
    }
}

/* In one slice, since an entry may be on a thread's stack. There is about one for each thread. */
static void copy_waits(struct walk *walk)
{
    for (const struct listed_wait *wait = progress_of(walk->mcax)->listed_waits; wait; wait = wait->next)
        if (wait->subject.description.name)
            add_unfinished(walk, &wait->subject.description, wait->subject.peer, wait->started_at);
}

/* ---- Queued messages ---- */

static void copy_message(struct walk *walk, const struct unexpected *message)
{
    struct snapshot *snapshot = walk->snapshot;
    struct peer_entry *peer = entry_of(walk, message->queue->key.peer);
    const uint64_t tag = message->queue->key.tag;
    const int64_t age = walk->now - message->arrived_at;
    add_to_backlog(&snapshot->queued, message->size, age);
    walk->cost += 2;
    if (!peer)
        return;
    add_to_backlog(&peer->queued, message->size, age);

    size_t place = 0;
    while (place < snapshot->tag_count && (snapshot->tags[place].peer != peer || snapshot->tags[place].tag != tag))
        place++;
    if (place == MAX_LISTED_TAGS)
        return;
    if (place == snapshot->tag_count)
        snapshot->tags[snapshot->tag_count++] = (struct tag_entry){.peer = peer, .tag = tag};
    add_to_backlog(&snapshot->tags[place].queued, message->size, age);
}

/* It stops at the messages that have arrived meanwhile, or a fast sender could keep it going for ever. */
static void copy_messages(struct walk *walk)
{
    struct msg *msg = msg_of(walk->mcax);
    const uint64_t last_serial = progress_of(walk->mcax)->serial;
    for (msg->cursor = msg->arrivals; msg->cursor && msg->cursor->callback.serial <= last_serial; step(walk)) {
        copy_message(walk, msg->cursor);
        msg->cursor = msg->cursor->arrival_next;
    }
    msg->cursor = NULL;
}

/* ---- Regions and remotes ---- */

static struct region_entry *copy_region(struct walk *walk, const mcax_region_t *region)
{
    struct region_entry *entry = new_entry(walk, sizeof *entry);
    if (!entry)
        return NULL;
    *entry = (struct region_entry){.id = region->id,
                                   .size = region->shape.size,
                                   .name = copy_text(walk, region_first_name(region)),
                                   .access = region->shape.access,
                                   .has_gpu = region->layout.has_gpu,
                                   .is_revoked = region->is_revoked,
                                   .awaits = region_revocation_awaits(region)};
    entry->age = entry->awaits ? walk->now - region->revoked_at : 0;
    DL_APPEND(walk->snapshot->regions, entry);
    walk->snapshot->listed_regions++;
    walk->snapshot->unconfirmed_count += entry->awaits != NULL;
    return entry;
}

static void copy_regions(struct walk *walk, bool only_unconfirmed)
{
    const struct table *regions = &rma_of(walk->mcax)->regions;
    for (size_t slot = 0; slot < walk->region_slot_count && walk->snapshot->listed_regions < MAX_LISTED_REGIONS;
         slot++, step(walk)) {
        const mcax_region_t *region = table_at(regions, slot);
        if (region && !walk->region_slots[slot] && (!only_unconfirmed || region_revocation_awaits(region)))
            walk->region_slots[slot] = copy_region(walk, region);
    }
}

static void copy_grant(struct walk *walk, const struct grant *grant)
{
    const size_t slot = table_slot_of(grant->region->id);
    struct region_entry *region = slot < walk->region_slot_count ? walk->region_slots[slot] : NULL;
    const struct peer_entry *peer = entry_of(walk, grant->peer);
    walk->cost += 2;
    if (!region || region->id != grant->region->id || !peer)
        return;
    region->attaches++;
    struct holder_entry **link = &region->holders;
    size_t count = 0;
    for (; *link && (*link)->peer != peer; count++)
        link = &(*link)->next;
    walk->cost += count / 8;
    if (!*link && count < MAX_LISTED_HOLDERS && (*link = new_entry(walk, sizeof **link)) != NULL)
        (*link)->peer = peer;
}

static void copy_remote(struct walk *walk, const mcax_remote_t *remote)
{
    struct peer_entry *peer = entry_of(walk, remote->peer);
    const char *path = mcax_remote_path(remote), *reason = mcax_remote_path_reason(remote);
    walk->cost += 4;
    if (!peer || !*path || !remote_is_in_service(remote))
        return;
    struct remote_group **link = &peer->remotes;
    size_t count = 0;
    for (; *link && (strcmp((*link)->path, path) != 0 || strcmp((*link)->reason, reason) != 0); count++)
        link = &(*link)->next;
    if (!*link && count < MAX_LISTED_REMOTE_GROUPS && (*link = new_entry(walk, sizeof **link)) != NULL)
        **link = (struct remote_group){.path = copy_text(walk, path), .reason = copy_text(walk, reason)};
    if (*link)
        (*link)->count++;
}

static void copy_one_sided(struct walk *walk)
{
    const struct rma *rma = rma_of(walk->mcax);
    walk->snapshot->region_count = rma->regions.count;
    walk->region_slots = (struct region_entry **)allocate_slots(walk, &rma->regions, &walk->region_slot_count);
    if (rma->revoked_regions > 0)
        copy_regions(walk, true);
    copy_regions(walk, false);
    for (size_t slot = 0, count = rma->grants.used; slot < count; slot++, step(walk))
        if (table_at(&rma->grants, slot))
            copy_grant(walk, table_at(&rma->grants, slot));
    for (size_t slot = 0, count = rma->remotes.used; slot < count; slot++, step(walk))
        if (table_at(&rma->remotes, slot))
            copy_remote(walk, table_at(&rma->remotes, slot));
}

/* ---- The whole ---- */

static void copy_counters(struct walk *walk)
{
    struct counter_entry **link = &walk->snapshot->counters;
    const mcax_counter_info_t *info;
    for (size_t i = 0; (info = mca_counter_info(walk->mcax->mca, i)) != NULL; i++, link = &(*link)->next) {
        *link = new_entry(walk, sizeof **link);
        if (!*link)
            return;
        (*link)->name = info->name;
        mca_get_counter(walk->mcax->mca, info->name, &(*link)->value);
    }
}

static void copy_context(struct walk *walk)
{
    pthread_mutex_lock(&report_of(walk->mcax)->mutex);
    begin_slice(walk);
    walk->snapshot->taken_at = walk->now;
    copy_peers(walk);
    copy_past_peers(walk);
    copy_ops(walk);
    copy_waits(walk);
    copy_messages(walk);
    copy_one_sided(walk);
    end_slice(walk);
    pthread_mutex_unlock(&report_of(walk->mcax)->mutex);
    add_up_peers(walk);
    copy_counters(walk);
}

struct snapshot *snapshot_take(mcax_t *mcax)
{
    struct snapshot *snapshot = calloc(1, sizeof *snapshot);
    if (snapshot) {
        snapshot->mcax = mcax;
        mca_error_divert(); /* each unlock runs other calls' deferred work, whose failures are not this call's */
        copy_context(&(struct walk){.snapshot = snapshot, .mcax = mcax, .thread = thread_self()});
        mca_error_undivert();
    }
    if (snapshot && !snapshot->arena.ran_out)
        return snapshot;
    snapshot_free(snapshot);
    mcax_fail(MCAX_NO_RESOURCE, NO_REPORT_ERROR);
    return NULL;
}

void snapshot_free(struct snapshot *snapshot)
{
    if (snapshot)
        arena_free(&snapshot->arena);
    free(snapshot);
}
