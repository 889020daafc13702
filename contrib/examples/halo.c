/*
 * Heat spreads over a torus that is cut into tiles, one for each process. Each tile has a halo: a border that holds
 * copies of its neighbours' edges. After each step a process writes its edges straight into its neighbours' halos, and
 * signals them. A row is contiguous, so it goes with its signal in one mcax_put_signal. A column is a strided batch, so
 * nothing is packed or unpacked.
 *
 * The steps alternate between two grids. A neighbour cannot get more than one step ahead, since it needs this tile's
 * edges, so it never writes into the grid that this process is reading.
 */
#include <err.h>
#include <mcax.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TILES_DOWN = 2, TILES_ACROSS = 3, TILES = TILES_DOWN * TILES_ACROSS, ROWS = 48, COLUMNS = 32, STEPS = 100 };
enum { ALL_ROWS = TILES_DOWN * ROWS, ALL_COLUMNS = TILES_ACROSS * COLUMNS };
enum side { NORTH, SOUTH, WEST, EAST, SIDES };

/* A process's region. */
struct tile {
    uint64_t arrived[SIDES];                /* the signals: how many edges each neighbour has written */
    double grids[2][ROWS + 2][COLUMNS + 2]; /* the first and last row and column are the halo */
};

struct process {
    struct tile *tile;
    mcax_region_t *region;
    mcax_remote_t *neighbours[SIDES];
    mcax_completion_t *done;
};

/* Stands in for a launcher. Under mpirun or srun, exchange the keys as hash_table.c does. */
struct job {
    pthread_barrier_t barrier;
    char keys[TILES_DOWN][TILES_ACROSS][4096];
};

static void check(mcax_status_t status)
{
    if (status != MCAX_OK)
        errx(1, "%s", mcax_last_error());
}

/* ---- The exchange ---- */

static uint64_t offset_of_cell(int grid, int row, int column)
{
    return offsetof(struct tile, grids) + ((grid * (ROWS + 2) + row) * (COLUMNS + 2) + column) * sizeof(double);
}

/* Puts `size` bytes into the neighbour on side `to`, and then signals it. It sees this tile on the opposite side. */
static void put_and_signal(const struct process *self, enum side to, uint64_t offset, const void *data, size_t size)
{
    const uint64_t signal = offsetof(struct tile, arrived) + (to ^ 1) * sizeof(uint64_t);
    check(mcax_put_signal(self->neighbours[to], offset, data, size, signal, MCAX_ADD, 1, self->done));
}

static void send_edges(const struct process *self, int grid)
{
    double(*cells)[COLUMNS + 2] = self->tile->grids[grid];
    put_and_signal(self, NORTH, offset_of_cell(grid, ROWS + 1, 1), &cells[1][1], COLUMNS * sizeof(double));
    put_and_signal(self, SOUTH, offset_of_cell(grid, 0, 1), &cells[ROWS][1], COLUMNS * sizeof(double));

    /* A column is its first cell, repeated for each row. */
    const mcax_stride_t each_row = {.count = ROWS, .local = sizeof cells[0], .remote = sizeof cells[0]};
    const mcax_span_t west = {offset_of_cell(grid, 1, 1), offset_of_cell(grid, 1, COLUMNS + 1), sizeof(double)};
    const mcax_span_t east = {offset_of_cell(grid, 1, COLUMNS), offset_of_cell(grid, 1, 0), sizeof(double)};
    const mcax_batch_t columns[] = {{self->region, self->neighbours[WEST], &west, 1, &each_row, 1},
                                    {self->region, self->neighbours[EAST], &east, 1, &each_row, 1}};
    check(mcax_write(columns, 2, self->done));

    /* Unfinished operations have no order, so the columns' signals have to wait until their bytes are in place. */
    check(mcax_wait(self->done, MCAX_FOREVER));
    put_and_signal(self, WEST, 0, NULL, 0);
    put_and_signal(self, EAST, 0, NULL, 0);
    check(mcax_wait(self->done, MCAX_FOREVER));
}

static void await_halo(const struct process *self, uint64_t step)
{
    for (int side = 0; side < SIDES; side++) {
        uint64_t arrived = step; /* returns once the word holds anything else, which can only be more */
        check(mcax_wait_signal(self->region, offsetof(struct tile, arrived) + side * sizeof arrived, &arrived,
                               MCAX_FOREVER));
    }
}

/* ---- The computation ---- */

