/*
 * The test acts as the server of a folder. So it can give `mcax fetch` a hostile listing, and can hold it at any step.
 * The fetch writes to at/out, and must never touch at/victim beside that.
 */
#include "shell.h"
#include "tools/file_protocol.h"
#include "tools/listing.h"

#include <mcax.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

/* An entry below the top, so the first has the index 1. A list of them ends with a NULL name. */
struct lie {
    const char *name;
    uint32_t parent;
    enum entry_kind kind;
    const char *target;
    uint64_t size;
    uint32_t same_as;
    uint16_t permissions;
};

enum { MAX_LIES = 20 };

static struct {
    mcax_t *mcax;
    mcax_peer_t peer;
    struct job fetch;
    struct file_state state;
    /* The region. Unused entries are left out of it. */
    struct listing_entry entries[MAX_LIES];
    char text[2 * PATH_MAX];
} server;

static uint32_t add_text(const char *text)
{
    const uint32_t offset = server.state.text_size;
    server.state.text_size = (uint32_t)(stpcpy(server.text + offset, text) + 1 - server.text);
    return offset;
}

static void make_listing(const struct lie *lies)
{
    server.state = (struct file_state){.entry_count = 1};
    server.entries[0] = (struct listing_entry){.name = add_text("../victim/top"), .permissions = 07777};
    for (const struct lie *lie = lies; lie->name; lie++) {
        struct listing_entry *entry = &server.entries[server.state.entry_count++];
        *entry = (struct listing_entry){lie->size,    lie->parent,      add_text(lie->name),
                                        lie->same_as, lie->permissions, (uint16_t)lie->kind};
        if (lie->target)
            entry->target = add_text(lie->target);
    }
}

static void receive(uint64_t tag, void *data, size_t size)
{
    mcax_message_t message;
    ck_assert_int_eq(mcax_recv(server.mcax, MCAX_ANY_PEER, tag, data, size, &message, NULL), MCAX_OK);
    server.peer = message.from;
}

static void await_state_request(void)
{
    receive(TAG_ASK_STATE, &(char){0}, 0);
}

static void send_state(void)
{
    ck_assert_int_eq(mcax_send(server.mcax, server.peer, TAG_STATE, &server.state, sizeof server.state, NULL), MCAX_OK);
}

/* Starts a fetch in a process group of its own, and waits for its first request. */
static void start_fetch(void)
{
    const mcax_range_t ranges[] = {{server.entries, server.state.entry_count * sizeof *server.entries},
                                   {server.text, server.state.text_size}};
    mcax_region_t *region;
    ck_assert_int_eq(mcax_register_ranges(server.mcax, ranges, 2, MCAX_READ, &region), MCAX_OK);
    setenv("KEY", mcax_region_key(region), 1);
    start_job(&server.fetch, "exec setsid mcax fetch at/out <<< $KEY");
    await_state_request();
}

/* Returns once the fetch has written everything but its links, and asks whether that is valid. */
static void hold_before_commit(const struct lie *lies)
{
    make_listing(lies);
    start_fetch();
    send_state();
    await_state_request();
}

static void expect_nothing_written(void)
{
    expect_output("find at; cat at/victim/file", "at\nat/victim\nat/victim/file\nolder\n", "");
}

static void expect_refusal(const char *error_text)
{
    send_state();
    expect_end(&server.fetch, 1, error_text);
    expect_nothing_written();
}

static void open_server(void)
{
    expect_success("mkdir -p at/victim; echo older > at/victim/file");
    ck_assert_int_eq(mcax_open(NULL, &server.mcax), MCAX_OK);
}

static void close_server(void)
{
    ck_assert_int_eq(mcax_close(server.mcax, MCAX_FOREVER), MCAX_OK);
}

#define BAD_NAME "a name that is not that of a file in a folder"
#define BAD_LINK "a link that may lead outside the folder"
#define BAD_PARENT "an entry that is not in a folder"
#define REPEATED "an entry that is repeated or out of order"

