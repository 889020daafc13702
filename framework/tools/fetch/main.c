/* mcax fetch: copies the file or folder that `mcax serve` offers, by a key from standard input or by a name. */
#include "../tool.h"
#include "fetch.h"

#include <ctype.h>
#include <mcax/accelerator.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { KEY_INPUT_LIMIT = 16384, FIRST_ANSWER_SECONDS = 10, SECOND_CALL_MS = 4000 };

static const char help[] =
    "Usage: mcax fetch [--gpu] OUTPUT\n"
    "       mcax fetch [--gpu] HOST:PORT/NAME OUTPUT\n"
    "Read a key from standard input, and copy the file or folder from 'mcax serve' to OUTPUT.\n"
    "HOST:PORT/NAME takes the key's place for 'mcax serve --name NAME' with the same secret_file.\n"
    "OUTPUT appears only when the copy is complete; until then an existing OUTPUT is left as it is.\n"
    "A device, a pipe, or - for standard output, is written in place.\n"
    "For a folder, OUTPUT must not exist yet.\n\n"
    "  --gpu  Fetch into GPU memory, and write OUTPUT from there\n\n"
    "Examples:\n"
    "  mcax serve FILE | mcax fetch COPY\n"
    "  mcax fetch --mca secret_file secret node1:7000/weights COPY";

struct fetch {
    const char *source; /* the name on the command line, or else `input` */
    char input[KEY_INPUT_LIMIT];
    struct output output;
    mcax_t *mcax;
    mcax_remote_t *remote;
    mcax_peer_t server;
    bool is_gpu, is_second_call;
    void *gpu_buffer;       /* with --gpu; the driver reclaims it when the context releases the GPU */
    struct listing listing; /* empty for a single file */
    struct folder_copy *folder_copy;
};

/*
 * Reads the first line that is not blank. It does not wait for end of file, because the server keeps its output open.
 */
static int read_key(char key[KEY_INPUT_LIMIT])
{
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    size_t length = 0;

    if (isatty(STDIN_FILENO))
        tool_say("paste the key that 'mcax serve' printed, and press Enter");
    for (int character, count = 1; (character = getchar()) != EOF; count++) {
        if (character == '\0' || count == KEY_INPUT_LIMIT)
            return tool_fail("standard input does not hold a key; give it the line that 'mcax serve' prints");
        if (length > 0 && (character == '\n' || character == '\r'))
            break;
        if (length > 0 || !isspace(character))
            key[length++] = (char)character;
        if (length == strlen(byte_order_mark) && memcmp(key, byte_order_mark, length) == 0)
            length = 0;
    }
    key[length] = '\0';

    if (ferror(stdin))
        return tool_fail("cannot read the key from standard input: %m");
    if (length == 0)
        return tool_fail("no key on standard input; give it the line that 'mcax serve' prints");
    return TOOL_OK;
}

static mcax_status_t await_state(const struct fetch *fetch, int timeout_ms)
{
    mcax_message_t answer;
    mcax_status_t status;
    do
        status = mcax_probe(fetch->mcax, fetch->server, TAG_STATE, &answer,
                            timeout_ms == MCAX_FOREVER ? INTERRUPT_CHECK_MS : timeout_ms);
    while (status == MCAX_TIMEOUT && timeout_ms == MCAX_FOREVER && !tree_is_interrupted());
    return status;
}

static mcax_status_t ask_state(const struct fetch *fetch, int timeout_ms, struct file_state *state)
{
    *state = (struct file_state){0};

    mcax_status_t status =
        mcax_send(fetch->mcax, fetch->server, fetch->is_second_call ? TAG_ASK_AGAIN : TAG_ASK_STATE, "", 0, NULL);
    if (status == MCAX_OK)
        status = await_state(fetch, timeout_ms);
    if (status == MCAX_OK)
        status = mcax_recv(fetch->mcax, fetch->server, TAG_STATE, state, sizeof *state, NULL, NULL);
    return status;
}

static int report_file_changed(const struct fetch *fetch, const struct file_state *state)
{
    char buffer[PATH_MAX];
    if (state->changed < fetch->listing.entry_count)
        return tool_fail("the file '%s' changed, or could not be read, while it was being served",
                         listing_path(&fetch->listing, state->changed, buffer));
    return tool_fail("the file changed, or could not be read, while it was being served");
}

