/*
 * A hash table spread over every rank of a job: mpirun -n 4 ./hash_table
 *
 * Each rank registers its share of the slots. Inserts and lookups are one-sided atomics, puts and gets, so the rank
 * that owns a slot makes no call for them.
 */
#include <err.h>
#include <mcax.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS_PER_RANK = 4096, KEYS_PER_RANK = 1000, NO_KEY = 0 };
enum { TAG_REGION, TAG_BARRIER };

struct slot {
    uint64_t key, value;
};

struct table {
    mcax_t *mcax;
    uint32_t rank, size;
    struct share {
        mcax_peer_t peer;
        mcax_remote_t *slots;
    } * shares;
};

static void check(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

/* Every rank registers its slots and sends their key to every rank, itself included. */
static struct table open_table(void)
{
    struct table table;
    void *slots;
    mcax_region_t *region;
    mcax_completion_t *sent;
    check(mcax_open(NULL, &table.mcax));
    check(mcax_join(table.mcax, &table.rank, &table.size, MCAX_FOREVER));
    check(mcax_alloc(table.mcax, SLOTS_PER_RANK * sizeof(struct slot), &slots));
    check(mcax_register(table.mcax, slots, SLOTS_PER_RANK * sizeof(struct slot), MCAX_READ | MCAX_WRITE, &region));
    check(mcax_completion_create(table.mcax, &sent));
    table.shares = calloc(table.size, sizeof *table.shares);
    if (!table.shares)
        err(1, "cannot list the ranks");

    const char *own_key = mcax_region_key(region);
    for (uint32_t rank = 0; rank < table.size; rank++) {
        check(mcax_connect_rank(table.mcax, rank, &table.shares[rank].peer, NULL));
        check(mcax_send(table.mcax, table.shares[rank].peer, TAG_REGION, own_key, strlen(own_key) + 1, sent));
    }
    for (struct share *share = table.shares; share < table.shares + table.size; share++) {
        char key[4096];
        check(mcax_recv(table.mcax, share->peer, TAG_REGION, key, sizeof key, NULL, NULL));
        check(mcax_attach(table.mcax, key, &share->slots, NULL));
    }
    check(mcax_wait(sent, MCAX_FOREVER));
    return table;
}

static void barrier(const struct table *table)
{
    mcax_completion_t *done;
    check(mcax_completion_create(table->mcax, &done));
    for (const struct share *share = table->shares; share < table->shares + table->size; share++) {
        check(mcax_send(table->mcax, share->peer, TAG_BARRIER, NULL, 0, done));
        check(mcax_recv(table->mcax, share->peer, TAG_BARRIER, NULL, 0, NULL, done));
    }
    check(mcax_wait(done, MCAX_FOREVER));
    check(mcax_completion_destroy(done));
}

/* Linear probing: returns the region, and sets the offset, of the slot to try after `probe` collisions. */
static mcax_remote_t *locate_slot(const struct table *table, uint64_t key, uint64_t probe, uint64_t *offset)
{
    uint64_t index = ((key * UINT64_C(0x9e3779b97f4a7c15) >> 32) + probe) % ((uint64_t)table->size * SLOTS_PER_RANK);
    *offset = index % SLOTS_PER_RANK * sizeof(struct slot);
    return table->shares[index / SLOTS_PER_RANK].slots;
}

static void insert(const struct table *table, uint64_t key, uint64_t value)
{
    for (uint64_t probe = 0, offset, found;; probe++) {
        mcax_remote_t *slots = locate_slot(table, key, probe, &offset);
        check(mcax_compare_swap(slots, offset, sizeof key, NO_KEY, key, &found, NULL));
        if (found == NO_KEY || found == key) {
            check(mcax_put(slots, offset + offsetof(struct slot, value), &value, sizeof value, NULL));
            return;
        }
    }
}

/* Returns 0 for a key that is not in the table. */
static uint64_t look_up(const struct table *table, uint64_t key)
{
    for (uint64_t probe = 0, offset;; probe++) {
        struct slot slot;
        mcax_remote_t *slots = locate_slot(table, key, probe, &offset);
        check(mcax_get(slots, offset, &slot, sizeof slot, NULL));
        if (slot.key == NO_KEY || slot.key == key)
            return slot.value;
    }
}

int main(void)
{
    struct table table = open_table();
    uint64_t keys = (uint64_t)table.size * KEYS_PER_RANK;
    for (uint64_t key = 1 + table.rank; key <= keys; key += table.size)
        insert(&table, key, key * key);
    barrier(&table);

    for (uint64_t key = 1; key <= keys + 1; key++)
        if (look_up(&table, key) != (key <= keys ? key * key : 0))
            errx(1, "key %llu has the wrong value", (unsigned long long)key);
    printf("rank %u found all %llu keys\n", table.rank, (unsigned long long)keys);
    barrier(&table);
    free(table.shares);
    check(mcax_close(table.mcax, MCAX_FOREVER));
}
