/* Finds this process's host name and rank, and makes a host name safe to print. */
#include "mca/identity.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* One launcher may start another, as when srun starts torchrun or mpirun. The innermost comes first. */
static const struct launcher {
    const char *rank, *local_rank;
} launchers[] = {
    {"RANK", "LOCAL_RANK"},                                 /* torchrun, DeepSpeed and Ray Train */
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"}, /* Open MPI */
    {"PMIX_RANK", NULL},
    {"PMI_RANK", "MPI_LOCALRANKID"}, /* MPICH and Intel MPI */
    {"SLURM_PROCID", "SLURM_LOCALID"},
};

/* Other programs may use such a name for something else, so a value that is no rank counts as absent. */
static int rank_in(const char *variable)
{
    const char *text = variable ? getenv(variable) : NULL;
    if (!text || *text < '0' || *text > '9')
        return NO_RANK;
    char *end;
    const long long rank = strtoll(text, &end, 10);
    return *end == '\0' && rank <= INT_MAX ? (int)rank : NO_RANK;
}

/* The first 16 hexadecimal digits of the random UUID that the kernel makes at boot. */
static uint64_t read_boot_id(void)
{
    char text[sizeof "01234567-89ab-cdef"] = "";
    const int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    const bool is_read = read(fd, text, sizeof text - 1) == (ssize_t)sizeof text - 1;
    close(fd);
    return is_read ? strtoull(text, NULL, 16) << 32 | strtoull(text + 9, NULL, 16) << 16 | strtoull(text + 14, NULL, 16)
                   : 0;
}

struct identity identity_of_process(void)
{
    struct identity identity = {.kernel = read_boot_id(), .pid = getpid(), .rank = NO_RANK};
    (void)gethostname(identity.host_name, sizeof identity.host_name);

    /* srun sets both PMIX_RANK and SLURM_PROCID, so a launcher that agrees on the rank may supply the local one. */
    int local_rank = NO_RANK;
    for (const struct launcher *at = launchers; at < launchers + sizeof launchers / sizeof *launchers; at++) {
        const int rank = rank_in(at->rank);
        if (identity.rank == NO_RANK)
            identity.rank = rank;
        if (local_rank == NO_RANK && rank != NO_RANK && rank == identity.rank)
            local_rank = rank_in(at->local_rank);
    }
    identity.is_first_on_machine = (local_rank != NO_RANK ? local_rank : identity.rank) <= 0;
    return identity;
}

struct printable_host identity_printable_host(const char *host_name)
{
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";
    struct printable_host host = {"?"};
    char *out = host.text;
    for (; *host_name && out <= host.text + sizeof host.text - sizeof "\\xNN..."; host_name++)
        out += snprintf(out, sizeof "\\xNN", strchr(plain, *host_name) ? "%c" : "\\x%02x", (unsigned char)*host_name);
    if (*host_name)
        memcpy(out, "...", sizeof "...");
    return host;
}