static int report_server_failure(const char *cause)
{
    return tool_fail("cannot get the file from 'mcax serve': %s", cause);
}

/* The library's errors are written for programmers. This names the command where they name the function. */
static int report_bad_source(const char *introduction)
{
    static const char function[] = "the text that mcax_region_key returned";
    const char *error = mcax_last_error(), *found = strstr(error, function);
    if (!found)
        return tool_fail("%s%s", introduction, error);
    return tool_fail("%s%.*son standard input the key that 'mcax serve' printed%s", introduction, (int)(found - error),
                     error, found + strlen(function));
}

/* Whether the latest attach failed because nobody listens. No status tells that from other ways to be unreachable. */
static bool is_nobody_listening(void)
{
    static const char *const signs[] = {"nobody listens at that address", "cannot connect to any host",
                                        "the connection was refused", "no mcax answers there"};
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        if (strstr(mcax_last_error(), signs[i]))
            return true;
    return false;
}

static int report_attach_failure(mcax_status_t status, bool is_named)
{
    if (status == MCAX_UNREACHABLE && is_nobody_listening()) {
        tool_say(is_named
                     ? "'mcax serve' has probably exited, or has not started; without --keep it ends after one fetch"
                     : "'mcax serve' has probably exited; without --keep it ends after one fetch");
        return tool_fail("if it is running: %s", mcax_last_error());
    }
    if (is_named)
        return report_bad_source("");
    if (status == MCAX_INVALID)
        return report_bad_source("standard input does not hold a whole key from 'mcax serve': ");
    return tool_fail("cannot reach 'mcax serve': %s", mcax_last_error());
}

static int attach_to_server(struct fetch *fetch, struct file_state *file)
{
    if (!fetch->source && read_key(fetch->input) != TOOL_OK)
        return TOOL_FAILED;
    const bool is_named = fetch->source || (strchr(fetch->input, ':') && strchr(fetch->input, '/'));
    fetch->source = fetch->source ? fetch->source : fetch->input;

    mcax_status_t status = mcax_attach(fetch->mcax, fetch->source, &fetch->remote, NULL);
    if (status != MCAX_OK)
        return report_attach_failure(status, is_named);
    fetch->server = mcax_remote_owner(fetch->remote);

    status = ask_state(fetch, FIRST_ANSWER_SECONDS * 1000, file);
    if (status == MCAX_TIMEOUT && is_named)
        return tool_fail("no answer in %d seconds: the owner of %s is stopped, or is not 'mcax serve'; fetch cannot "
                         "copy other programs' regions",
                         FIRST_ANSWER_SECONDS, fetch->source);
    if (status == MCAX_TIMEOUT)
        return tool_fail("no answer in %d seconds: the key's owner is stopped, or is not 'mcax serve'",
                         FIRST_ANSWER_SECONDS);
    if (status != MCAX_OK)
        return report_server_failure(mcax_last_error());
    return file->changed ? report_file_changed(fetch, file) : TOOL_OK;
}

/*
 * A file that shrinks under a socket call costs the connection, but the server lives on. So this connects again to ask.
 * Whatever it leaves unfinished ends with the context.
 */
static bool says_changed_on_second_call(struct fetch *fetch, struct file_state *state)
{
    mcax_completion_t *done;
    if (mcax_completion_create(fetch->mcax, &done) != MCAX_OK ||
        mcax_attach(fetch->mcax, fetch->source, &fetch->remote, done) != MCAX_OK ||
        mcax_wait(done, SECOND_CALL_MS) != MCAX_OK)
        return false;
    fetch->server = mcax_remote_owner(fetch->remote);
    fetch->is_second_call = true;
    return ask_state(fetch, SECOND_CALL_MS, state) == MCAX_OK && state->changed;
}

/* Asks whether what was copied is valid. It does so after a failed get too: the cause may be that a file shrank. */
static int confirm_copy(struct fetch *fetch, bool is_copied, struct copy_failure *failure)
{
    struct file_state state;
    mcax_status_t status = ask_state(fetch, MCAX_FOREVER, &state);
    if (tree_is_interrupted())
        return TOOL_FAILED;
    if (status != MCAX_OK && is_copied)
        snprintf(failure->transfer_error, sizeof failure->transfer_error, "%s", mcax_last_error());
    if (status == MCAX_OK ? state.changed : status == MCAX_PEER_LOST && says_changed_on_second_call(fetch, &state))
        return report_file_changed(fetch, &state);
    return status == MCAX_OK && is_copied ? TOOL_OK : report_server_failure(failure->transfer_error);
}

