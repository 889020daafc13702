/* Test buffers in host or GPU memory, with guard bytes, and the byte patterns that fill and check them. */
#include "harness.h"

#include <mcax/accelerator.h>
#include <stdio.h>
#include <utlist.h>

enum { GUARD_SIZE = 64, PIECE_SIZE = 16384, PIECE_WORDS = PIECE_SIZE / 8 + 1 };

static void *malloc_allocate(mcax_t *mcax, size_t size)
{
    (void)mcax;
    return malloc(size);
}

static void malloc_release(mcax_t *mcax, void *memory)
{
    (void)mcax;
    free(memory);
}

static void *library_allocate(mcax_t *mcax, size_t size)
{
    void *memory = NULL;
    OK(mcax_alloc(mcax, size, &memory));
    return memory;
}

static void library_release(mcax_t *mcax, void *memory)
{
    OK(mcax_free(mcax, memory));
}

/* GPU memory is allocated through a context of its own, so that it stays valid after a case closes its contexts. */
static mcax_t *gpu_context;

static void open_gpu_context(void)
{
    OK(mcax_open((const char *[]){"btl=self", "verbose=-1", NULL}, &gpu_context));
}

static void *gpu_allocate(mcax_t *mcax, size_t size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    (void)mcax;
    void *memory = NULL;
    pthread_once(&once, open_gpu_context);
    OK(mcax_gpu_alloc(gpu_context, size, &memory));
    return memory;
}

static void gpu_release(mcax_t *mcax, void *memory)
{
    (void)mcax;
    OK(mcax_gpu_free(gpu_context, memory));
}

static void *gpu_copy(void *to, const void *from, size_t size)
{
    OK(mcax_gpu_copy(gpu_context, to, from, &(mcax_span_t){.size = size}, 1));
    return to;
}

void start_gpu(void)
{
    gpu_release(NULL, gpu_allocate(NULL, 1));
}

const struct memory_kind malloc_memory = {malloc_allocate, malloc_release, memcpy};
const struct memory_kind library_memory = {library_allocate, library_release, memcpy};
const struct memory_kind gpu_memory = {gpu_allocate, gpu_release, gpu_copy};

/*
 * Generates `size` bytes of the pattern `seed` from its byte `position` on, and returns their start within `words`. No
 * two words of a pattern are equal, so a misplaced block is detected at any distance. The sanitizers are off here
 * because this loop runs for every byte of every case.
 */
__attribute__((no_sanitize("address", "thread", "undefined"))) static const unsigned char *
generate_pattern(uint64_t words[PIECE_WORDS], size_t size, uint64_t seed, uint64_t position)
{
    uint64_t state = (position / 8 + 1) * 0x9e3779b97f4a7c15 + (seed + 1) * 0xc2b2ae3d27d4eb4f;
    for (size_t i = 0; i < (position % 8 + size + 7) / 8; i++, state += 0x9e3779b97f4a7c15)
        words[i] = state ^ (state >> 29);
    return (const unsigned char *)words + position % 8;
}

static size_t piece_size(size_t left)
{
    return left < PIECE_SIZE ? left : PIECE_SIZE;
}

static void write_pattern(const struct memory_kind *kind, char *data, size_t size, uint64_t seed, uint64_t position)
{
    uint64_t words[PIECE_WORDS];
    for (size_t at = 0; at < size; at += PIECE_SIZE) {
        size_t piece = piece_size(size - at);
        kind->copy(data + at, generate_pattern(words, piece, seed, position + at), piece);
    }
}

static bool bytes_match_pattern(const struct memory_kind *kind, const char *data, size_t size, uint64_t seed,
                                uint64_t position)
{
    uint64_t words[PIECE_WORDS] = {0};
    unsigned char actual[PIECE_SIZE];
    for (size_t at = 0; at < size; at += PIECE_SIZE) {
        size_t piece = piece_size(size - at);
        const unsigned char *expected = generate_pattern(words, piece, seed, position + at);
        if (memcmp(kind->copy(actual, data + at, piece), expected, piece) == 0)
            continue;
        size_t wrong = 0;
        while (memcmp(actual + wrong, expected + wrong, 1) == 0)
            wrong++;
        fprintf(stderr, "%s %zu of %zu is 0x%02x, not 0x%02x\n", seed == GUARD ? "guard byte" : "byte", at + wrong,
                size, actual[wrong], expected[wrong]);
        return false;
    }
    return true;
}

/*
 * Lists every live buffer. Host buffers that a case never frees stay reachable, so any leak that LeakSanitizer reports
 * is the library's.
 */
