/*
 * The caller's side of a look-up. It resolves the host name, and then dials all of its IP addresses at once, because
 * some may lead nowhere. The first that proves the secret and has what was asked for ends the look-up.
 */
#include "core/peer/lookup.h"

#include "core/peer/lookup_wire.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define FIRST_RETRY_DELAY MILLISECOND
#define LONGEST_RETRY_DELAY (100 * MILLISECOND)

enum { MAX_REASON = 300 };

/* Why an IP address gave no answer. Where they differ, the one that is furthest down this list is reported. */
enum setback {
    SETBACK_NONE,
    SETBACK_NO_CONNECTION,
    SETBACK_HANG_UP, /* worth another round: the listener may be overloaded, or a proxy's backend may be starting */
    SETBACK_NO_SECRET,
    SETBACK_WRONG_SECRET,
    SETBACK_NO_PROOF,
    SETBACK_UNKNOWN_NAME,
};

/* The operation owns it, as its `owned`. */
struct lookup {
    struct op *op;
    struct lookup_goal goal;
    struct resolver_request request;
    struct timer deadline, retry;
    int64_t retry_delay;

    size_t attempt_count;
    struct attempt {
        struct lookup *lookup;
        struct host host;
        struct link *link; /* NULL unless it is under way */
        bool has_sent_query;
        struct proof proof; /* of that query */
    } attempts[MAX_HOSTS];

    /* These describe the latest round of attempts. */
    enum setback setback;
    char report[1000]; /* "; IP ADDRESS: reason" for each */
};

static struct lookup *lookup_of(const struct op *op)
{
    return op->owned;
}

/* ---- The end ---- */

static void drop_link(struct attempt *attempt)
{
    link_destroy(attempt->link);
    attempt->link = NULL;
}

static void stop_lookup(struct lookup *lookup)
{
    struct loop *loop = progress_loop(lookup->op->mcax);
    resolver_cancel(&lookup->request);
    timer_clear(loop, &lookup->deadline);
    timer_clear(loop, &lookup->retry);
    for (size_t i = 0; i < lookup->attempt_count; i++)
        drop_link(&lookup->attempts[i]);
}

/* Frees the look-up. The message begins with what was looked up. */
static MCAX_PRINTF(3, 4) void fail_lookup(struct lookup *lookup, mcax_status_t status, const char *format, ...)
{
    char cause[sizeof lookup->report + 500];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    const struct locator *locator = &lookup->goal.locator;
    stop_lookup(lookup);
    op_fail(lookup->op, status, "%s%s%s: %s", locator_text(locator).text, *locator->region ? "/" : "", locator->region,
            cause);
}

static void cancel_lookup(struct op *op)
{
    stop_lookup(lookup_of(op));
    op_fail_cancelled(op);
}

static const struct op_type lookup_type = {.name = "look-up", .cancel = cancel_lookup};

void lookups_cancel_all(mcax_t *mcax)
{
    while (peers_of(mcax)->lookups)
        fail_lookup(lookup_of(peers_of(mcax)->lookups), MCAX_CANCELLED, "the context is being closed");
}

/* Reports the round's setback, if it is an answer of some listener's. Returns whether it was. */
static bool fail_if_answered(struct lookup *lookup)
{
    const char *path = lookup->op->mcax->config.secret_file;
    if (lookup->setback == SETBACK_UNKNOWN_NAME)
        fail_lookup(lookup, MCAX_REVOKED,
                    "the owner has no region of that name; check the spelling, or try again once it has named one");
    else if (lookup->setback == SETBACK_NO_PROOF)
        fail_lookup(lookup, MCAX_DENIED,
                    "the program that answers there cannot prove that it has the secret in secret_file, %s, so it may "
                    "be an impostor; check the host and the port",
                    path);
    else if (lookup->setback == SETBACK_WRONG_SECRET)
        fail_lookup(lookup, MCAX_DENIED,
                    "the peer has another secret than the one in secret_file, %s; give both sides the same, and "
                    "restart the one that read an older file",
                    path);
    else if (lookup->setback == SETBACK_NO_SECRET)
        fail_lookup(lookup, MCAX_DENIED,
                    "the peer has no secret, so it answers to no name; set secret_file there too, or use its address");
    else
        return false;
    return true;
}