static int fetch_file(struct fetch *fetch, const struct file_state *file)
{
    struct copy_failure failure;
    if (output_reserve(&fetch->output, file->size) != TOOL_OK)
        return TOOL_FAILED;
    bool is_copied = copy_region(fetch->mcax, fetch->remote, file->size, fetch->gpu_buffer, &fetch->output, &failure);
    if (failure.write_errno != 0)
        return tool_fail("cannot write '%s': %s", fetch->output.name, strerror(failure.write_errno));
    if (confirm_copy(fetch, is_copied, &failure) != TOOL_OK)
        return TOOL_FAILED;
    return output_commit(&fetch->output, file->permissions);
}

static int get_listing(struct fetch *fetch, const struct file_state *state)
{
    struct listing *listing = &fetch->listing;
    const size_t entries_size = state->entry_count * sizeof *listing->entries;
    if (state->entry_count > MAX_ENTRIES || state->text_size > MAX_LISTING_TEXT || state->text_size == 0)
        return tool_fail("refusing the served folder, whose listing has an impossible size");

    *listing = (struct listing){malloc(entries_size), malloc(state->text_size), state->entry_count, state->text_size};
    if (!listing->entries || !listing->text)
        return tool_fail("out of memory");
    if (mcax_get(fetch->remote, 0, listing->entries, entries_size, NULL) != MCAX_OK ||
        mcax_get(fetch->remote, entries_size, listing->text, listing->text_size, NULL) != MCAX_OK)
        return report_server_failure(mcax_last_error());

    const char *culprit, *fault = listing_check(listing, &culprit);
    return fault ? tool_fail("refusing the served folder, whose listing has %s: '%s'", fault, culprit) : TOOL_OK;
}

static int fill_tree(struct fetch *fetch, struct tree *tree)
{
    struct copy_failure failure;
    bool is_copied = copy_folder(fetch->mcax, fetch->remote, fetch->gpu_buffer, tree, &fetch->folder_copy, &failure);
    if (tree_is_interrupted())
        return TOOL_FAILED;
    if (failure.write_errno != 0)
        return tree_report_failure(tree, failure.entry, failure.write_errno);
    return confirm_copy(fetch, is_copied, &failure) == TOOL_OK ? tree_commit(tree) : TOOL_FAILED;
}

static int fetch_folder(struct fetch *fetch, const struct file_state *state)
{
    struct tree tree;
    if (get_listing(fetch, state) != TOOL_OK)
        return TOOL_FAILED;
    const int result =
        tree_begin(&fetch->listing, &fetch->output, &tree) == TOOL_OK ? fill_tree(fetch, &tree) : TOOL_FAILED;
    tree_close(&tree);
    return result;
}

static void report_success(const struct fetch *fetch, const struct file_state *state, double seconds)
{
    uint64_t size = state->size;
    char files[32] = "";
    if (state->entry_count > 0) {
        size_t count = 0;
        size = 0;
        for (uint32_t i = 0; i < fetch->listing.entry_count; i++) {
            const struct listing_entry *entry = &fetch->listing.entries[i];
            count += entry_is_file(entry) || entry->kind == ENTRY_HARD_LINK;
            size += entry->size;
        }
        snprintf(files, sizeof files, "%zu file%s, ", count, count == 1 ? "" : "s");
    }
    tool_say("'%s': %s%s by %s in %.3f s, %s/s", fetch->output.name, files, tool_size_text((double)size).text,
             mcax_remote_path(fetch->remote), seconds, tool_size_text((double)size / seconds).text);

    const char *reason = mcax_remote_path_reason(fetch->remote);
    if (strstr(reason, "the memory is read-only")) /* the library's remedy is for programmers */
        tool_say("the bytes went through the RDMA adapter in messages, with a copy on each side; that is normal for a "
                 "served file, which is mapped read-only");
    else if (*reason)
        tool_say("why not a direct path: %s", reason);
}