static const struct {
    const char *error_text;
    struct lie lies[5];
} hostile_listings[] = {
    {BAD_NAME ": '..'", {{.name = ".."}, {"victim", 1, .kind = ENTRY_FOLDER}, {"new", 2, .kind = ENTRY_FILE}}},
    {BAD_NAME, {{"../victim/new", .kind = ENTRY_FILE}}},
    {BAD_NAME, {{"/proc/self/cwd/at/victim/new", .kind = ENTRY_FILE}}},
    {BAD_NAME, {{.name = "."}}},
    {BAD_NAME, {{.name = ""}}},
    {BAD_NAME ": '\\x1b]0;%n\\x07/\\x0a'", {{.name = "\033]0;%n\a/\n"}}},
    {BAD_LINK, {{"a", .kind = ENTRY_SYMLINK, .target = "../victim"}}},
    {BAD_LINK, {{"a", .kind = ENTRY_SYMLINK, .target = "/proc/self/cwd/at/victim"}}},
    {BAD_LINK, {{.name = "a"}, {"b", 1, ENTRY_SYMLINK, .target = ".././/../victim"}}},
    /* Each of these links stays inside by its text alone, but the first leads through the second and out. */
    {BAD_LINK,
     {{.name = "a"}, {"b", 0, ENTRY_SYMLINK, .target = "a/up/../victim"}, {"up", 1, ENTRY_SYMLINK, .target = ".."}}},
    {BAD_PARENT, {{"a", .kind = ENTRY_SYMLINK, .target = "."}, {"new", 1, .kind = ENTRY_FILE}}},
    {BAD_PARENT, {{"a", 1, .kind = ENTRY_FOLDER}}},
    {BAD_PARENT, {{"a", UINT32_MAX, .kind = ENTRY_FILE}}},
    {REPEATED, {{"a", .kind = ENTRY_SYMLINK, .target = "."}, {.name = "a"}, {"new", 2, .kind = ENTRY_FILE}}},
    {REPEATED, {{"a", .kind = ENTRY_FILE}, {.name = "b"}, {"c", 2, .kind = ENTRY_FILE}, {"a", .kind = ENTRY_FILE}}},
    /* A hard link to a symbolic link would be a second link, at another depth. */
    {"a hard link to no file",
     {{.name = "a"}, {.name = "b"}, {"c", 1, ENTRY_SYMLINK, .target = ".."}, {"d", 2, ENTRY_HARD_LINK, .same_as = 3}}},
    {"a hard link to no file", {{"a", .kind = ENTRY_HARD_LINK, .same_as = UINT32_MAX}}},
    {"an entry of an unknown kind", {{"a", .kind = ENTRY_HARD_LINK + 1}}},
    {"an impossible size", {{"a", .kind = ENTRY_FILE, .size = INT64_MAX}, {"b", .kind = ENTRY_FILE, .size = 1}}},
    {"an impossible size", {{"a", .kind = ENTRY_FILE}, {"b", .kind = ENTRY_FOLDER, .size = 9}}},
    {"an impossible size", {{"a", .kind = ENTRY_MAPPED_FILE, .size = 9}}},
};

START_TEST(a_hostile_listing_is_refused_before_anything_is_written)
{
    for (size_t i = 0; i < sizeof hostile_listings / sizeof *hostile_listings; i++) {
        make_listing(hostile_listings[i].lies);
        start_fetch();
        expect_refusal(hostile_listings[i].error_text);
    }
}
END_TEST

START_TEST(a_listing_is_held_to_its_bounds)
{
    char name[NAME_MAX + 2] = "";
    memset(name, 'a', NAME_MAX + 1);
    make_listing((struct lie[]){{.name = name}, {0}});
    start_fetch();
    expect_refusal("a name that is too long");

    struct lie chain[PATH_MAX / NAME_MAX + 2] = {0};
    for (uint32_t i = 0; i <= PATH_MAX / NAME_MAX; i++)
        chain[i] = (struct lie){.name = name + 1, .parent = i};
    make_listing(chain);
    start_fetch();
    expect_refusal("a path that is too long");

    make_listing((struct lie[]){{.name = "unterminated"}, {0}});
    server.state.text_size--;
    start_fetch();
    expect_refusal("a name that is too long");

    start_fetch();
    server.state.text_size = MAX_LISTING_TEXT + 1;
    expect_refusal("listing has an impossible size");

    make_listing((struct lie[]){{0}});
    start_fetch();
    server.state.entry_count = MAX_ENTRIES + 1;
    expect_refusal("listing has an impossible size");
}
END_TEST

START_TEST(contents_that_differ_from_the_listing_fail_the_fetch)
{
    for (size_t size = 8; size <= 10; size += 2) {
        struct run_request request;
        make_listing((struct lie[]){{"a", .kind = ENTRY_FILE, .size = 9}, {0}});
        start_fetch();
        send_state();
        receive(TAG_ASK_RUN, &request, sizeof request);
        ck_assert_int_eq(mcax_send(server.mcax, server.peer, TAG_RUN + request.copier, "0123456789", size, NULL),
                         MCAX_OK);
        await_state_request();
        expect_refusal("cannot get the file from 'mcax serve'");
    }
    hold_before_commit((struct lie[]){{"beyond the region", .kind = ENTRY_MAPPED_FILE, .size = 2 << 20}, {0}});
    expect_refusal("cannot get the file from 'mcax serve'");

    hold_before_commit((struct lie[]){{.name = "a"}, {0}});
    server.state.changed = UINT32_MAX;
    expect_refusal("the file changed");
}
END_TEST

static const struct lie odd_modes[] = {{"closed", .permissions = 0},
                                       {"program", .kind = ENTRY_FILE, .permissions = 06777},
                                       {"shared", .permissions = 03777},
                                       {"inner", 1, .permissions = 0500},
                                       {"file", 4, ENTRY_FILE, .permissions = 0},
                                       {0}};