static void on_deadline(void *arg)
{
    struct lookup *lookup = arg;
    const double seconds = (double)lookup->op->mcax->config.connect_timeout / (double)SECOND;
    if (lookup->request.query)
        fail_lookup(lookup, MCAX_UNREACHABLE,
                    "the host name was not resolved within connect_timeout (%g s); check the name server in "
                    "/etc/resolv.conf, or give an IP address",
                    seconds);
    else if (!fail_if_answered(lookup))
        fail_lookup(lookup, MCAX_UNREACHABLE,
                    "nobody answered within connect_timeout (%g s); the peer may be stopped, a firewall may block the "
                    "port, or another program may listen there%s",
                    seconds, lookup->report);
}

/* The connect that follows dials only what has just worked, since the owner's own addresses may be out of reach. */
static void succeed(struct attempt *attempt, struct key *key)
{
    struct lookup *lookup = attempt->lookup;
    struct op *op = lookup->op;
    address_redirect(&key->owner, &attempt->host, lookup->goal.locator.port);
    stop_lookup(lookup);
    const mcax_status_t status = lookup->goal.on_found(op, &lookup->goal, key);
    if (status == MCAX_OK)
        op_finish(op);
    else
        fail_lookup(lookup, status, "%s", mcax_last_error());
}

/* ---- Attempts ---- */

static void give_up(struct attempt *attempt, enum setback setback, const char *reason, size_t length)
{
    struct lookup *lookup = attempt->lookup;
    const size_t used = strlen(lookup->report);
    (void)snprintf(lookup->report + used, sizeof lookup->report - used, "; %s: %.*s", host_text(&attempt->host).text,
                   (int)smaller(length, MAX_REASON), reason);
    lookup->setback = setback > lookup->setback ? setback : lookup->setback;
    drop_link(attempt);
}

/* May free the look-up. */
static void check_attempts_left(struct lookup *lookup)
{
    for (size_t i = 0; i < lookup->attempt_count && lookup->setback != SETBACK_HANG_UP; i++)
        if (lookup->attempts[i].link)
            return;
    if (lookup->setback == SETBACK_HANG_UP) {
        lookup->retry_delay = (int64_t)smaller(larger(2 * lookup->retry_delay, FIRST_RETRY_DELAY), LONGEST_RETRY_DELAY);
        timer_set(progress_loop(lookup->op->mcax), &lookup->retry, lookup->retry_delay);
    } else if (!fail_if_answered(lookup)) {
        fail_lookup(lookup, MCAX_UNREACHABLE,
                    "no mcax answers there; check that the peer has started, that its link_port and link_interfaces "
                    "cover that port and address, and that no firewall blocks them%s",
                    lookup->report);
    }
}

static void end_attempt(struct attempt *attempt, enum setback setback, const char *reason, size_t length)
{
    give_up(attempt, setback, reason, length);
    check_attempts_left(attempt->lookup);
}

static void send_query(struct attempt *attempt, const struct proof *challenge)
{
    struct lookup *lookup = attempt->lookup;
    const char *name = lookup->goal.locator.region;
    const size_t length = strlen(name), size = offsetof(struct query_frame, name) + length;
    struct query_frame query;
    memcpy(query.name, name, length);
    mcax_status_t status = getentropy(query.random, sizeof query.random) < 0
                               ? mcax_fail_errno("cannot make a challenge for the peer")
                               : MCAX_OK;
    if (status == MCAX_OK) {
        attempt->proof = query.proof = query_proof(&peers_of(lookup->op->mcax)->secret, challenge, &query, size);
        attempt->has_sent_query = true;
        status = link_send(attempt->link, &(struct frame){FRAME_QUERY, 0, (uint16_t)size, &query, -1});
    }
    if (status != MCAX_OK)
        fail_lookup(lookup, status, "%s", mcax_last_error());
}

static void accept_answer(struct attempt *attempt, const struct answer_frame *answer, size_t size)
{
    struct lookup *lookup = attempt->lookup;
    const struct proof expected = answer_proof(&peers_of(lookup->op->mcax)->secret, &attempt->proof, answer, size);
    const bool is_for_region = *lookup->goal.locator.region;
    struct key key = {0};
    if (!proofs_are_equal(&answer->proof, &expected) || answer->text[size - sizeof *answer - 1] != '\0')
        end_attempt(attempt, SETBACK_NO_PROOF, "no proof", MAX_REASON);
    else if (is_for_region && !*answer->text)
        end_attempt(attempt, SETBACK_UNKNOWN_NAME, "no such name", MAX_REASON);
    else if ((is_for_region ? key_parse(answer->text, &key) : address_parse(answer->text, &key.owner)) != MCAX_OK)
        end_attempt(attempt, SETBACK_NO_CONNECTION, "its answer is malformed", MAX_REASON);
    else
        succeed(attempt, &key);
}

