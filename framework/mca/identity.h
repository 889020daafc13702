/* How an operator knows a process: by its machine's name, its pid, and its rank in a launcher's job. */
#ifndef MCA_IDENTITY_H
#define MCA_IDENTITY_H

#include <stdbool.h>
#include <stdint.h>

enum { IDENTITY_HOST_SIZE = 65, NO_RANK = -1 }; /* Linux's longest host name, with its NUL */

struct identity {
    char host_name[IDENTITY_HOST_SIZE]; /* any bytes, and perhaps none */
    uint64_t kernel; /* the same in all containers of a machine, until it boots again; 0 if unknown */
    int pid;
    int rank;
    bool is_first_on_machine; /* false if the launcher has started a lower rank here, or may have */
};

/* This process's. The ranks come from the environment. */
struct identity identity_of_process(void);

/*
 * A host name as one word, in which every byte but a letter, a digit and ".-_" is written as \xNN. So it cannot pass
 * for another part of a message. If that makes it too long, it ends with "...".
 */
struct printable_host {
    char text[IDENTITY_HOST_SIZE + 16];
};
struct printable_host identity_printable_host(const char *host_name);

#endif
