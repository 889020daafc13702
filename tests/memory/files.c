/* A mapped file can lose its pages, or fail to get them. That must not raise SIGBUS in the region's owner. */
#include "kinds.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { FILE_PART = 1, PARTS };

static int create_file(size_t size)
{
    const int file = memfd_create("file", MFD_CLOEXEC);
    EXPECT(ftruncate(file, (off_t)size) == 0);
    return file;
}

/* ---- The owner publishes a flat region and a list. It then lets the peer find the file whole, and then not ---- */

static void expect_missing_pages(struct side *side, const char *text)
{
    mcax_remote_t *flat = attach_on_any_path(side), *list = attach_on_any_path(side);
    expect_reads(side, flat, FILE_PART, MOVES);
    expect_writes(side, list, FILE_PART, MOVES);
    channel_barrier(side);
    channel_barrier(side);
    for (int i = 0; i < 2; i++) {
        expect_writes(side, i ? list : flat, FILE_PART, (struct outcome){MCAX_SYSTEM, text});
        expect_reads(side, i ? list : flat, FILE_PART, (struct outcome){MCAX_SYSTEM, "fallocate"});
    }
}

static void publish_file(struct side *side, int file)
{
    char *memory = map_parts(PARTS);
    map_file_at(memory + FILE_PART * PART, file);
    fill_with_target_seed(side, memory + FILE_PART * PART);
    publish_parts(side, memory, PARTS, false);
    publish_parts(side, memory, PARTS, true);
    channel_barrier(side);
}

static void access_shrunk_file(struct side *side)
{
    expect_missing_pages(side, "file has shrunk");
}

static void own_shrunk_file(struct side *side)
{
    const int file = create_file(PART);
    publish_file(side, file);
    EXPECT(ftruncate(file, 0) == 0);
    channel_barrier(side);
    close(file);
}

static void access_on_kernel(struct side *side)
{
    connect_on_kernel(side);
    access_shrunk_file(side);
}

static void own_on_kernel(struct side *side)
{
    connect_on_kernel(side);
    own_shrunk_file(side);
}

static void access_full_disk(struct side *side)
{
    if (unshare(CLONE_NEWNS) != 0)
        skip_with_peer(side, "a mount namespace needs CAP_SYS_ADMIN");
    expect_missing_pages(side, "disk is full");
}