static bool is_listeners_frame(uint8_t type)
{
    return type == FRAME_CHALLENGE || type == FRAME_ANSWER || type == FRAME_DENIAL || type == FRAME_REFUSAL;
}

static void on_frame(struct attempt *attempt, const struct frame *frame)
{
    if (frame->type == FRAME_CHALLENGE && !attempt->has_sent_query && frame->size == sizeof(struct proof))
        send_query(attempt, frame->body);
    else if (frame->type == FRAME_ANSWER && attempt->has_sent_query && frame->size > sizeof(struct answer_frame))
        accept_answer(attempt, frame->body, frame->size);
    else if (frame->type == FRAME_DENIAL)
        end_attempt(attempt, frame->argument == DENIAL_NO_SECRET ? SETBACK_NO_SECRET : SETBACK_WRONG_SECRET, "denied",
                    MAX_REASON);
    else if (frame->type == FRAME_REFUSAL && frame->size > 0)
        end_attempt(attempt, SETBACK_NO_CONNECTION, frame->body, frame->size);
    else
        end_attempt(attempt, SETBACK_NO_CONNECTION, "another program listens there", MAX_REASON);
}

/* The first byte gives away most other programs, whose greeting would otherwise be taken for a long frame's start. */
static void on_readable(void *arg)
{
    struct attempt *attempt = arg;
    const struct link *link = attempt->link;
    mcax_t *mcax = attempt->lookup->op->mcax;
    struct frame frame;
    const mcax_status_t status = link_receive(attempt->link, &frame);
    const int error = link->error;
    if (status == MCAX_OK) {
        on_frame(attempt, &frame);
        frame_release(&frame);
    } else if (link->received > 0 && !is_listeners_frame(link->header.type)) {
        end_attempt(attempt, SETBACK_NO_CONNECTION, "another program listens there", MAX_REASON);
    } else if (status != MCAX_BUSY && (error == 0 || error == ECONNRESET || error == EPIPE)) {
        end_attempt(attempt, SETBACK_HANG_UP, "it hung up", MAX_REASON);
    } else if (status != MCAX_BUSY) {
        end_attempt(attempt, SETBACK_NO_CONNECTION, strerrordesc_np(error), MAX_REASON);
    }
    progress_run_deferred(mcax);
}

/* Fails only if this process lacks memory or descriptors. An unreachable IP address just ends the attempt. */
static mcax_status_t begin_attempt(struct attempt *attempt)
{
    static const uint32_t version = WIRE_VERSION;
    const struct lookup *lookup = attempt->lookup;
    attempt->has_sent_query = false;
    attempt->link = link_create(progress_loop(lookup->op->mcax));
    errno = attempt->link ? tcp_dial(&attempt->host, lookup->goal.locator.port, false, &attempt->link->socket) : ENOMEM;
    if (!attempt->link || errno == ENOMEM || errno == ENOBUFS || errno == EMFILE || errno == ENFILE)
        return mcax_fail_errno("cannot connect");
    if (errno != 0) {
        give_up(attempt, SETBACK_NO_CONNECTION, tcp_describe_dial_error(errno), MAX_REASON);
        return MCAX_OK;
    }
    attempt->link->is_tcp = true;
    const mcax_status_t status = link_start(attempt->link, (struct watch){on_readable, attempt});
    return status == MCAX_OK ? link_send(attempt->link, &(struct frame){FRAME_LOOKUP, 0, sizeof version, &version, -1})
                             : status;
}

/* Dials each IP address that has no attempt under way. May free the look-up. */
static void begin_round(void *arg)
{
    struct lookup *lookup = arg;
    if (lookup->setback > SETBACK_HANG_UP) /* an answer has come since this round was planned */
        return;
    lookup->setback = SETBACK_NONE;
    *lookup->report = '\0';
    for (size_t i = 0; i < lookup->attempt_count; i++) {
        const mcax_status_t status = lookup->attempts[i].link ? MCAX_OK : begin_attempt(&lookup->attempts[i]);
        if (status != MCAX_OK) {
            fail_lookup(lookup, status, "%s", mcax_last_error());
            return;
        }
    }
    check_attempts_left(lookup);
}

/* ---- The start ---- */

static void dial_hosts(struct lookup *lookup, const struct host *hosts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        lookup->attempts[i] = (struct attempt){.lookup = lookup, .host = hosts[i]};
    lookup->attempt_count = count;
    begin_round(lookup);
}

