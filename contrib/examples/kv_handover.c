/*
 * Hands a KV cache from one process to another. Each side has a tensor for each layer, and a request's pages lie at the
 * same scattered places in all of them. The owner (a prefill server) registers its tensors as one region of many
 * ranges. The reader (a decode server) reads the pages with one batch, which has a span for each page and a stride that
 * steps through the layers, and then notifies the owner.
 *
 * The owner makes a region for each request, so each request has a key of its own. To abort a request, the
 * owner deregisters that region. From then on it may reuse the pages: a late read fails with MCAX_REVOKED.
 *
 * With --gpu all tensors are GPU memory. Only their allocation differs.
 */
#include <err.h>
#include <mcax.h>
#include <mcax/accelerator.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LAYERS = 16, LAYER_PAGES = 64, PAGE_WORDS = 2048, REQUEST_PAGES = 16, REQUESTS = 3, ABORTED_REQUEST = 2 };
enum { TAG_PAGE_LIST, TAG_ATTACHED, TAG_READY, TAG_READ_DONE };

typedef uint64_t page_t[PAGE_WORDS];

struct page_list {
    uint32_t pages[REQUEST_PAGES]; /* where the request's pages lie in each of the owner's layers */
    char key[4096];
};

struct side {
    mcax_t *mcax;
    mcax_peer_t peer;
    mcax_range_t layers[LAYERS];
    mcax_region_t *local; /* the reader's layers, as the local side of its batches */
};

static bool is_gpu;

