/* Steps that many cases share: message sizes, sends and receives of patterns, and registering and attaching regions. */
#include "harness.h"

#include <ctype.h>
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

enum { TOP_POWER = 22 };
#define EXCHANGE_TAG (UINT64_MAX / 5)

static const size_t gigabyte_sizes[] = {2048 * MIB + 4097, 4096 * MIB + 8193};

/* The sizes are 0, 1 and 2; then 2^n - 1, 2^n and 2^n + 1 for each n from 2 to TOP_POWER; then one large size. */
size_t size_count(void)
{
    return this_case->flags & GIGABYTES ? COUNT_OF(gigabyte_sizes) : 3 * TOP_POWER + 1;
}

size_t size_at(size_t index)
{
    if (this_case->flags & GIGABYTES)
        return gigabyte_sizes[index];
    if (index < 3)
        return index;
    if (index == size_count() - 1)
        return 17 * MIB + 12345;
    return ((size_t)2 << (index / 3)) - 1 + index % 3;
}

size_t mixed_size(size_t index)
{
    static const size_t sizes[] = {8, 300001, 0, 33, 70001, 1, 4097, 20, 16385, 1000, 150, 8192, 40};
    return sizes[index % COUNT_OF(sizes)];
}

mcax_completion_t *new_completion(const struct side *side)
{
    mcax_completion_t *done = NULL;
    OK(mcax_completion_create(side->mcax, &done));
    return done;
}

mcax_status_t await(mcax_completion_t *done)
{
    return mcax_wait(done, patience_ms());
}

mcax_status_t abort_and_wait(mcax_completion_t *done)
{
    OK(mcax_abort(done));
    return await(done);
}

mcax_status_t final_status(mcax_status_t started, mcax_completion_t *done)
{
    return started == MCAX_OK ? await(done) : EXPECT_STATUS(started, mcax_wait(done, 0));
}

struct buffer *start_send(struct side *side, uint64_t tag, size_t size, uint64_t seed)
{
    struct buffer *buffer = buffer_new(side, size, seed);
    OK(mcax_send(side->mcax, side->peer, tag, buffer->data, size, side->done));
    return buffer;
}

struct buffer *start_recv(struct side *side, uint64_t tag, size_t capacity)
{
    struct buffer *buffer = buffer_new(side, capacity, BLANK);
    OK(mcax_recv(side->mcax, side->peer, tag, buffer->data, capacity, NULL, side->done));
    return buffer;
}

void send_pattern(struct side *side, uint64_t tag, size_t size, uint64_t seed)
{
    struct buffer *buffer = buffer_new(side, size, seed);
    OK(mcax_send(side->mcax, side->peer, tag, buffer->data, size, NULL));
    fill(buffer, BLANK); /* the send has completed, so the receiver must not see this change */
    buffer_free(buffer);
}

void recv_pattern(struct side *side, uint64_t tag, size_t size, uint64_t seed)
{
    struct buffer *buffer = buffer_new(side, size, BLANK);
    mcax_message_t message = {0};
    OK(mcax_recv(side->mcax, side->peer, tag, buffer->data, size, &message, NULL));
    EXPECT_EQUAL(side->peer, message.from);
    EXPECT_EQUAL(tag, message.tag);
    EXPECT_EQUAL(size, message.size);
    EXPECT(has_pattern(buffer, seed));
    buffer_free(buffer);
}

void await_arrival(struct side *side, uint64_t tag)
{
    mcax_message_t message;
    OK(mcax_probe(side->mcax, side->peer, tag, &message, patience_ms()));
}

bool nothing_arrives(struct side *side, uint64_t tag)
{
    mcax_message_t message;
    return mcax_probe(side->mcax, MCAX_ANY_PEER, tag, &message, MOMENT_MS) == MCAX_TIMEOUT;
}

void await_loss(struct side *side)
{
    EXPECT_SOON(mcax_peer_transport(side->mcax, side->peer) == NULL);
}

void exchange_messages(struct side *side, size_t size)
{
    struct buffer *sent = start_send(side, EXCHANGE_TAG, size, size);
    recv_pattern(side, EXCHANGE_TAG, size, size);
    OK(await(side->done));
    buffer_free(sent);
}

mcax_region_t *publish_region(struct side *side, void *memory, size_t size, unsigned access)
{
    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, memory, size, access, &region));
    channel_send_text(side, mcax_region_key(region));
    return region;
}

struct published_region publish_new_region(struct side *side, size_t size, unsigned access)
{
    struct buffer *buffer = buffer_new(side, size, TARGET_SEED);
    return (struct published_region){buffer, publish_region(side, buffer->data, size, access)};
}

/* The kernel checks permission before it checks the address, so EFAULT for address 0 means that reads are allowed. */
static bool may_read_memory_of(pid_t pid)
{
    char byte;
    return process_vm_readv(pid, &(struct iovec){&byte, 1}, 1, &(struct iovec){NULL, 1}, 1, 0) < 0 && errno == EFAULT;
}

const char *expected_path(const struct side *side)
{
    const char *fallback = this_configuration->path_without_cma;
    return fallback && !may_read_memory_of(side->pid ? side->pid : getppid()) ? fallback : this_configuration->path;
}

bool has_method(const struct side *side, const char *method)
{
    return strcmp(strchr(expected_path(side), ':') + 1, method) == 0;
}