START_TEST(special_mode_bits_and_the_name_of_the_top_are_ignored)
{
    drop_permission_override();
    hold_before_commit(odd_modes);
    expect_output("stat -c %a at/.mcax-*; test ! -e at/out", "700\n", "");
    send_state();
    expect_end(&server.fetch, 0, "2 files");
    expect_output("stat -c %a at/out at/out/*; chmod -R u+rwx at/out; rm -r at/out", "777\n0\n777\n777\n", "");
    expect_nothing_written();
}
END_TEST

START_TEST(an_output_that_appears_meanwhile_is_kept)
{
    drop_permission_override();
    hold_before_commit(odd_modes);
    expect_success("mkdir at/out");
    send_state();
    expect_end(&server.fetch, 1, "cannot write 'at/out': File exists");
    expect_success("rmdir at/out");
    expect_nothing_written();
}
END_TEST

static const int fatal_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGKILL};

START_TEST(a_signal_leaves_no_part_of_a_folder)
{
    const int number = fatal_signals[_i];
    if (_i % 2) {
        hold_before_commit(odd_modes);
    } else {
        make_listing((struct lie[]){{.name = "a"}, {"never sent", 1, ENTRY_FILE, .size = 2 << 20}, {0}});
        start_fetch();
        send_state();
        receive(TAG_ASK_RUN, &(struct run_request){0}, sizeof(struct run_request));
    }
    expect_success("test -d at/.mcax-*");
    ck_assert_int_eq(kill(-server.fetch.pid, number), 0);
    expect_end(&server.fetch, 128 + number, "");
    ck_assert_str_eq(server.fetch.err, "");
    if (number == SIGKILL)
        retry_until_success("test ! -e at/.mcax-*");
    expect_nothing_written();
}
END_TEST

START_TEST(a_lost_server_leaves_no_part_of_a_folder)
{
    hold_before_commit(odd_modes);
    ck_assert_int_eq(mcax_shutdown(server.mcax, MCAX_FOREVER), MCAX_OK);
    expect_end(&server.fetch, 1, "cannot get the file from 'mcax serve'");
    expect_nothing_written();
}
END_TEST

/* Here the roles are reversed: the test is a fetch that asks a real server for what it has not listed. */
START_TEST(a_server_gives_nothing_beyond_its_listing)
{
    static const struct run_request requests[] = {{.entry = UINT32_MAX, .size = 1},
                                                  {.entry = 1, .size = 3},
                                                  {.entry = 1, .offset = UINT64_MAX, .size = 1},
                                                  {.entry = 2, .size = 1}};
    struct job real;
    mcax_remote_t *remote;
    mcax_message_t answer;
    char bytes[8];
    start_server(&real, "mkdir in; echo 1 > in/a; ln -s a in/b; exec mcax serve in > key");
    ck_assert_int_eq(mcax_attach(server.mcax, expect_success("cat key")->out, &remote, NULL), MCAX_OK);
    const mcax_peer_t peer = mcax_remote_owner(remote);

    for (size_t i = 0; i < sizeof requests / sizeof *requests; i++) {
        ck_assert_int_eq(mcax_send(server.mcax, peer, TAG_ASK_RUN, &requests[i], sizeof *requests, NULL), MCAX_OK);
        ck_assert_int_eq(mcax_recv(server.mcax, peer, TAG_RUN, bytes, sizeof bytes, &answer, NULL), MCAX_OK);
        ck_assert_uint_eq(answer.size, 0);
    }
    const struct run_request too_large = {.entry = 1, .size = MAX_RUN_SIZE + 1};
    ck_assert_int_eq(mcax_send(server.mcax, peer, TAG_ASK_RUN, &too_large, sizeof too_large, NULL), MCAX_OK);
    ck_assert_int_eq(mcax_recv(server.mcax, peer, TAG_RUN, bytes, sizeof bytes, NULL, NULL), MCAX_PEER_LOST);
    expect_success("mcax fetch out < key && diff -r in out");
    expect_end(&real, 0, "");
}
END_TEST

void add_lying_server_tests(Suite *suite)
{
    TCase *tests = add_case(suite, "lying_server");
    tcase_add_checked_fixture(tests, open_server, close_server);
    tcase_add_test(tests, a_hostile_listing_is_refused_before_anything_is_written);
    tcase_add_test(tests, a_listing_is_held_to_its_bounds);
    tcase_add_test(tests, contents_that_differ_from_the_listing_fail_the_fetch);
    tcase_add_test(tests, special_mode_bits_and_the_name_of_the_top_are_ignored);
    tcase_add_test(tests, an_output_that_appears_meanwhile_is_kept);
    tcase_add_loop_test(tests, a_signal_leaves_no_part_of_a_folder, 0, sizeof fatal_signals / sizeof *fatal_signals);
    tcase_add_test(tests, a_lost_server_leaves_no_part_of_a_folder);
    tcase_add_test(tests, a_server_gives_nothing_beyond_its_listing);
}