static void check(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

/* Stands in for the model: no two words of any requests are alike. */
static uint64_t cached_word(uint64_t request, uint64_t layer, uint64_t page, uint64_t word)
{
    return request << 48 | layer << 32 | page << 16 | word;
}

/* Stands in for each side's page allocator. It always picks the same pages, so every request reuses them. */
static uint32_t place_of(uint32_t page, uint32_t odd_stride)
{
    return page * odd_stride % LAYER_PAGES;
}

static struct side open_side(void)
{
    struct side side = {0};
    check(mcax_open(NULL, &side.mcax));
    for (mcax_range_t *layer = side.layers; layer < side.layers + LAYERS; layer++) {
        layer->size = LAYER_PAGES * sizeof(page_t);
        check((is_gpu ? mcax_gpu_alloc : mcax_alloc)(side.mcax, layer->size, &layer->memory));
    }
    return side;
}

/*
 * Copies one page between a layer and the stack. An application would use cudaMalloc and cudaMemcpy instead of mcax's
 * helpers.
 */
static void copy_page(const struct side *side, void *to, const void *from)
{
    check(mcax_gpu_copy(side->mcax, to, from, &(mcax_span_t){.size = sizeof(page_t)}, 1));
}

/* ---- The owner ---- */

static void prefill(const struct side *owner, const struct page_list *page_list, uint32_t request)
{
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        for (uint32_t page = 0; page < REQUEST_PAGES; page++) {
            page_t words;
            for (uint32_t word = 0; word < PAGE_WORDS; word++)
                words[word] = cached_word(request, layer, page, word);
            copy_page(owner, (page_t *)owner->layers[layer].memory + page_list->pages[page], words);
        }
}

static void hand_over(const struct side *owner, uint32_t request)
{
    struct page_list page_list = {0};
    mcax_region_t *region;
    uint32_t echo;

    check(mcax_register_ranges(owner->mcax, owner->layers, LAYERS, MCAX_READ, &region));
    snprintf(page_list.key, sizeof page_list.key, "%s", mcax_region_key(region));
    for (uint32_t page = 0; page < REQUEST_PAGES; page++)
        page_list.pages[page] = place_of(page, 37);

    /* The reader attaches while the pages are being computed. */
    check(mcax_send(owner->mcax, owner->peer, TAG_PAGE_LIST, &page_list, sizeof page_list, NULL));
    prefill(owner, &page_list, request);
    check(mcax_recv(owner->mcax, owner->peer, TAG_ATTACHED, &echo, sizeof echo, NULL, NULL));

    if (request == ABORTED_REQUEST) {
        check(mcax_deregister(region, MCAX_FOREVER));
        prefill(owner, &page_list, request + 1);
        /* The worst case: the reader is not told of the abort, and reads when the pages hold another request's data. */
        check(mcax_send(owner->mcax, owner->peer, TAG_READY, &request, sizeof request, NULL));
        return;
    }
    check(mcax_send(owner->mcax, owner->peer, TAG_READY, &request, sizeof request, NULL));
    check(mcax_recv(owner->mcax, owner->peer, TAG_READ_DONE, &echo, sizeof echo, NULL, NULL));
    if (echo != request)
        errx(1, "the reader reported request %u in place of %u", echo, request);
    check(mcax_deregister(region, MCAX_FOREVER));
}

static void run_owner(int address_pipe)
{
    char address[4096] = "";
    if (read(address_pipe, address, sizeof address - 1) <= 0)
        errx(1, "the reader did not start");

    struct side owner = open_side();
    check(mcax_connect(owner.mcax, address, &owner.peer, NULL));
    for (uint32_t request = 1; request <= REQUESTS; request++)
        hand_over(&owner, request);
    check(mcax_close(owner.mcax, MCAX_FOREVER));
}

/* ---- The reader ---- */

static bool holds_request(const struct side *reader, const mcax_span_t *spans, uint32_t request)
{
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        for (uint32_t page = 0; page < REQUEST_PAGES; page++) {
            page_t words;
            copy_page(reader, words, (char *)reader->layers[layer].memory + spans[page].local);
            for (uint32_t word = 0; word < PAGE_WORDS; word++)
                if (words[word] != cached_word(request, layer, page, word))
                    return false;
        }
    return true;
}

/* Reads the pages and notifies the owner. The notification is sent only if every page has arrived. */
static mcax_status_t read_pages(const struct side *reader, mcax_remote_t *remote, const mcax_span_t *spans,
                                uint32_t request)
{
    const mcax_stride_t each_layer = {
        .count = LAYERS, .local = reader->layers[0].size, .remote = mcax_remote_range_size(remote)};
    const mcax_batch_t batch = {reader->local, remote, spans, REQUEST_PAGES, &each_layer, 1};
    mcax_completion_t *done;
    check(mcax_completion_create(reader->mcax, &done));
    /* A call that fails also fails `done`, so only the result of the wait needs checking. */
    if (mcax_read(&batch, 1, done) == MCAX_OK)
        mcax_notify(reader->mcax, reader->peer, TAG_READ_DONE, &request, sizeof request, done);
    mcax_status_t status = mcax_wait(done, MCAX_FOREVER);
    check(mcax_completion_destroy(done));
    return status;
}

static void receive_request(const struct side *reader, uint32_t request)
{
    struct page_list page_list;
    mcax_remote_t *remote;
    mcax_span_t spans[REQUEST_PAGES];

    check(mcax_recv(reader->mcax, reader->peer, TAG_PAGE_LIST, &page_list, sizeof page_list, NULL, NULL));
    check(mcax_attach(reader->mcax, page_list.key, &remote, NULL));
    for (uint32_t page = 0; page < REQUEST_PAGES; page++)
        spans[page] = (mcax_span_t){.local = place_of(page, 11) * sizeof(page_t),
                                    .remote = page_list.pages[page] * sizeof(page_t),
                                    .size = sizeof(page_t)};
    check(mcax_send(reader->mcax, reader->peer, TAG_ATTACHED, &request, sizeof request, NULL));
    check(mcax_recv(reader->mcax, reader->peer, TAG_READY, &request, sizeof request, NULL, NULL));

    mcax_status_t status = read_pages(reader, remote, spans, request);
    if (status == MCAX_REVOKED) {
        if (!holds_request(reader, spans, request - 1))
            errx(1, "request %u: bytes arrived after the abort", request);
        printf("request %u: aborted by the owner; no byte of the reused pages was read\n", request);
    } else {
        check(status);
        if (!holds_request(reader, spans, request))
            errx(1, "request %u: wrong bytes", request);
        printf("request %u: pulled %d pages from each of %d layers by %s; every byte is right\n", request,
               REQUEST_PAGES, LAYERS, mcax_remote_path(remote));
    }
    mcax_detach(remote);
}

static void run_reader(int address_pipe)
{
    struct side reader = open_side();
    check(mcax_register_ranges(reader.mcax, reader.layers, LAYERS, 0, &reader.local)); /* 0: no peer may attach */
    const char *address = mcax_address(reader.mcax);
    if (write(address_pipe, address, strlen(address)) < 0)
        err(1, "cannot pass on the address");

    /* Do not wait for ever on an owner that failed before it connected. */
    mcax_message_t first_message;
    check(mcax_probe(reader.mcax, MCAX_ANY_PEER, TAG_PAGE_LIST, &first_message, 30 * 1000));
    reader.peer = first_message.from;
    for (uint32_t request = 1; request <= REQUESTS; request++)
        receive_request(&reader, request);
    check(mcax_close(reader.mcax, MCAX_FOREVER));
}

int main(int argc, char **argv)
{
    is_gpu = argc == 2 && strcmp(argv[1], "--gpu") == 0;
    if (argc > 1 && !is_gpu)
        errx(2, "usage: kv_handover [--gpu]");
    int address_pipe[2], status;
    if (pipe(address_pipe) < 0)
        err(1, "cannot make a pipe");
    pid_t reader = fork();
    if (reader < 0)
        err(1, "cannot start the reader");
    if (reader == 0) {
        run_reader(address_pipe[1]);
        return 0;
    }
    close(address_pipe[1]);
    run_owner(address_pipe[0]);
    return waitpid(reader, &status, 0) == reader && status == 0 ? 0 : 1;
}
