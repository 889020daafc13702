/*
 * The text of HOST:PORT/NAME, and the frames of a look-up in both directions, with the secret and without. The first
 * byte chooses among those. Only the fuzzer's own sockets are dialled: no input is used as a name to connect to.
 */
#include "core/peer/lookup_wire.h"
#include "core/peer/peer.h"
#include "link/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum step { FIRST_FRAME, SECOND_FRAME, WITH_PROOF, STEPS };

static mcax_t *mcax;
static mcax_completion_t *done;

static void must(bool holds)
{
    if (!holds)
        abort();
}

static void open_context(void)
{
    static char memory[8];
    char setting[64];
    const int secret = memfd_create("secret", MFD_CLOEXEC);
    mcax_region_t *region;
    must(dprintf(secret, "the secret of the fuzzer") > 0);
    snprintf(setting, sizeof setting, "secret_file=/proc/self/fd/%d", secret);
    must(mcax_open((const char *[]){"btl=self", "verbose=-1", setting, NULL}, &mcax) == MCAX_OK &&
         mcax_completion_create(mcax, &done) == MCAX_OK &&
         mcax_register(mcax, memory, sizeof memory, MCAX_READ, &region) == MCAX_OK &&
         mcax_region_name(region, "a") == MCAX_OK);
}

/* What parses must format back to the same. */
static void parse_text(const uint8_t *data, size_t size)
{
    char *text = strndup((const char *)data, size), formatted[1000];
    struct locator locator, again;
    (void)locator_is_meant(text);
    if (locator_parse(text, &locator) == MCAX_OK) {
        snprintf(formatted, sizeof formatted, "%s/%s", locator_text(&locator).text, locator.region);
        must(locator_parse(formatted, &again) == MCAX_OK && again.port == locator.port &&
             strcmp(again.host_name, locator.host_name) == 0 && strcmp(again.region, locator.region) == 0);
    }
    free(text);
}

/* ---- Frames on a blocking socket ---- */

struct raw_frame {
    struct frame_header header;
    struct proof proof; /* or the challenge */
    char rest[2000];
};

static void send_frame(int fd, enum frame_type type, struct raw_frame *frame, size_t size)
{
    frame->header = (struct frame_header){type, 0, (uint16_t)size};
    send(fd, frame, sizeof frame->header + size, MSG_NOSIGNAL);
}

/* Returns its type, or 0 at the end. */
static int receive_frame(int fd, struct raw_frame *frame)
{
    if (TEMP_FAILURE_RETRY(recv(fd, &frame->header, sizeof frame->header, MSG_WAITALL)) <= 0)
        return 0;
    must(frame->header.size <= sizeof *frame - sizeof frame->header);
    for (size_t got = 0; got < frame->header.size;) {
        const ssize_t more = TEMP_FAILURE_RETRY(recv(fd, (char *)&frame->proof + got, frame->header.size - got, 0));
        must(more > 0);
        got += (size_t)more;
    }
    return frame->header.type;
}

/* Sends the input as it is, or as the rest of a frame whose proof is right. `frame` is the last that was received. */
static void send_input(int fd, enum step step, enum prover prover, struct raw_frame *frame, const uint8_t *data,
                       size_t size)
{
    if (step == WITH_PROOF) {
        size = smaller(size, sizeof frame->rest);
        memcpy(frame->rest, data, size);
        frame->proof = secret_prove(&peers_of(mcax)->secret, prover, &frame->proof, data, size);
        send_frame(fd, prover == PROVER_CALLER ? FRAME_QUERY : FRAME_ANSWER, frame, sizeof frame->proof + size);
    } else {
        send(fd, data, size, MSG_NOSIGNAL);
    }
}

static void play_caller(enum step step, const uint8_t *data, size_t size)
{
    struct private_fd caller;
    struct raw_frame frame = {.proof = {{WIRE_VERSION}}};
    must(socket_dial(&mcax->address, "", &caller, &(int){0}) == 0 && fcntl(caller.fd, F_SETFL, 0) == 0);
    if (step != FIRST_FRAME) {
        send_frame(caller.fd, FRAME_LOOKUP, &frame, sizeof(uint32_t));
        must(receive_frame(caller.fd, &frame) == FRAME_CHALLENGE);
    }
    send_input(caller.fd, step, PROVER_CALLER, &frame, data, size);
    shutdown(caller.fd, SHUT_WR);
    bool is_answered = false;
    for (int type; (type = receive_frame(caller.fd, &frame)) != 0;)
        is_answered |= type == FRAME_ANSWER;
    must(is_answered == (step == WITH_PROOF && size >= PROOF_SIZE && size <= PROOF_SIZE + MAX_REGION_NAME));
    private_fd_close(&caller);
}

static void play_listener(enum step step, const uint8_t *data, size_t size)
{
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {0}};
    const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    must(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 1) == 0 &&
         getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    char name[32];
    mcax_remote_t *remote;
    snprintf(name, sizeof name, "127.0.0.1:%d/a", ntohs(address.sin_port));
    must(mcax_attach(mcax, name, &remote, done) == MCAX_OK);

    struct raw_frame frame;
    const int fd = TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    must(receive_frame(fd, &frame) == FRAME_LOOKUP);
    if (step != FIRST_FRAME) {
        frame.proof = (struct proof){0};
        send_frame(fd, FRAME_CHALLENGE, &frame, sizeof frame.proof);
        must(receive_frame(fd, &frame) == FRAME_QUERY);
    }
    send_input(fd, step, PROVER_LISTENER, &frame, data, size);

    /* The caller reads the input and then a reset, which leaves no port in TIME_WAIT. It then fails, or dials again. */
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(fd);
    mcax_status_t status;
    while ((status = mcax_wait(done, 1)) == MCAX_TIMEOUT)
        if (poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) > 0)
            must(mcax_cancel(done) == MCAX_OK);
    must(status != MCAX_OK && !remote);
    close(listener);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!mcax)
        open_context();
    if (size == 0)
        return 0;
    const int choice = *data % 8;
    if (choice < STEPS)
        play_caller(choice, data + 1, size - 1);
    else if (choice < 2 * STEPS)
        play_listener(choice - STEPS, data + 1, size - 1);
    else
        parse_text(data + 1, size - 1);
    return 0;
}