static struct buffer *buffers;
static pthread_mutex_t buffers_lock = PTHREAD_MUTEX_INITIALIZER;

struct buffer *buffer_of(const struct side *side, const struct memory_kind *kind, size_t size, uint64_t seed)
{
    struct buffer *buffer = malloc(sizeof *buffer);
    char *block = kind->allocate(side->mcax, GUARD_SIZE + size + GUARD_SIZE);
    EXPECT(buffer && block);
    *buffer = (struct buffer){.data = block + GUARD_SIZE, .size = size, .kind = kind, .mcax = side->mcax};
    write_pattern(buffer->kind, block, GUARD_SIZE, GUARD, 0);
    write_pattern(buffer->kind, buffer->data + size, GUARD_SIZE, GUARD, GUARD_SIZE);
    fill(buffer, seed);

    pthread_mutex_lock(&buffers_lock);
    DL_APPEND(buffers, buffer);
    pthread_mutex_unlock(&buffers_lock);
    return buffer;
}

struct buffer *buffer_new(const struct side *side, size_t size, uint64_t seed)
{
    return buffer_of(side, side->memory, size, seed);
}

const struct memory_kind *host_kind(const struct side *side)
{
    return side->memory == &library_memory ? &library_memory : &malloc_memory;
}

void buffer_free(struct buffer *buffer)
{
    pthread_mutex_lock(&buffers_lock);
    DL_DELETE(buffers, buffer);
    pthread_mutex_unlock(&buffers_lock);
    buffer->kind->release(buffer->mcax, buffer->data - GUARD_SIZE);
    free(buffer);
}

void free_gpu_buffers(void)
{
    struct buffer *buffer, *next;
    DL_FOREACH_SAFE(buffers, buffer, next)
        if (buffer->kind == &gpu_memory)
            buffer_free(buffer);
}

/* A free may fail here, after a case that has reset the device or made it fault. */
void stop_gpu(void)
{
    struct buffer *buffer;
    DL_FOREACH(buffers, buffer)
        if (buffer->kind == &gpu_memory)
            (void)mcax_gpu_free(gpu_context, buffer->data - GUARD_SIZE);
    OK(mcax_close(gpu_context, patience_ms()));
}

void fill_part(struct buffer *buffer, size_t offset, size_t size, uint64_t seed)
{
    write_pattern(buffer->kind, buffer->data + offset, size, seed, offset);
}

void fill_from(struct buffer *buffer, uint64_t seed, uint64_t position)
{
    write_pattern(buffer->kind, buffer->data, buffer->size, seed, position);
}

void fill(struct buffer *buffer, uint64_t seed)
{
    fill_part(buffer, 0, buffer->size, seed);
}

bool part_has_pattern(const struct buffer *buffer, size_t offset, size_t size, uint64_t seed, uint64_t position)
{
    return bytes_match_pattern(buffer->kind, buffer->data + offset, size, seed, position) &&
           bytes_match_pattern(buffer->kind, buffer->data - GUARD_SIZE, GUARD_SIZE, GUARD, 0) &&
           bytes_match_pattern(buffer->kind, buffer->data + buffer->size, GUARD_SIZE, GUARD, GUARD_SIZE);
}

bool has_pattern(const struct buffer *buffer, uint64_t seed)
{
    return part_has_pattern(buffer, 0, buffer->size, seed, 0);
}

bool host_has_pattern(const void *data, size_t size, uint64_t seed)
{
    return bytes_match_pattern(&malloc_memory, data, size, seed, 0);
}

bool has_either_pattern(const struct buffer *buffer, uint64_t one, uint64_t other)
{
    uint64_t words[2][PIECE_WORDS] = {0};
    unsigned char actual[PIECE_SIZE];
    for (size_t at = 0; at < buffer->size; at += PIECE_SIZE) {
        size_t piece = piece_size(buffer->size - at);
        const unsigned char *first = generate_pattern(words[0], piece, one, at),
                            *second = generate_pattern(words[1], piece, other, at);
        buffer->kind->copy(actual, buffer->data + at, piece);
        if (memcmp(actual, first, piece) == 0 || memcmp(actual, second, piece) == 0)
            continue;
        for (size_t i = 0; i < piece; i++) {
            if (actual[i] != first[i] && actual[i] != second[i]) {
                fprintf(stderr, "byte %zu of %zu is 0x%02x, not 0x%02x or 0x%02x\n", at + i, buffer->size, actual[i],
                        first[i], second[i]);
                return false;
            }
        }
    }
    return part_has_pattern(buffer, 0, 0, one, 0);
}
