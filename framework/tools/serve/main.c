/* mcax serve: registers a file or a folder as a read-only region, prints its key, and answers the fetches. */
#include "../tool.h"
#include "serve.h"

#include <mcax/accelerator.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <utlist.h>

enum { CHECK_INTERVAL_MS = 100, LAST_ANSWER_MS = 1000, RETURN_SECONDS = 5, LOAD_SIZE = 16 << 20 };

static const char help[] =
    "Usage: mcax serve [--gpu] [--keep] [--name NAME] [--outside-links follow|skip] FILE|FOLDER\n"
    "Print a key on one line, and serve FILE or FOLDER until one 'mcax fetch' has finished.\n"
    "Whoever has the key can read the file, or everything in the folder.\n\n"
    "  --gpu        Load the file, or a folder's large files, into GPU memory, and serve from there\n"
    "  --keep       Serve any number of fetches, until interrupted\n"
    "  --name NAME  Print HOST:PORT/NAME instead of a key. Whoever has the same secret_file can\n"
    "               fetch that; the parameter link_port chooses the port\n"
    "  --outside-links follow|skip\n"
    "               Serve what the symbolic links that leave FOLDER lead to, or leave them out.\n"
    "               By default they are refused, but those of a Hugging Face snapshot are followed\n\n"
    "Examples:\n"
    "  mcax serve FILE | mcax fetch COPY\n"
    "  mcax serve --keep FOLDER > key &\n"
    "  mcax fetch COPY < key\n"
    "  mcax serve --mca secret_file secret --mca link_port 7000 --name weights FILE";

struct running_fetch {
    mcax_peer_t peer;
    struct running_fetch *next;
};

/* Callbacks run only inside mcax_progress, so only the main thread uses this struct. */
struct server {
    bool keep, is_gpu;
    const char *name; /* of the region, or NULL */
    struct source source;
    struct reader reader;
    mcax_t *mcax;
    /* The two possible answers to TAG_ASK_STATE. Neither is modified once sent, since unfinished sends read them. */
    struct file_state unchanged, changed;
    mcax_completion_t *answers;
    struct run_buffer *run_buffers;
    struct running_fetch *running;
    bool one_has_finished, saw_change, out_of_memory;
    double awaits_return_until; /* see on_peer_lost */
};

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number)
{
    (void)number;
    interrupted = 1;
}

static struct running_fetch *find_fetch(const struct server *server, mcax_peer_t peer)
{
    struct running_fetch *fetch;
    LL_SEARCH_SCALAR(server->running, fetch, peer, peer);
    return fetch;
}

static void begin_fetch(struct server *server, mcax_peer_t peer)
{
    struct running_fetch *fetch = malloc(sizeof *fetch);
    if (!fetch) {
        server->out_of_memory = true;
        return;
    }
    fetch->peer = peer;
    LL_PREPEND(server->running, fetch);
    reader_on_fetch_begin(&server->reader);
}

/* Returns whether that peer had a fetch running. */
static bool end_fetch(struct server *server, mcax_peer_t peer)
{
    struct running_fetch *fetch = find_fetch(server, peer);
    if (!fetch)
        return false;
    LL_DELETE(server->running, fetch);
    free(fetch);
    reader_on_fetch_end(&server->reader);
    return true;
}

static void send_file_state(struct server *server, mcax_peer_t peer)
{
    if (!server->saw_change && source_has_changed(&server->source)) {
        server->saw_change = true;
        server->changed.changed = server->source.changed;
    }

    /* If the answer cannot be sent, disconnect, or the fetch would wait for it for ever. */
    const struct file_state *state = server->saw_change ? &server->changed : &server->unchanged;
    if (mcax_send(server->mcax, peer, TAG_STATE, state, sizeof *state, server->answers) != MCAX_OK)
        mcax_disconnect(server->mcax, peer);
}

static void on_message(void *arg, const mcax_message_t *message, const void *data)
{
    struct server *server = arg;
    struct file_range range;
    struct run_request request;

    if (message->tag == TAG_ASK_STATE || message->tag == TAG_ASK_AGAIN) {
        if (message->tag == TAG_ASK_STATE && !find_fetch(server, message->from))
            begin_fetch(server, message->from);
        send_file_state(server, message->from);
    } else if (message->tag == TAG_FINISHED) {
        end_fetch(server, message->from);
        server->one_has_finished = true;
    } else if (message->tag == TAG_ASK_RUN && data && message->size == sizeof request) {
        memcpy(&request, data, sizeof request);
        runs_answer(&server->run_buffers, server->mcax, message->from, &server->source, request);
    } else if (message->tag == TAG_RANGE_READ && data && message->size == sizeof range) {
        memcpy(&range, data, sizeof range);
        source_release(&server->source, range);
    }
}