/* The disk has room for one part. The file becomes sparse, and another then takes that room. */
static void own_full_disk(struct side *side)
{
    if (unshare(CLONE_NEWNS) != 0)
        channel_recv(side); /* until the lead has skipped the case */
    EXPECT(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
    EXPECT(mount("small", "/tmp", "tmpfs", 0, "size=512k") == 0);
    const int file = open("/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    const int other = open("/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    EXPECT(umount2("/tmp", MNT_DETACH) == 0 && ftruncate(file, PART) == 0);
    publish_file(side, file);
    EXPECT(fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, PART) == 0);
    EXPECT(fallocate(other, 0, 0, PART) == 0);
    channel_barrier(side);
    channel_barrier(side);
    close(file);
    close(other);
}

static void access_full_disk_and_release(struct side *side)
{
    access_full_disk(side);
    channel_barrier(side);
}

/* ---- A file that shrinks in the middle of a copy ---- */

/* tcp passes the pages to its sockets, and loses the connection if one goes missing meanwhile. */
static void access_changing_file(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    const struct buffer *buffer = buffer_new(side, PART, BLANK);
    for (unsigned failures = 0, i = 0; failures < rounds(30); i++) {
        const mcax_status_t status =
            i % 2 ? mcax_put(remote, 0, buffer->data, PART, NULL) : mcax_get(remote, 0, buffer->data, PART, NULL);
        if (status == MCAX_PEER_LOST && strcmp(this_configuration->transport, "tcp") == 0)
            break;
        failures += EXPECT_EITHER(MCAX_OK, MCAX_SYSTEM, status) != MCAX_OK;
    }
    channel_send(side, 0);
}

static void own_changing_file(struct side *side)
{
    const int file = create_file(PART);
    char *memory = map_parts(1);
    map_file_at(memory, file);
    publish_parts(side, memory, 1, false);
    for (unsigned i = 0; !channel_is_readable(side); i++) {
        EXPECT(ftruncate(file, i % 2 ? PART : 0) == 0);
        usleep(200);
    }
    channel_recv(side);
    close(file);
}

const struct test_case file_cases[] = {
    {"shrunk_file_is_an_error", "Every call on a file that has shrunk gives an error that says so.", access_shrunk_file,
     own_shrunk_file, .flags = SELF},
    {"shrunk_file_before_linux_6_11", "The same without PROCMAP_QUERY.", access_on_kernel, own_on_kernel,
     BARE | FIRST_ONLY, BEFORE_6_11, .settings = {"btl_smcuda_use_cma=false"}},
    {"shrunk_file_in_a_sandbox", "The same where the kernel offers only /proc/self/maps and futexes.", access_on_kernel,
     own_on_kernel, BARE | FIRST_ONLY, SANDBOXED, .settings = {"btl_smcuda_use_cma=false"}},
    {"full_disk_is_an_error", "Every call on a sparse file whose disk is full gives an error that advises fallocate.",
     access_full_disk_and_release, own_full_disk, .flags = SELF},
    {"file_may_shrink_during_a_copy", "The owner survives a file that is truncated while its bytes move.",
     access_changing_file, own_changing_file, .flags = SELF | THREADED, .settings = {"verbose=-1"}},
    {0},
};

/* ---- Taking a shrunk file back from tcp, which copies what it has yet to send ---- */

#define UNSENT_SIZE (256 * MIB)

static void deregister_shrunk_file(struct side *side)
{
    const int file = create_file(UNSENT_SIZE);
    char *memory = mmap(NULL, UNSENT_SIZE, PROT_READ, MAP_SHARED, file, 0);
    EXPECT(memory != MAP_FAILED);
    mcax_region_t *region = publish_region(side, memory, UNSENT_SIZE, MCAX_READ);
    uint64_t gathered;
    while ((gathered = counter_of(side, "btl_tcp_gathered_bytes")) == 0) { /* the stripes take a moment to open */
        channel_send(side, true);
        channel_barrier(side);
    }
    channel_send(side, false);
    EXPECT(waitpid(side->pid, NULL, WUNTRACED) == side->pid);
    EXPECT_SOON(counter_of(side, "btl_tcp_gathered_bytes") > gathered);
    do {
        gathered = counter_of(side, "btl_tcp_gathered_bytes");
        sleep_ms(MOMENT_MS);
    } while (counter_of(side, "btl_tcp_gathered_bytes") != gathered);

    EXPECT(ftruncate(file, 0) == 0);
    OK(mcax_deregister(region, patience_ms()));
    resume_peer(side);
    close(file);
}

static void stop_in_mid_get(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    char *memory = map_parts(UNSENT_SIZE / PART);
    while (channel_recv(side)) {
        OK(mcax_get(remote, 0, memory, PART, NULL));
        channel_barrier(side);
    }
    OK(mcax_get(remote, 0, memory, UNSENT_SIZE, side->done));
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    raise(SIGSTOP);
    EXPECT(await(side->done) != MCAX_OK);
}

/* ---- A slow disk, which userfaultfd imitates. tcp must not wait for it under the lock ---- */

/* The variant says whether the peer writes. */
static void own_slow_file(struct side *side)
{
    const int faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC);
    if (faults < 0)
        skip_with_peer(side, "userfaultfd needs CAP_SYS_PTRACE");
    const int file = create_file(PART);
    char *memory = map_parts(PARTS), *slow = memory + FILE_PART * PART;
    map_file_at(slow, file);
    close(file);
    mcax_region_t *region = publish_parts(side, memory, PARTS, false);
    while (counter_of(side, "btl_tcp_gathered_bytes") == 0 || counter_of(side, "btl_tcp_placed_bytes") == 0) {
        channel_send(side, true); /* the stripes take a moment to open */
        channel_barrier(side);
    }
    struct uffdio_register watch = {{(uintptr_t)slow, PART}, .mode = UFFDIO_REGISTER_MODE_MISSING};
    EXPECT(ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) == 0);
    EXPECT(ioctl(faults, UFFDIO_REGISTER, &watch) == 0);
    if (this_case->variant)
        forbid_guarded_writes();
    channel_send(side, false);

    struct uffd_msg fault;
    EXPECT(read(faults, &fault, sizeof fault) == sizeof fault);
    mcax_region_t *other;
    OK(mcax_register(side->mcax, memory, PART, MCAX_READ, &other)); /* this needs the lock */
    if (!this_case->variant)
        EXPECT_STATUS(MCAX_TIMEOUT, mcax_deregister(region, 0)); /* its pages are still being touched */
    close(faults);
    channel_barrier(side);
    OK(mcax_deregister(region, patience_ms()));
}

static void access_slow_file(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    char *data = buffer_new(side, PART, BLANK)->data;
    while (channel_recv(side)) {
        OK(mcax_get(remote, 0, data, PART, NULL));
        OK(mcax_put(remote, 0, data, PART, NULL));
        channel_barrier(side);
    }
    if (this_case->variant)
        OK(mcax_put(remote, FILE_PART * PART, data, PART, NULL));
    else
        EXPECT_STATUS(MCAX_REVOKED, mcax_get(remote, FILE_PART * PART, data, PART, NULL));
    channel_barrier(side);
}

const struct test_case recall_cases[] = {
    {"slow_read_leaves_the_lock_free", "The owner's calls go on while a get waits for a file's page.", own_slow_file,
     access_slow_file, THREADED, .variant = false},
    {"slow_write_leaves_the_lock_free", "The same for a put, which needs none of the guard's system calls.",
     own_slow_file, access_slow_file, THREADED, .variant = true},
    {"shrunk_file_can_be_deregistered", "A file may shrink while tcp has its pages queued for a stopped reader.",
     deregister_shrunk_file, stop_in_mid_get, .settings = {"verbose=-1"}},
    {0},
};
