/* Resolving host names, in namespaces whose only name server is a socket of the case's own. */
#include "names.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_THREADS = 16, DNS_HEADER = 12 };

/* Returns the name server's socket. It stays silent until the case answers. */
static int set_up_name_server(void)
{
    create_network(0);
    setenv("MCAX_LINK_INTERFACES", "lo", 1);
    unsetenv("RES_OPTIONS");
    unsetenv("LOCALDOMAIN");
    EXPECT(mount("none", "/mnt", "tmpfs", 0, NULL) == 0);
    run_shell("cd /mnt && printf 'nameserver 127.0.0.1\\nsearch .\\noptions timeout:30 attempts:5\\n' >resolv.conf && "
              "echo 'hosts: files dns' >nsswitch.conf && "
              "printf '127.0.0.9 several\\n::1 several\\n127.0.1.1 listed\\n' >hosts && echo 'multi on' >host.conf && "
              "for file in *; do [ ! -e /etc/$file ] || mount --bind $file /etc/$file || exit; done");
    const struct sockaddr_in address = {AF_INET, htons(53), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    EXPECT(bind(fd, (const struct sockaddr *)&address, sizeof address) == 0);
    return fd;
}

static bool has_question(int server, int timeout_ms)
{
    return poll(&(struct pollfd){server, POLLIN}, 1, timeout_ms) > 0;
}

/* Answers the questions that have come. A name that begins with "known" has the address 127.0.0.1, and no other exists.
 */
static void answer_questions(int server)
{
    static const uint8_t record[] = {0xc0, DNS_HEADER, 0, 1, 0, 1, 0, 0, 0, 1, 0, 4, 127, 0, 0, 1};
    while (has_question(server, 0)) {
        uint8_t message[600];
        struct sockaddr_in asker;
        socklen_t length = sizeof asker;
        ssize_t size = recvfrom(server, message, 512, 0, (struct sockaddr *)&asker, &length);
        EXPECT(size > DNS_HEADER + 5);
        const bool is_known = memcmp(message + DNS_HEADER + 1, "known", 5) == 0, is_for_ipv4 = message[size - 3] == 1;
        message[2] |= 0x80;                  /* a response */
        message[3] = is_known ? 0x80 : 0x83; /* no error, or no such domain */
        message[7] = is_known && is_for_ipv4;
        memcpy(message + size, record, sizeof record);
        sendto(server, message, (size_t)size + message[7] * sizeof record, 0, (struct sockaddr *)&asker, length);
    }
}

static mcax_status_t answer_until_done(int server, mcax_completion_t *done)
{
    mcax_status_t status;
    EXPECT_SOON((answer_questions(server), status = mcax_wait(done, 0)) != MCAX_TIMEOUT);
    return status;
}

static void start_connect(struct side *side, const char *host, const struct side *owner)
{
    OK(mcax_connect(side->mcax, text_of("%s:%d", host, mcax_port(owner->mcax)).text, &side->peer, side->done));
}

static void work_while_resolving(struct side *side)
{
    const int server = set_up_name_server();
    open_with_secret(side, SECRET, NULL);
    struct side other = new_side(SECRET, NULL);
    name_new_region(side, "ours", SMALL, 1);
    name_new_region(&other, "theirs", LARGE, 2);
    start_connect(side, "known.test", &other);
    EXPECT(has_question(server, patience_ms()));

    expect_region(&other, loopback_name(side, "/ours").text, 1);
    expect_region(side, text_of("listed:%d/theirs", mcax_port(other.mcax)).text, 2);
    expect_region(side, text_of("several:%d/theirs", mcax_port(other.mcax)).text, 2);
    EXPECT_STATUS(MCAX_TIMEOUT, mcax_wait(side->done, 0));
    OK(answer_until_done(server, side->done));
    EXPECT(mcax_peer_transport(side->mcax, side->peer));

    start_connect(side, "knwon.test", &other);
    EXPECT_FAILURE(MCAX_UNREACHABLE, "cannot resolve the host name", answer_until_done(server, side->done));
    EXPECT(strstr(mcax_last_error(), "knwon.test:") && strstr(mcax_last_error(), "spelling"));
    close_context(&other);
}

static void give_up_while_resolving(struct side *side)
{
    const int server = set_up_name_server();
    open_with_secret(side, SECRET, NULL);
    struct side caller = new_side(SECRET, "connect_timeout=100ms");
    const struct resource_usage before = count_resources();

    start_connect(&caller, "known.timed-out.test", side);
    EXPECT_FAILURE(MCAX_UNREACHABLE, "not resolved within connect_timeout", await(caller.done));
    start_connect(side, "known.cancelled.test", side);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, mcax_wait(side->done, 0));
    start_connect(side, "known.aborted.test", side);
    OK(mcax_abort(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, mcax_wait(side->done, 0));
    start_connect(&caller, "known.closed.test", side);
    close_context(&caller);

    /* The threads get their answers when nobody wants them any more, and then leave nothing behind. */
    EXPECT_SOON((answer_questions(server), count_resources().threads < before.threads));
    caller = new_side(NULL, NULL);
    expect_no_more_than(before);
    EXPECT_EQUAL(0, counter_of(side, "lookups_answered"));
    close_context(&caller);

    start_connect(side, "known.at-exit.test", side);
    EXPECT(has_question(server, patience_ms()));
}

static void resolve_many_names(struct side *side)
{
    enum { NAMES = 40, REPEATS = 2 };
    const int server = set_up_name_server();
    open_with_secret(side, SECRET, NULL);
    const size_t threads = count_resources().threads;
    for (int i = 0; i < NAMES * REPEATS; i++)
        start_connect(side, text_of("known%d.test", i % NAMES).text, side);
    struct side cancelled = *side;
    cancelled.done = new_completion(side);
    start_connect(&cancelled, "known39.test", side);
    start_connect(&cancelled, "known.never-asked.test", side);
    EXPECT_STATUS(MCAX_CANCELLED, abort_and_wait(cancelled.done));
    EXPECT_BELOW(threads + MOST_THREADS + 1, count_resources().threads);
    OK(answer_until_done(server, side->done));
    EXPECT_EQUAL(NAMES * REPEATS, counter_of(side, "lookups_answered"));
}

static void fork_while_resolving(struct side *side)
{
    const int server = set_up_name_server();
    open_with_secret(side, SECRET, NULL);
    name_new_region(side, "a", SMALL, 1);
    const struct text name = text_of("listed:%d/a", mcax_port(side->mcax));
    start_connect(side, "known.test", side);
    EXPECT(has_question(server, patience_ms()));
    sleep_ms(MOMENT_MS); /* a sanitizer's allocator does not survive a fork while another thread is inside it */
    const pid_t child = fork();
    if (child == 0) {
        struct side own = new_side(SECRET, NULL);
        expect_region(&own, name.text, 1);
        close_context(&own);
        _exit(0);
    }
    int status = -1;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    OK(answer_until_done(server, side->done));
}

const struct test_case resolving_cases[] = {
    {"context_works_while_a_name_is_resolved", "A silent name server delays only the connect that needs it",
     work_while_resolving, NULL, BARE | THREADED},
    {"resolving_can_be_given_up", "The timeout, cancel, abort, close and exit never wait for the name server",
     give_up_while_resolving, NULL, BARE | THREADED},
    {"many_names_take_few_threads", "Names beyond the limit of threads wait for their turn, and are all resolved",
     resolve_many_names, NULL, BARE | THREADED},
    {"fork_while_resolving_harms_neither_side", "The child can resolve names of its own, and the parent's look-up ends",
     fork_while_resolving, NULL, BARE},
    {0},
};
