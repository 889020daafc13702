/*
 * Joins several contexts in each rank, one after the other, and passes a message round a ring of each. So every join
 * but the first publishes a key after other machines have already fetched this rank's earlier ones. launch_far.sh runs
 * it under mpirun.
 */
#include <err.h>
#include <mcax.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <unistd.h>

#define EXPECT(condition) ((condition) ? (void)0 : errx(1, "line %d: %s; %s", __LINE__, #condition, mcax_last_error()))

static mcax_t *open_context(void)
{
    mcax_t *mcax;
    EXPECT(mcax_open(NULL, &mcax) == MCAX_OK);
    return mcax;
}

static mcax_t *join_ring(mcax_t *mcax)
{
    mcax_peer_t next;
    uint32_t rank, size, sent;
    EXPECT(mcax_join(mcax, &rank, &size, MCAX_FOREVER) == MCAX_OK);
    EXPECT(mcax_connect_rank(mcax, (rank + 1) % size, &next, NULL) == MCAX_OK);
    const char *transport = mcax_peer_transport(mcax, next);
    printf("rank %u by %s\n", rank, transport ? transport : "nothing");
    EXPECT(mcax_send(mcax, next, 0, &rank, sizeof rank, NULL) == MCAX_OK);
    EXPECT(mcax_recv(mcax, MCAX_ANY_PEER, 0, &sent, sizeof sent, NULL, NULL) == MCAX_OK);
    EXPECT(sent == (rank + size - 1) % size);

    /* Nobody closes before the rank that it has sent to has answered. */
    mcax_peer_t previous;
    EXPECT(mcax_connect_rank(mcax, sent, &previous, NULL) == MCAX_OK);
    EXPECT(mcax_send(mcax, previous, 1, NULL, 0, NULL) == MCAX_OK);
    EXPECT(mcax_recv(mcax, MCAX_ANY_PEER, 1, NULL, 0, NULL, NULL) == MCAX_OK);
    return mcax;
}

/* Ranks 1 and 3 are on the far machine. Rank 1 stops their daemon, and rank 0 then looks up rank 3 all the same. */
static mcax_t *connect_past_stopped_daemon(void)
{
    mcax_t *mcax = open_context();
    mcax_peer_t peer, third;
    mcax_message_t message;
    uint32_t rank, size;
    EXPECT(mcax_join(mcax, &rank, &size, MCAX_FOREVER) == MCAX_OK && size == 4);
    if (rank == 0) {
        EXPECT(mcax_recv(mcax, MCAX_ANY_PEER, 0, NULL, 0, &message, NULL) == MCAX_OK);
        const mcax_status_t status = mcax_connect_rank(mcax, 3, &third, NULL);
        EXPECT(mcax_send(mcax, message.from, 0, NULL, 0, NULL) == MCAX_OK && status == MCAX_OK);
    } else if (rank == 1) {
        EXPECT(mcax_connect_rank(mcax, 0, &peer, NULL) == MCAX_OK && kill(getppid(), SIGSTOP) == 0);
        const bool is_answered = mcax_send(mcax, peer, 0, NULL, 0, NULL) == MCAX_OK &&
                                 mcax_recv(mcax, peer, 0, NULL, 0, NULL, NULL) == MCAX_OK;
        EXPECT(kill(getppid(), SIGCONT) == 0 && is_answered);
    }
    return mcax;
}

int main(void)
{
    mcax_t *contexts[] = {connect_past_stopped_daemon(), join_ring(open_context()), open_context(), open_context()};

    /* Two joins are under way at once. */
    for (int i = 2; i < 4; i++) {
        const mcax_status_t status = mcax_join(contexts[i], &(uint32_t){0}, &(uint32_t){0}, 0);
        EXPECT(status == MCAX_OK || status == MCAX_TIMEOUT);
    }
    join_ring(contexts[2]);
    join_ring(contexts[3]);
    for (int i = 0; i < 4; i++)
        EXPECT(mcax_close(contexts[i], MCAX_FOREVER) == MCAX_OK);

    /* Faster ranks begin this join while slower ones still close their last context. */
    EXPECT(mcax_close(join_ring(open_context()), MCAX_FOREVER) == MCAX_OK);
}