bool is_direct(const struct side *side)
{
    return !has_method(side, "copy") && !has_method(side, "messages") && !has_method(side, "staged") &&
           !has_method(side, "gpu_staged");
}

mcax_remote_t *attach_on_any_path(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    return remote;
}

mcax_remote_t *attach_published_later(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach_later(side->mcax, key, &remote));
    return remote;
}

mcax_remote_t *attach_published(struct side *side)
{
    mcax_remote_t *remote = attach_on_any_path(side);
    if (this_configuration->path)
        EXPECT_TEXT(expected_path(side), mcax_remote_path(remote));
    return remote;
}

void read_and_write(struct side *side, mcax_remote_t *remote)
{
    size_t size = mcax_remote_size(remote);
    struct buffer *original = buffer_new(side, size, BLANK), *other = buffer_new(side, size, INITIATOR_SEED);
    OK(mcax_get(remote, 0, original->data, size, NULL));
    EXPECT(has_pattern(original, TARGET_SEED));
    OK(mcax_put(remote, 0, other->data, size, NULL));
    fill(other, BLANK);
    OK(mcax_get(remote, 0, other->data, size, NULL));
    EXPECT(has_pattern(other, INITIATOR_SEED));
    OK(mcax_put(remote, 0, original->data, size, NULL));
    buffer_free(original);
    buffer_free(other);
}

/* Moves a whole region: as many blocks as fit, by a stride, and the rest as a second batch. */
static void move_in_blocks(bool is_write, const struct range_set *local, mcax_remote_t *remote)
{
    enum { BLOCK = 5000 };
    const uint64_t blocks = local->size / BLOCK, rest = blocks * BLOCK;
    const mcax_batch_t batches[] = {
        {local->region, remote, &(mcax_span_t){rest, rest, local->size - rest}, 1},
        {local->region, remote, &(mcax_span_t){0, 0, blocks ? BLOCK : 0}, 1, &(mcax_stride_t){blocks, BLOCK, BLOCK}, 1},
    };
    OK((is_write ? mcax_write : mcax_read)(batches, COUNT_OF(batches), NULL));
}

void read_and_write_batches(struct side *side, mcax_remote_t *remote)
{
    const size_t size = mcax_remote_size(remote), sizes[] = {size / 3, size - size / 3};
    struct range_set original = range_set_new(side, sizes, COUNT_OF(sizes), ONE_KIND, BLANK, 0),
                     other = range_set_new(side, sizes, COUNT_OF(sizes), ONE_KIND, INITIATOR_SEED, 0);
    move_in_blocks(false, &original, remote);
    EXPECT(range_set_has_pattern(&original, TARGET_SEED));
    move_in_blocks(true, &other, remote);
    range_set_fill(&other, BLANK);
    move_in_blocks(false, &other, remote);
    EXPECT(range_set_has_pattern(&other, INITIATOR_SEED));
    move_in_blocks(true, &original, remote);
    range_set_free(&original);
    range_set_free(&other);
}

void own_region(struct side *side)
{
    publish_new_region(side, LARGE, READ_WRITE);
}

static int armed_fd = -1;

mcax_status_t arm_descriptor(struct side *side)
{
    int fd = -1;
    mcax_status_t status = EXPECT_EITHER(MCAX_OK, MCAX_BUSY, mcax_arm(side->mcax, &fd));
    EXPECT(fd >= 0 && (armed_fd == -1 || fd == armed_fd));
    armed_fd = fd;
    return status;
}

bool armed_descriptor_is_readable(int timeout_ms)
{
    return poll(&(struct pollfd){.fd = armed_fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

void arm_until_idle(struct side *side)
{
    EXPECT_SOON(arm_descriptor(side) == MCAX_OK && !armed_descriptor_is_readable(MOMENT_MS));
}

void sleep_until_event(struct side *side)
{
    EXPECT(arm_descriptor(side) == MCAX_BUSY || armed_descriptor_is_readable(patience_ms()));
}

bool is_lead(const struct side *side)
{
    return side->pid != 0 || side->channel < 0;
}

void open_and_connect(struct side *side, const char *extra_setting)
{
    open_context(side, extra_setting);
    if (is_lead(side))
        *side = start_peer(side, 0);
    connect_sides(side);
}

uint64_t counter_of(const struct side *side, const char *name)
{
    uint64_t value = 0;
    OK(mcax_get_counter(side->mcax, name, &value));
    return value;
}

/* Nothing is prefetched from GPU memory or from the context itself, nor if the size is past the btl's eager limit. */
void expect_few_round_trips(const struct side *side, size_t received, size_t total, uint64_t offered)
{
    if (side->memory == &gpu_memory || this_configuration->is_self || offered >= total)
        return;
    int64_t round_trips = (int64_t)(received - (total - offered) - counter_of(side, "prefetched_messages"));
    EXPECT_BELOW(total / 20, round_trips);
}

bool is_one_word(const char *text)
{
    if (!text || !*text)
        return false;
    while (isgraph((unsigned char)*text))
        text++;
    return *text == '\0';
}

int64_t process_status(const char *field)
{
    FILE *file = fopen("/proc/self/status", "re");
    EXPECT(file);
    char line[256];
    size_t length = strlen(field);
    do
        EXPECT(fgets(line, sizeof line, file));
    while (strncmp(line, field, length) != 0 || line[length] != ':');
    fclose(file);
    return strtoll(line + length + 1, NULL, 10);
}