static int fetch_output(struct fetch *fetch)
{
    struct file_state state = {0};
    if (fetch->is_gpu && mcax_gpu_alloc(fetch->mcax, GPU_BUFFER_SIZE, &fetch->gpu_buffer) != MCAX_OK)
        return tool_fail("%s", mcax_last_error());
    if (attach_to_server(fetch, &state) != TOOL_OK)
        return TOOL_FAILED;

    const double began = tool_now();
    if ((state.entry_count > 0 ? fetch_folder(fetch, &state) : fetch_file(fetch, &state)) != TOOL_OK)
        return TOOL_FAILED;
    report_success(fetch, &state, tool_now() - began);
    /* The copy is complete, so a failure to tell the server is ignored. */
    mcax_send(fetch->mcax, fetch->server, TAG_FINISHED, "", 0, NULL);
    return TOOL_OK;
}

/* Whether `path` has the form HOST:PORT/NAME, and no folder HOST:PORT exists. */
static bool is_name_not_path(const char *path)
{
    char folder[300], port[6];
    if (sscanf(path, "%299[^/]", folder) != 1 || path[strlen(folder)] != '/' || !strchr(folder, ':'))
        return false;
    return sscanf(strrchr(folder, ':'), ":%5[0-9]", port) == 1 && access(folder, F_OK) != 0;
}

/* Whether an argument holds a key, or enough of one that it must not be shown. */
static bool holds_key(const char *argument)
{
    enum { FEWEST_DIGITS = 32 };
    static const char prefix[] = "mcax-k-";
    const char *key = strstr(argument, prefix);
    return key && strspn(key + strlen(prefix), "0123456789abcdef") >= FEWEST_DIGITS;
}

static bool is_regular_file(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

int fetch_main(int argc, char **argv, const char *const *settings)
{
    static const struct option options[] = {{"gpu", no_argument, NULL, 'g'}, {"help", no_argument, NULL, 'h'}, {0}};
    struct fetch fetch = {0};
    /* This comes first, since other errors quote their argument. */
    for (int i = 1; i < argc; i++)
        if (holds_key(argv[i]))
            return tool_bad_usage("a key is never taken as an argument, where other users can read it; save it in a "
                                  "file, and write 'mcax fetch OUTPUT < key'");
    for (int option; (option = tool_next_option(argc, argv, options)) != -1;) {
        if (option != 'g')
            return tool_help_or_bad_option(option, help);
        fetch.is_gpu = true;
    }
    if (argc - optind == 2 && strchr(argv[optind], ':'))
        fetch.source = argv[optind++];
    else if (argc - optind == 2 && strchr(argv[optind], '/') && !strchr(argv[optind + 1], ':') &&
             access(argv[optind], F_OK) != 0)
        return tool_bad_usage("the port is missing from HOST:PORT/NAME, or else there is more than one OUTPUT");
    else if (argc - optind == 2 && is_regular_file(argv[optind]) && !strchr(argv[optind + 1], ':'))
        return tool_bad_usage("the key comes from standard input; if it is in '%s', write 'mcax fetch %s < %s'",
                              argv[optind], argv[optind + 1], argv[optind]);
    else if (argc - optind == 1 && is_name_not_path(argv[optind]))
        return tool_bad_usage("name an OUTPUT after HOST:PORT/NAME");
    if (argc - optind != 1)
        return tool_bad_usage(
            "name one OUTPUT; the key comes from standard input, or HOST:PORT/NAME comes before OUTPUT");

    /* Report a closed pipe or the limit on file size as a failed write, instead of dying by the signal. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    /*
     * Open the output and the context before reading the key. If either fails, a server in the same pipeline finds its
     * key unread, and exits at once.
     */
    if (output_open(argv[optind], &fetch.output) != TOOL_OK)
        return TOOL_FAILED;
    /* A fetch only dials, so it must not take the port that the environment or a file gives to a server. */
    static const char *const overrides[] = {"link_port=0", "link_advertise=", NULL};
    int result = tool_open(settings, overrides, &fetch.mcax) == TOOL_OK ? fetch_output(&fetch) : TOOL_FAILED;
    output_close(&fetch.output);
    tool_close(fetch.mcax, result);
    folder_copy_free(fetch.folder_copy);
    listing_free(&fetch.listing);
    return result;
}
