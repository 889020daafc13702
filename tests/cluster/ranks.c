/* Tests mcax_join and mcax_connect_rank. launch.sh runs it under mpirun, with three ranks. */
#include <err.h>
#include <mcax.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPECT(condition) ((condition) ? (void)0 : errx(1, "line %d: %s; %s", __LINE__, #condition, mcax_last_error()))

static uint64_t peers_of(mcax_t *mcax)
{
    uint64_t count = 0, lost = 0;
    EXPECT(mcax_get_counter(mcax, "peers", &count) == MCAX_OK &&
           mcax_get_counter(mcax, "peers_lost", &lost) == MCAX_OK);
    return count + lost;
}

/* Rank 2 runs with descriptors 0 to 2 closed, so only its exit status shows a failure. */
static void expect_stdio_closed(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        struct pollfd stream = {.fd = fd};
        EXPECT(poll(&stream, 1, 0) == 1 && stream.revents == POLLNVAL);
    }
}

int main(void)
{
    mcax_t *first, *second;
    mcax_peer_t peer;
    uint32_t rank, size, sent;
    const char *given = getenv("PMIX_RANK");
    EXPECT(given && mcax_open(NULL, &first) == MCAX_OK && mcax_open(NULL, &second) == MCAX_OK);
    for (int fd = STDIN_FILENO; strcmp(given, "2") == 0 && fd <= STDERR_FILENO; fd++)
        close(fd);
    EXPECT(mcax_connect_rank(first, 0, &peer, NULL) == MCAX_INVALID && strstr(mcax_last_error(), "mcax_join"));

    mcax_status_t status;
    while ((status = mcax_join(first, &rank, &size, 0)) == MCAX_TIMEOUT)
        continue;
    EXPECT(status == MCAX_OK && size == 3 && rank == strtoul(given, NULL, 10));
    EXPECT(mcax_join(first, &rank, &size, 0) == MCAX_OK && mcax_connect_rank(first, 3, &peer, NULL) == MCAX_INVALID);

    /*
     * Rank 0 delays its second join until rank 1 reports that its own has timed out, which makes that timeout certain.
     */
    if (rank == 1) {
        EXPECT(mcax_join(second, &rank, &size, 50) == MCAX_TIMEOUT);
        EXPECT(mcax_connect_rank(first, 0, &peer, NULL) == MCAX_OK &&
               mcax_send(first, peer, 0, &rank, sizeof rank, NULL) == MCAX_OK);
    } else if (rank == 0) {
        EXPECT(mcax_recv(first, MCAX_ANY_PEER, 0, &sent, sizeof sent, NULL, NULL) == MCAX_OK && sent == 1);
    }
    EXPECT(mcax_join(second, &rank, &size, MCAX_FOREVER) == MCAX_OK);
    EXPECT(peers_of(first) == (rank == 2 ? 0 : 1));

    EXPECT(mcax_connect_rank(second, (rank + 1) % size, &peer, NULL) == MCAX_OK);
    EXPECT(mcax_send(second, peer, 0, &rank, sizeof rank, NULL) == MCAX_OK);
    EXPECT(mcax_recv(second, MCAX_ANY_PEER, 0, &sent, sizeof sent, NULL, NULL) == MCAX_OK &&
           sent == (rank + size - 1) % size);
    if (rank == 2)
        expect_stdio_closed();
    EXPECT(mcax_close(first, MCAX_FOREVER) == MCAX_OK && mcax_close(second, MCAX_FOREVER) == MCAX_OK);
}