/*
 * If the file has shrunk, a socket call that sends from it fails with EFAULT instead of raising SIGBUS, and the btl
 * drops the connection. That fetch then connects again to ask for the file's state, so the server must still be there.
 */
static void on_peer_lost(void *arg, mcax_peer_t peer)
{
    struct server *server = arg;
    if (!end_fetch(server, peer))
        return;
    tool_say("a fetch ended before it had finished");
    if (source_has_changed(&server->source))
        server->awaits_return_until = tool_now() + RETURN_SECONDS;
}

/* Copies the region's parts into new GPU memory, which the driver reclaims when the context releases the GPU. */
static mcax_status_t register_on_gpu(const struct server *server, mcax_region_t **region)
{
    const struct source *source = &server->source;
    void *memory;
    mcax_status_t status = mcax_gpu_alloc(server->mcax, source->region_size, &memory);
    for (const struct part *part = source->parts; part < source->parts + source->part_count; part++) {
        for (uint64_t at = 0; status == MCAX_OK && at < part->size; at += LOAD_SIZE) {
            const mcax_span_t span = {.size = MIN(LOAD_SIZE, part->size - at)};
            status = mcax_gpu_copy(server->mcax, (char *)memory + part->offset + at, part->memory + at, &span, 1);
            source_release(source, (struct file_range){part->offset + at, span.size});
        }
    }
    return status == MCAX_OK ? mcax_register(server->mcax, memory, source->region_size, MCAX_READ, region) : status;
}

static mcax_status_t register_on_host(const struct server *server, mcax_region_t **region)
{
    const struct source *source = &server->source;
    mcax_range_t ranges[MAX_PARTS];
    for (size_t i = 0; i < source->part_count; i++)
        ranges[i] = (mcax_range_t){source->parts[i].memory, source->parts[i].size};
    return mcax_register_ranges(server->mcax, ranges, source->part_count, MCAX_READ, region);
}

static mcax_status_t register_source(struct server *server, mcax_region_t **region)
{
    static const uint64_t tags[] = {TAG_ASK_STATE, TAG_ASK_AGAIN, TAG_ASK_RUN, TAG_RANGE_READ, TAG_FINISHED};
    const struct source *source = &server->source;

    server->unchanged = (struct file_state){.size = (uint64_t)source->opened.st_size,
                                            .permissions = source->opened.st_mode & ACCESSPERMS,
                                            .entry_count = source->listing.entry_count,
                                            .text_size = source->listing.text_size};

    mcax_status_t status = mcax_completion_create(server->mcax, &server->answers);
    for (size_t i = 0; status == MCAX_OK && i < sizeof tags / sizeof *tags; i++)
        status = mcax_on_message(server->mcax, tags[i], on_message, server);
    if (status == MCAX_OK)
        status = mcax_on_peer_lost(server->mcax, on_peer_lost, server);
    if (status == MCAX_OK)
        status = server->is_gpu ? register_on_gpu(server, region) : register_on_host(server, region);
    if (status == MCAX_OK && server->name)
        status = mcax_region_name(*region, server->name);
    return status;
}

static int answer_fetches(struct server *server)
{
    while (!interrupted && (server->keep || !server->one_has_finished)) {
        if (server->out_of_memory)
            return tool_fail("out of memory");
        if (server->saw_change)
            return source_report_change(&server->source);
        if (reader_left_key_unread(&server->reader))
            return tool_fail("the program that was to receive the key closed the pipe without reading it");
        if (!server->keep && !server->running && tool_now() > server->awaits_return_until &&
            reader_has_given_up(&server->reader))
            return tool_fail("the program that received the key has closed the pipe, and no fetch has finished; "
                             "to fetch later, send the key to a file or use --keep");

        mcax_status_t status = mcax_progress(server->mcax, CHECK_INTERVAL_MS);
        if (status != MCAX_OK && status != MCAX_TIMEOUT)
            return tool_fail("%s", mcax_last_error());
    }
    return TOOL_OK;
}