/* Debian gives a machine's own name the address 127.0.1.1, whereas a context listens on 127.0.0.1. */
static void dial_resolved(struct lookup *lookup, struct resolution resolution)
{
    static const struct host own_name = {4, {127, 0, 1, 1}};
    if (memcmp(resolution.hosts, &own_name, sizeof own_name) == 0 && resolution.host_count < MAX_HOSTS)
        resolution.hosts[resolution.host_count++] = LOOPBACK_HOST;
    dial_hosts(lookup, resolution.hosts, resolution.host_count);
}

static void on_resolved(void *arg, const struct resolution *resolution)
{
    if (resolution->status == MCAX_OK)
        dial_resolved(arg, *resolution);
    else
        fail_lookup(arg, resolution->status, "cannot resolve the host name: %s%s", resolution->error,
                    resolution->status == MCAX_UNREACHABLE ? "; check its spelling, or give an IP address" : "");
}

/* Every failure is reported through the operation. */
static void begin_lookup(struct op *op, const struct lookup_goal *goal)
{
    mcax_t *mcax = op->mcax;
    struct lookup *lookup = op->owned = malloc(sizeof *lookup);
    if (!lookup) {
        op_fail(op, MCAX_NO_RESOURCE, "no memory is left to look up %s", locator_text(&goal->locator).text);
        return;
    }
    *lookup = (struct lookup){.op = op,
                              .goal = *goal,
                              .request = {.on_resolved = on_resolved, .arg = lookup},
                              .deadline = {.fire = on_deadline, .arg = lookup},
                              .retry = {.fire = begin_round, .arg = lookup}};
    op_enqueue(&peers_of(mcax)->lookups, op);
    timer_set(progress_loop(mcax), &lookup->deadline, goal->deadline - clock_now());
    if (goal->locator.host.size != 0) {
        dial_hosts(lookup, &goal->locator.host, 1);
        return;
    }
    const mcax_status_t status =
        resolver_start(&peers_of(mcax)->resolver, progress_loop(mcax), goal->locator.host_name, &lookup->request);
    if (status != MCAX_OK)
        fail_lookup(lookup, status, "%s", mcax_last_error());
}

bool lookup_repeat(struct op *op, const struct lookup_goal *goal)
{
    struct op *sibling =
        !op->mcax->is_closing && clock_now() < goal->deadline ? op_create_sibling(op, &lookup_type) : NULL;
    if (sibling)
        begin_lookup(sibling, goal);
    return sibling != NULL;
}

static mcax_status_t check_goal(const mcax_t *mcax, const struct locator *locator, bool is_for_region)
{
    const struct locator_text text = locator_text(locator);
    if (is_for_region && !*locator->region)
        return mcax_fail(MCAX_INVALID, "%s names a peer; to attach one of its regions, write %s/NAME", text.text,
                         text.text);
    if (!is_for_region && *locator->region)
        return mcax_fail(MCAX_INVALID, "%s/%s names a region; attach it, or connect to %s", text.text, locator->region,
                         text.text);
    if (!*mcax->config.secret_file)
        return mcax_fail(MCAX_INVALID,
                         "%s can be reached only with a shared secret, and this side has none; set secret_file on both "
                         "sides, or pass the text that %s returned",
                         text.text, is_for_region ? "mcax_region_key" : "mcax_address");
    return MCAX_OK;
}

mcax_status_t lookup_call(mcax_t *mcax, const char *text, bool is_for_region, lookup_found_fn *on_found, void *result,
                          mcax_completion_t *done)
{
    struct lookup_goal goal = {.on_found = on_found, .result = result};
    if (__builtin_add_overflow(clock_now(), mcax->config.connect_timeout, &goal.deadline))
        goal.deadline = INT64_MAX;
    mcax_status_t status = locator_parse(text, &goal.locator);
    if (status == MCAX_OK)
        status = check_goal(mcax, &goal.locator, is_for_region);
    if (status != MCAX_OK)
        return call_refuse(done, status);

    struct call call;
    call_begin(&call, mcax, progress_enter(mcax), done);
    call.is_for_link = true;
    if (mcax->is_closing)
        return call_end(&call, fail_closing());
    struct op *op = call_start(&call, &lookup_type);
    if (!op)
        return call_end(&call, MCAX_NO_RESOURCE);
    begin_lookup(op, &goal);
    return call_end(&call, MCAX_OK);
}

mcax_status_t lookups_open(mcax_t *mcax)
{
    return *mcax->config.secret_file ? secret_read(mcax->config.secret_file, &peers_of(mcax)->secret) : MCAX_OK;
}
