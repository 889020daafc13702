/*
 * Questions about the machine: the GPU, its driver, and whether Linux has the features that the host transports need.
 */
#include "probe.h"

#include <errno.h>
#include <fcntl.h>
#include <gnu/libc-version.h>
#include <linux/membarrier.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/utsname.h>

static void ask_gpu(void)
{
    char text[256];
    int version;

    gpu_start();
    MUST(cu.DeviceGetName(text, sizeof text, device));
    answer("name", "%s", text);
    MUST(cu.DriverGetVersion(&version));
    answer("cuda", "%d", version);
    FILE *module = fopen("/sys/module/nvidia/version", "r");
    answer("driver", "%s", module && fscanf(module, "%255s", text) == 1 ? text : "unknown");
    if (module)
        fclose(module);
}

static void answer_works(const char *name, bool works)
{
    answer(name, "%s", works ? "ok" : strerror(errno));
}

static void rpc_read_sibling(struct rpc_args *args)
{
    struct iovec ours = {&(CUdevice){0}, sizeof device}, theirs = {&device, sizeof device};
    answer_works("process_vm_readv", process_vm_readv(args->value, &ours, 1, &theirs, 1, 0) > 0);
}

static bool memfd_seals(void)
{
    int fd = memfd_create("probe", MFD_ALLOW_SEALING);
    return fd >= 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_GROW) == 0 && ftruncate(fd, KIB) != 0;
}

/* Binding with an empty address makes the kernel choose an abstract name. */
static bool abstract_socket_connects(void)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t length = sizeof name;
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0), client = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    return bind(listener, (struct sockaddr *)&name, sizeof name.sun_family) == 0 && listen(listener, 1) == 0 &&
           getsockname(listener, (struct sockaddr *)&name, &length) == 0 &&
           connect(client, (struct sockaddr *)&name, length) == 0;
}

static void ask_system(void)
{
    struct utsname system;
    MUST_BE_TRUE(uname(&system) == 0);
    answer("kernel", "%s %s %s", system.sysname, system.release, system.machine);
    answer("glibc", "%s", gnu_get_libc_version());
    answer_whether("root", geteuid() == 0);

    struct peer sibling = peer_fork();
    peer_call(peer_fork(), rpc_read_sibling, (struct rpc_args){.value = sibling.pid});
    answer_works("membarrier", syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED, 0, 0) == 0 &&
                                   syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL_EXPEDITED, 0, 0) == 0);
    answer_works("memfd_seals", memfd_seals());
    answer_works("abstract_socket", abstract_socket_connects());
}

const struct question machine_questions[] = {
    {"machine.gpu", .ask = ask_gpu},
    {"machine.system", .ask = ask_system},
    {0},
};
