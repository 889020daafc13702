/* Loads and unloads plugins, guarding against damaged files, concurrent forks and constructors that take signals. */
#include "mca/plugin.h"
#include "mca/text.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <ltdl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/*
 * libltdl is not thread-safe. A fork waits for this lock, so that the child inherits no half-made state. It is
 * recursive because the constructors that run under it may fork.
 */
static pthread_mutex_t loader_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void lock_loader(void)
{
    pthread_mutex_lock(&loader_lock);
}

static void unlock_loader(void)
{
    pthread_mutex_unlock(&loader_lock);
}

/* In a forked child the thread has a new id and no longer owns the recursive mutex, so it is reinitialised. */
static void reset_loader_lock(void)
{
    unlock_loader();
    loader_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

__attribute__((constructor)) static void register_fork_handlers(void)
{
    pthread_atfork(lock_loader, unlock_loader, reset_loader_lock);
}

/*
 * The application's signal handlers. They are saved and restored around each load and unload, because the constructors
 * and destructors of a plugin's libraries may replace them.
 */
struct dispositions {
    struct sigaction of[NSIG];
};

static void enter_loader(struct dispositions *saved)
{
    lock_loader();
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &saved->of[number]);
}

/* Restores only the handlers that have changed, since setting a signal to SIG_IGN discards a pending one. */
static void leave_loader(const struct dispositions *saved)
{
    for (int number = 1; number < NSIG; number++) {
        const struct sigaction *before = &saved->of[number];
        struct sigaction now;
        if (sigaction(number, NULL, &now) == 0 &&
            (now.sa_handler != before->sa_handler || now.sa_flags != before->sa_flags))
            sigaction(number, before, NULL);
    }
    unlock_loader();
}

/* The section headers come last in an ELF file, so it is truncated if they reach past its end. */
static bool is_truncated_elf(int fd, off_t size)
{
    ElfW(Ehdr) header;
    if (pread(fd, &header, sizeof(header), 0) != sizeof(header) || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
        header.e_ehsize != sizeof(header))
        return false;
    return header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize > (uint64_t)size;
}

/* Refuses files that dlopen does not fail on cleanly: it blocks on a pipe, and raises SIGBUS on a truncated file. */
static mcax_status_t check_file(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return mcax_fail_errno("cannot open it") == MCAX_SYSTEM ? MCAX_INVALID : MCAX_NO_RESOURCE;

    mcax_status_t status = MCAX_OK;
    struct stat file;
    if (fstat(fd, &file) < 0 || !S_ISREG(file.st_mode))
        status = mcax_fail(MCAX_INVALID, "it is not a regular file");
    else if (is_truncated_elf(fd, file.st_size))
        status = mcax_fail(MCAX_INVALID, "the file is truncated; install it again");
    close(fd);
    return status;
}

/* dlerror's text begins with the name of the file at fault, which tells the plugin from a library that it needs. */
static mcax_status_t fail_with_dlerror(const char *path)
{
    const char *text = dlerror();
    struct slice reason = slice_of(text ? text : "the loader gave no reason");
    bool is_own_fault = slice_take(&reason, path) && slice_take(&reason, ": ");
    return mcax_fail(is_own_fault ? MCAX_INVALID : MCAX_UNSUPPORTED, "%s", reason.start);
}

/* Each loaded plugin holds one reference to libltdl. */
static mcax_status_t open_with_ltdl(const char *path, const char *symbol, struct plugin **plugin, const void **address)
{
    if (lt_dlinit() != 0)
        return mcax_fail(MCAX_NO_RESOURCE, "cannot start libltdl: %s", lt_dlerror());

    mcax_status_t status;
    lt_dlhandle module = lt_dlopen(path);
    if (!module) {
        status = mcax_fail(MCAX_NO_RESOURCE, "libltdl cannot open it: %s", lt_dlerror());
        goto exit_ltdl;
    }
    *address = lt_dlsym(module, symbol);
    if (!*address) {
        status = mcax_fail(MCAX_INVALID, "it does not export %s", symbol);
        goto close_module;
    }
    *plugin = (struct plugin *)module;
    return MCAX_OK;

close_module:
    lt_dlclose(module);
exit_ltdl:
    lt_dlexit();
    return status;
}

mcax_status_t plugin_load(const char *path, const char *symbol, struct plugin **plugin, const void **address)
{
    mcax_status_t status = check_file(path);
    if (status != MCAX_OK)
        return status;

    struct dispositions saved;
    enter_loader(&saved);
    /*
     * libltdl reports every failure as "file not found". It also binds lazily, so a missing function would end the
     * process at its first call. Calling dlopen with RTLD_NOW first finds both problems here, with the real reason.
     */
    void *mapping = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (mapping) {
        status = open_with_ltdl(path, symbol, plugin, address);
        dlclose(mapping);
    } else {
        status = fail_with_dlerror(path);
    }
    leave_loader(&saved);
    return status;
}

void plugin_unload(struct plugin *plugin)
{
    struct dispositions saved;
    enter_loader(&saved);
    lt_dlclose((lt_dlhandle)plugin);
    lt_dlexit();
    leave_loader(&saved);
}