/* Prints HOST:PORT/NAME in the key's place, so that no secret gets into a log. */
static int announce_name(struct server *server)
{
    char *text;
    if (asprintf(&text, "%s/%s", mcax_host_port(server->mcax), server->name) < 0)
        return tool_fail("out of memory");
    const int result = reader_write_key(&server->reader, text);
    free(text);
    return result;
}

static int check_reachable_by_name(mcax_t *mcax)
{
    const char *secret_file = "";
    mcax_get_param(mcax, "secret_file", &secret_file);
    if (!*secret_file)
        return tool_fail("--name needs a secret that the fetch shares; add '--mca secret_file FILE' on both sides");
    if (mcax_port(mcax) == 0)
        return tool_fail("--name needs a TCP port, and this process listens on none; set link_port");
    return TOOL_OK;
}

static bool has_value(mcax_t *mcax, const char *name, const char *value)
{
    const char *actual;
    return mcax_get_param(mcax, name, &actual) == MCAX_OK && strcmp(actual, value) == 0;
}

/* A fixed port shows that other machines are meant to fetch, unless another setting confines the server. */
static void warn_if_only_local(mcax_t *mcax)
{
    const char *host_port = mcax_host_port(mcax);
    if (mcax_port(mcax) != 0 && strncmp(host_port, "127.", strlen("127.")) != 0)
        return;
    if (!has_value(mcax, "link_port", "0") && has_value(mcax, "link_interfaces", "") &&
        has_value(mcax, "link_advertise", "") && has_value(mcax, "btl", ""))
        tool_say("only this machine can fetch the file, since this process listens on no network interface");
}

static int serve_source(struct server *server)
{
    mcax_region_t *region;
    if (server->name && check_reachable_by_name(server->mcax) != TOOL_OK)
        return TOOL_FAILED;
    if (register_source(server, &region) != MCAX_OK)
        return tool_fail("%s", mcax_last_error());
    warn_if_only_local(server->mcax);
    if ((server->name ? announce_name(server) : reader_write_key(&server->reader, mcax_region_key(region))) != TOOL_OK)
        return TOOL_FAILED;

    int result = answer_fetches(server);
    /* Let unfinished answers leave, since mcax_close would cancel them. A failure only means that a fetch was lost. */
    mcax_wait(server->answers, LAST_ANSWER_MS);
    while (server->running)
        end_fetch(server, server->running->peer);
    return result;
}

int serve_main(int argc, char **argv, const char *const *settings)
{
    static const struct option options[] = {
        {"gpu", no_argument, NULL, 'g'},        {"keep", no_argument, NULL, 'k'},
        {"name", required_argument, NULL, 'n'}, {"outside-links", required_argument, NULL, 'l'},
        {"help", no_argument, NULL, 'h'},       {0}};
    struct server server = {0};
    enum outside_links outside_links = OUTSIDE_REFUSE;

    for (int option; (option = tool_next_option(argc, argv, options)) != -1;) {
        if (option == 'n')
            server.name = optarg;
        else if (option == 'k' || option == 'g')
            *(option == 'k' ? &server.keep : &server.is_gpu) = true;
        else if (option == 'l' && (strcmp(optarg, "follow") == 0 || strcmp(optarg, "skip") == 0))
            outside_links = strcmp(optarg, "follow") == 0 ? OUTSIDE_FOLLOW : OUTSIDE_SKIP;
        else if (option == 'l')
            return tool_bad_usage("--outside-links takes 'follow' or 'skip', not '%s'", optarg);
        else
            return tool_help_or_bad_option(option, help);
    }
    if (argc - optind != 1)
        return tool_bad_usage("name one FILE or FOLDER to serve");

    signal(SIGPIPE, SIG_IGN);
    if (source_open(argv[optind], outside_links, &server.source) != TOOL_OK) {
        source_close(&server.source);
        return TOOL_FAILED;
    }
    if (server.keep) {
        signal(SIGINT, on_interrupt);
        signal(SIGTERM, on_interrupt);
    }

    /* Files are always mapped read-only, so the user could do nothing about that warning. */
    static const char *const overrides[] = {"warn_unpinnable=false", NULL};
    int result = tool_open(settings, overrides, &server.mcax) == TOOL_OK ? serve_source(&server) : TOOL_FAILED;
    tool_close(server.mcax, result);
    runs_free(server.run_buffers);
    source_close(&server.source);
    return result;
}