static double heat_at_start(int row, int column)
{
    return (row * row * 31 + column * column * 17 + row * column) % 101;
}

static double spread(double north, double south, double west, double east)
{
    return (north + south + west + east) / 4;
}

static void run_steps(const struct process *self, int first_row, int first_column)
{
    for (int row = 1; row <= ROWS; row++)
        for (int column = 1; column <= COLUMNS; column++)
            self->tile->grids[0][row][column] = heat_at_start(first_row + row - 1, first_column + column - 1);

    for (int step = 0; step < STEPS; step++) {
        double(*old)[COLUMNS + 2] = self->tile->grids[step % 2], (*new)[COLUMNS + 2] = self->tile->grids[1 - step % 2];
        send_edges(self, step % 2);
        await_halo(self, step);
        for (int row = 1; row <= ROWS; row++)
            for (int column = 1; column <= COLUMNS; column++)
                new[row][column] =
                    spread(old[row - 1][column], old[row + 1][column], old[row][column - 1], old[row][column + 1]);
    }
}

/* Repeats the computation on the whole torus, with no exchange. The tile must hold exactly the same. */
static void verify(const struct tile *tile, int first_row, int first_column)
{
    static double grids[2][ALL_ROWS][ALL_COLUMNS];
    for (int row = 0; row < ALL_ROWS; row++)
        for (int column = 0; column < ALL_COLUMNS; column++)
            grids[0][row][column] = heat_at_start(row, column);
    for (int step = 0; step < STEPS; step++) {
        double(*old)[ALL_COLUMNS] = grids[step % 2], (*new)[ALL_COLUMNS] = grids[1 - step % 2];
        for (int row = 0; row < ALL_ROWS; row++)
            for (int column = 0; column < ALL_COLUMNS; column++)
                new[row][column] =
                    spread(old[(row + ALL_ROWS - 1) % ALL_ROWS][column], old[(row + 1) % ALL_ROWS][column],
                           old[row][(column + ALL_COLUMNS - 1) % ALL_COLUMNS], old[row][(column + 1) % ALL_COLUMNS]);
    }
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++)
            if (tile->grids[STEPS % 2][row + 1][column + 1] != grids[STEPS % 2][first_row + row][first_column + column])
                errx(1, "row %d, column %d is wrong", first_row + row, first_column + column);
}

/* ---- The processes ---- */

static void run_process(struct job *job, int down, int across)
{
    struct process self;
    mcax_t *mcax;
    void *tile;
    check(mcax_open(NULL, &mcax));
    check(mcax_alloc(mcax, sizeof *self.tile, &tile));
    self.tile = tile;
    check(mcax_register(mcax, tile, sizeof *self.tile, MCAX_READ | MCAX_WRITE, &self.region));
    check(mcax_completion_create(mcax, &self.done));
    snprintf(job->keys[down][across], sizeof job->keys[down][across], "%s", mcax_region_key(self.region));
    pthread_barrier_wait(&job->barrier);

    const char *keys[SIDES] = {[NORTH] = job->keys[(down + TILES_DOWN - 1) % TILES_DOWN][across],
                               [SOUTH] = job->keys[(down + 1) % TILES_DOWN][across],
                               [WEST] = job->keys[down][(across + TILES_ACROSS - 1) % TILES_ACROSS],
                               [EAST] = job->keys[down][(across + 1) % TILES_ACROSS]};
    for (int side = 0; side < SIDES; side++)
        check(mcax_attach_later(mcax, keys[side], &self.neighbours[side]));

    run_steps(&self, down * ROWS, across * COLUMNS);
    verify(self.tile, down * ROWS, across * COLUMNS);
    printf("tile %d,%d is right after %d steps by %s\n", down, across, STEPS, mcax_remote_path(self.neighbours[EAST]));
    pthread_barrier_wait(&job->barrier); /* closing revokes the tile, so every neighbour must be done with it */
    check(mcax_close(mcax, MCAX_FOREVER));
}

int main(void)
{
    struct job *job = mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (job == MAP_FAILED)
        err(1, "cannot map shared memory");
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&job->barrier, &between_processes, TILES);

    for (int tile = 0; tile < TILES; tile++) {
        pid_t child = fork();
        if (child < 0)
            err(1, "cannot start a process");
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL); /* if one process fails, the parent exits, and that ends the others */
            run_process(job, tile / TILES_ACROSS, tile % TILES_ACROSS);
            return 0;
        }
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            return 1;
}
