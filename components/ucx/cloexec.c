/*
 * Makes UCX's descriptors close on exec. UCX opens its sockets, pipes and epoll sets without that flag, some of them in
 * its own thread, and no call lists them. A program that the application starts would inherit them, and keep
 * connections and ports open after this process had closed them.
 *
 * So the entries for those functions in the global offset tables of UCX's libraries are pointed at versions that set
 * the flag. That changes one pointer for each function, and no code; the rest of the process is not affected.
 */
#include "library.h"

#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

static int socket_cloexec(int domain, int type, int protocol)
{
    return socket(domain, type | SOCK_CLOEXEC, protocol);
}

static int accept_cloexec(int listener, struct sockaddr *name, socklen_t *size)
{
    return accept4(listener, name, size, SOCK_CLOEXEC);
}

static int epoll_create_cloexec(int size)
{
    (void)size;
    return epoll_create1(EPOLL_CLOEXEC);
}

static int pipe_cloexec(int fds[2])
{
    return pipe2(fds, O_CLOEXEC);
}

static int eventfd_cloexec(unsigned count, int flags)
{
    return eventfd(count, flags | EFD_CLOEXEC);
}

static int timerfd_create_cloexec(int clock, int flags)
{
    return timerfd_create(clock, flags | TFD_CLOEXEC);
}

static void *find_replacement(const char *name)
{
    static const struct {
        const char *name;
        void *function;
    } replacements[] = {
        {"socket", socket_cloexec}, {"accept", accept_cloexec},   {"epoll_create", epoll_create_cloexec},
        {"pipe", pipe_cloexec},     {"eventfd", eventfd_cloexec}, {"timerfd_create", timerfd_create_cloexec},
    };
    for (size_t i = 0; i < sizeof replacements / sizeof *replacements; i++)
        if (strcmp(name, replacements[i].name) == 0)
            return replacements[i].function;
    return NULL;
}

/* ---- A loaded library's tables, as elf(5) describes them ---- */

static const ElfW(Phdr) * find_segment(const struct dl_phdr_info *library, ElfW(Word) type)
{
    for (size_t i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == type)
            return &library->dlpi_phdr[i];
    return NULL;
}

static void *at_offset(const struct dl_phdr_info *library, ElfW(Addr) offset)
{
    return (void *)(library->dlpi_addr + offset); /* NOLINT(performance-no-int-to-ptr): ELF gives numbers */
}

/* Returns the value of an entry of the dynamic section, or 0. */
static ElfW(Addr) dynamic_value(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
    const ElfW(Dyn) *entry = at_offset(library, find_segment(library, PT_DYNAMIC)->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* On most processors, the loader has already added the library's base to the addresses in the dynamic section. */
static const void *dynamic_table(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
    ElfW(Addr) address = dynamic_value(library, tag);
    return at_offset(library, address >= library->dlpi_addr ? address - library->dlpi_addr : address);
}

/* The loader makes the whole pages of the segment PT_GNU_RELRO read-only, once it has filled them in. */
static void write_slot(const struct dl_phdr_info *library, ElfW(Addr) offset, void *function)
{
    const ElfW(Phdr) *relro = find_segment(library, PT_GNU_RELRO);
    size_t page_size = (size_t)getpagesize(), page = offset / page_size;
    bool is_read_only =
        relro && page >= relro->p_vaddr / page_size && page < (relro->p_vaddr + relro->p_memsz) / page_size;
    if (is_read_only && mprotect(at_offset(library, page * page_size), page_size, PROT_READ | PROT_WRITE) < 0)
        return;
    *(void **)at_offset(library, offset) = function;
    if (is_read_only)
        mprotect(at_offset(library, page * page_size), page_size, PROT_READ);
}

static void redirect_relocations(const struct dl_phdr_info *library, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag)
{
    const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    const ElfW(Rela) *relocations = dynamic_table(library, table_tag);
    size_t count = dynamic_value(library, size_tag) / sizeof *relocations;
    for (size_t i = 0; i < count; i++) {
        void *function = find_replacement(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name);
        if (function)
            write_slot(library, relocations[i].r_offset, function);
    }
}

/* `members` is the address of one function in each library to change, and ends with NULL. */
static int redirect_if_member(struct dl_phdr_info *library, size_t size, void *members)
{
    (void)size;
    for (void **member = members; *member; member++) {
        for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum;
             segment++) {
            if (segment->p_type == PT_LOAD &&
                (uintptr_t)*member - library->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
                redirect_relocations(library, DT_JMPREL, DT_PLTRELSZ);
                redirect_relocations(library, DT_RELA, DT_RELASZ); /* for a UCX that was built with -fno-plt */
            }
        }
    }
    return 0;
}

/* UCX runs only on 64-bit processors, all of which use relocations with addends. */
void make_descriptors_cloexec(void *libucp)
{
    void *members[] = {dlsym(libucp, "ucs_status_string"), dlsym(libucp, "uct_worker_create"),
                       dlsym(libucp, "ucp_worker_create"), NULL};
    dl_iterate_phdr(redirect_if_member, (void *)members);
}
