/* What becomes of shared memory when it is freed, or when either process dies. */
#include "probe.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>

/* Large enough to stand out in the device's free memory, beside a context's own. */
#define LARGE (4 * PART)
#define PART (getenv("PROBE_SMALL") ? 4 * MIB : GIB) /* for the double, which copies with the CPU */

enum { SETTLE_US = 300000 };

static size_t free_memory(void)
{
    size_t available;
    MUST(cu.MemGetInfo(&available, &(size_t){0}));
    return available;
}

static void answer_held(const char *name, size_t free_at_first)
{
    answer(name, "%s", free_memory() + LARGE / 2 < free_at_first ? "held" : "released");
}

static void ask_free_while_imported(void)
{
    struct peer peer = start_with_peer();
    size_t free_at_first = free_memory();
    struct note old = peer_export(peer, LARGE, OLD);
    CUdeviceptr imported = open_handle(old.handle), again;

    answer_result("free", peer_run(peer, errand_free, old).result);
    answer_held("memory", free_at_first);
    answer("importer_reads", "%s", text_at(imported));
    if (answer_result("open_again", try_open(&again, old.handle)) == CUDA_SUCCESS)
        MUST(cu.IpcCloseMemHandle(again));

    struct note new = peer_export(peer, LARGE, NEW);
    answer_whether("address_reused", new.pointer == old.pointer);
    answer("importer_then_reads", "%s", text_at(imported));
    fill(imported, LARGE, OTHER);
    answer_whether("write_reaches_new_allocation", peer_run(peer, errand_read, new).value != NEW);
    MUST(peer_run(peer, errand_free, new).result);
    answer_result("close", cu.IpcCloseMemHandle(imported));
    answer_held("memory_after_close", free_at_first);
}

static void ask_exporter_death(void)
{
    struct peer peer = start_with_peer();
    CUdeviceptr local = new_device_memory(PART, BLANK);
    size_t free_at_first = free_memory();
    struct note exported = peer_export(peer, LARGE, OLD), unopened = peer_export(peer, BLOCK, OLD);
    CUdeviceptr imported = open_handle(exported.handle);

    for (int i = 0; i < 500; i++)
        MUST(cu.MemcpyAsync(local, imported, PART, stream));
    answer_result("copies_at_kill", cu.StreamQuery(stream));
    peer_kill(peer);
    answer_result("copies_end", cu.StreamSynchronize(stream));
    answer("copied", "%s", text_at(local + PART - 1));
    answer("later_read", "%s", text_at(imported + LARGE - 1));
    answer_result("later_write", copy_now(imported, local, MIB));
    answer_held("memory", free_at_first);
    answer_result("open_unopened_handle", try_open(&(CUdeviceptr){0}, unopened.handle));
    answer_result("close", cu.IpcCloseMemHandle(imported));
    answer_held("memory_after_close", free_at_first);
    answer_result("open_after_close", try_open(&imported, exported.handle));
    answer("context_still_reads", "%s", text_at(local));
}

static void errand_fork_sleeper(struct note *note)
{
    note->value = fork();
    MUST_HOLD(note->value >= 0);
    while (note->value == 0)
        pause();
}

static void ask_orphan(void)
{
    struct peer peer = start_with_peer();
    size_t free_at_first = free_memory();
    struct note exported = peer_export(peer, LARGE, OLD);
    pid_t sleeper = peer_run(peer, errand_fork_sleeper, exported).value;

    peer_kill(peer);
    usleep(SETTLE_US);
    answer_held("memory_while_child_lives", free_at_first);
    if (answer_result("open", try_open(&exported.pointer, exported.handle)) == CUDA_SUCCESS)
        MUST(cu.IpcCloseMemHandle(exported.pointer));
    kill(sleeper, SIGKILL);
    usleep(3 * SETTLE_US);
    answer_held("memory_after_child", free_at_first);
}

/* Queues over half a second of writes to all but the last byte, then one write to that byte. */
static void errand_flood(struct note *note)
{
    bool from_host = note->value;
    size_t size = from_host ? PART / 16 : note->size - BLOCK;
    CUdeviceptr target = open_handle(note->handle);
    CUdeviceptr source = from_host ? address(new_pinned_memory(size, NEW)) : new_device_memory(size, NEW);
    for (int i = 0; i < 500; i++)
        MUST(cu.MemcpyAsync(target, source, size, stream));
    MUST(cu.MemcpyAsync(target + note->size - 1, source, 1, stream));
}

/* The owner marks a byte at each moment. A mark that is overwritten shows a write that landed after that moment. */
static void importer_death(bool from_host)
{
    enum { BEFORE_KILL = 0, AT_HANG_UP = 4096, AT_EXIT = 8192 };
    struct peer peer = start_with_peer();
    struct note mine = {.size = LARGE, .value = BLANK};
    errand_export(&mine);
    mine.value = from_host;
    peer_run(peer, errand_flood, mine);

    fill(mine.pointer + BEFORE_KILL, 1, OLD);
    usleep(20000);
    answer_whether("writes_land_before_kill", byte_at(mine.pointer + BEFORE_KILL) != OLD);
    double killed = now_us();
    MUST_HOLD(kill(peer.pid, SIGKILL) == 0);
    MUST_HOLD(recv(peer.socket, &(char){0}, 1, 0) <= 0);
    double hung_up = now_us();
    fill(mine.pointer + AT_HANG_UP, 1, OLD);
    double marked = now_us();
    MUST_HOLD(waitpid(peer.pid, NULL, 0) == peer.pid);
    double exited = now_us();
    fill(mine.pointer + AT_EXIT, 1, OLD);
    usleep(SETTLE_US);

    answer_whether("writes_land_after_hang_up", byte_at(mine.pointer + AT_HANG_UP) != OLD);
    answer_whether("writes_land_after_exit", byte_at(mine.pointer + AT_EXIT) != OLD);
    answer_whether("queue_ran_to_its_end", byte_at(mine.pointer + LARGE - 1) == NEW);
    answer("time.since_kill", "hang-up %.0f ms, marked %.0f ms, exit %.0f ms", (hung_up - killed) / 1e3,
           (marked - killed) / 1e3, (exited - killed) / 1e3);
    size_t free_before = free_memory();
    answer_result("owner_frees", cu.MemFree(mine.pointer));
    answer_held("memory", free_before + LARGE);
}

static void ask_importer_death_from_device(void)
{
    importer_death(false);
}

static void ask_importer_death_from_host(void)
{
    importer_death(true);
}

const struct question lifetime_questions[] = {
    {"lifetime.free_while_imported", .ask = ask_free_while_imported},
    {"lifetime.exporter_death", .ask = ask_exporter_death},
    {"lifetime.exporter_leaves_child", .ask = ask_orphan},
    {"lifetime.importer_death.dtod", .ask = ask_importer_death_from_device},
    {"lifetime.importer_death.htod", .ask = ask_importer_death_from_host},
    {0},
};
