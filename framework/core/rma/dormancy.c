/* The shared words, and the timer that lets idle remotes doze and then go dormant. */
#include "core/rma/dormancy.h"

#include "core/peer/control.h"
#include "link/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define TICK SECOND

/*
 * A grant's id ends with its slot in the target's table, so two grants share a word only if the target has more than
 * this many. The second of them then goes on dozing, and confirms a revocation in the usual way.
 */
enum { WORDS = 1 << 16, WORDS_SIZE = WORDS * sizeof(uint64_t) };
enum { REMOTES_AT_ONCE = 1024 };

static bool swap_word(_Atomic uint64_t *words, uint64_t grant, uint64_t expected, uint64_t value)
{
    return words && atomic_compare_exchange_strong(&words[grant % WORDS], &expected, value);
}

/* ---- The words ---- */

/* Only the pages that are written take memory. After a failure `our_words` stays NULL, until the next tick. */
static void share_words(struct peer *peer)
{
    if (WORDS_SIZE > mapping_max_file_size())
        return;
    struct private_fd file;
    private_fd_prepare();
    if (!private_fd_adopt(&file, memfd_create("mcax-dormancy", MFD_CLOEXEC | MFD_ALLOW_SEALING)))
        return;
    bool is_sealed =
        ftruncate(file.fd, WORDS_SIZE) == 0 && fcntl(file.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0;
    void *words = is_sealed ? mcax_btl_map_file(file.fd, 0, WORDS_SIZE) : NULL;
    if (words && control_send_fd(peer, FRAME_DORMANCY, file.fd))
        peer_rma(peer)->our_words = words;
    else
        mcax_btl_unmap_file(words, WORDS_SIZE);
    private_fd_close(&file);
}

/* If the descriptor was lost or cannot be mapped, revocations simply wait for the peer's answer. */
bool dormancy_map_words(struct peer *peer, const struct frame *frame)
{
    if (frame->size != 0 || peer_rma(peer)->their_words)
        return false;
    if (frame->fd < 0)
        return true;
    struct stat file;
    const int seals = fcntl(frame->fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(frame->fd, &file) < 0 || file.st_size < WORDS_SIZE)
        return false; /* a store past the file's end would raise SIGBUS */
    peer_rma(peer)->their_words = mcax_btl_map_file(frame->fd, 0, WORDS_SIZE);
    return true;
}

bool dormancy_claim(struct peer *peer, uint64_t grant)
{
    return swap_word(peer_rma(peer)->their_words, grant, grant, 0);
}

void dormancy_on_peer_gone(struct peer *peer)
{
    struct peer_rma *rma = peer_rma(peer);
    mcax_btl_unmap_file((void *)rma->our_words, WORDS_SIZE);
    mcax_btl_unmap_file((void *)rma->their_words, WORDS_SIZE);
    rma->our_words = rma->their_words = NULL;
}

/* ---- The timer ---- */

static void on_tick(void *arg);

static void watch(mcax_remote_t *remote)
{
    struct dormancy *dormancy = &rma_of(remote->mcax)->dormancy;
    remote->stamp = dormancy->tick;
    DL_APPEND2(dormancy->watched, remote, watched_prev, watched_next);
    if (dormancy->timer.when != 0)
        return;
    dormancy->timer = (struct timer){.fire = on_tick, .arg = remote->mcax};
    timer_set(progress_loop(remote->mcax), &dormancy->timer, TICK);
}

static void unwatch(mcax_remote_t *remote)
{
    if (remote->watched_prev)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it cannot see that the item is in the list */
        DL_DELETE2(rma_of(remote->mcax)->dormancy.watched, remote, watched_prev, watched_next);
    remote->watched_prev = NULL;
}

/* A remote that dozes has no operations. But an inline copy that began before it was hidden may still be under way. */
static void go_dormant(mcax_remote_t *remote)
{
    struct peer *peer = remote->peer;
    if (remote->is_mapped && threads_use_mapping(remote))
        return;
    if (!peer_rma(peer)->our_words)
        share_words(peer);
    if (!swap_word(peer_rma(peer)->our_words, remote->grant, 0, remote->grant))
        return;
    remote->sleep = REMOTE_DORMANT;
    context_count(remote->mcax, COUNT_DORMANT_REMOTES, 1);
}

static bool is_due(const struct dormancy *dormancy)
{
    return dormancy->watched && dormancy->watched->stamp < dormancy->tick;
}

/* Looks once at each watched remote. If they are many, the tick takes several calls, so as not to hold the lock. */
static void on_tick(void *arg)
{
    mcax_t *mcax = arg;
    struct dormancy *dormancy = &rma_of(mcax)->dormancy;
    bool has_fenced = false;
    dormancy->tick += !dormancy->is_tick_unfinished;
    for (int i = 0; i < REMOTES_AT_ONCE && is_due(dormancy); i++) {
        mcax_remote_t *remote = dormancy->watched;
        unwatch(remote);
        if (remote->sleep == REMOTE_DOZING) {
            if (remote->is_mapped && !has_fenced)
                remotes_fence_inline_copies(mcax);
            has_fenced |= remote->is_mapped;
            go_dormant(remote);
        } else if (remote->ops == 0) {
            remote->sleep = REMOTE_DOZING;
            remote_set_visible(remote, false);
        }
        if (remote->sleep != REMOTE_DORMANT)
            watch(remote);
    }
    dormancy->is_tick_unfinished = is_due(dormancy);
    if (dormancy->watched)
        timer_set(progress_loop(mcax), &dormancy->timer, dormancy->is_tick_unfinished ? MICROSECOND : TICK);
}

/* ---- One remote ---- */

void dormancy_watch(mcax_remote_t *remote)
{
    const struct peer *peer = remote->peer;
    if (remote->is_exposed && remote->shape.gpu == REGION_ON_HOST && peer->info.is_local && !peer->is_self)
        watch(remote);
}

/* Returns false if the target has cleared the word first. */
static bool leave_dormancy(mcax_remote_t *remote)
{
    context_count(remote->mcax, COUNT_DORMANT_REMOTES, -1);
    remote->sleep = REMOTE_AWAKE;
    return swap_word(peer_rma(remote->peer)->our_words, remote->grant, remote->grant, 0);
}

void dormancy_wake(mcax_remote_t *remote)
{
    if (remote->sleep == REMOTE_AWAKE || remote->status != MCAX_OK)
        return;
    if (remote->sleep == REMOTE_DORMANT) {
        if (!leave_dormancy(remote)) {
            remote_invalidate(remote, MCAX_REVOKED);
            return;
        }
        watch(remote);
    }
    remote->sleep = REMOTE_AWAKE;
    remote_set_visible(remote, true);
}

void dormancy_forget(mcax_remote_t *remote)
{
    unwatch(remote);
    if (remote->sleep == REMOTE_DORMANT)
        leave_dormancy(remote);
}
