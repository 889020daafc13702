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

/* The child's thread has a new id, so it is not the owner that could unlock it. */
static void renew_loader_lock(void)
{
    unlock_loader();
    loader_lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

__attribute__((constructor)) static void prepare_for_forks(void)
{
    pthread_atfork(lock_loader, unlock_loader, renew_loader_lock);
}

/* The constructors and destructors of a plugin's libraries take signals that belong to the application. */
struct dispositions {
    struct sigaction of[NSIG];
};

static void enter_loader(struct dispositions *saved)
{
    lock_loader();
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &saved->of[number]);
}

/* Only what has changed is set, since setting a signal to be ignored discards a pending one. */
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

/* Section headers come last in an ELF file. */
static bool is_cut_short(int fd, off_t size)
{
    ElfW(Ehdr) header;
    if (pread(fd, &header, sizeof(header), 0) != sizeof(header) || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
        header.e_ehsize != sizeof(header))
        return false;
    return header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize > (uint64_t)size;
}

/* Refuses what the loader cannot: it would block on a pipe, and raise SIGBUS on an unfinished copy. */
static mcax_status_t check_file(const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return mcax_fail_errno("cannot open it") == MCAX_SYSTEM ? MCAX_INVALID : MCAX_NO_RESOURCE;

    mcax_status_t status = MCAX_OK;
    struct stat file;
    if (fstat(fd, &file) < 0 || !S_ISREG(file.st_mode))
        status = mcax_fail(MCAX_INVALID, "it is not a regular file");
    else if (is_cut_short(fd, file.st_size))
        status = mcax_fail(MCAX_INVALID, "the file is cut short; install it again");
    close(fd);
    return status;
}

/* The loader's reason begins with the name of the file that is at fault. */
static mcax_status_t fail_as_loader(const char *path)
{
    const char *text = dlerror();
    struct slice reason = slice_of(text ? text : "the loader gave no reason");
    bool is_own_fault = slice_take(&reason, path) && slice_take(&reason, ": ");
    return mcax_fail(is_own_fault ? MCAX_INVALID : MCAX_UNSUPPORTED, "%s", reason.start);
}

/* Each loaded plugin holds one reference to libltdl. */
static mcax_status_t open_module(const char *path, const char *symbol, struct plugin **plugin, const void **address)
{
    if (lt_dlinit() != 0)
        return mcax_fail(MCAX_NO_RESOURCE, "cannot start libltdl: %s", lt_dlerror());

    mcax_status_t status;
    lt_dlhandle module = lt_dlopen(path);
    if (!module) {
        status = mcax_fail(MCAX_NO_RESOURCE, "libltdl cannot hold it: %s", lt_dlerror());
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
     * libltdl calls every failure "file not found", and binds lazily, so that a missing function would end the process
     * at its first call. Mapping the file first gives the true reason, and gives it now.
     */
    void *mapping = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (mapping) {
        status = open_module(path, symbol, plugin, address);
        dlclose(mapping);
    } else {
        status = fail_as_loader(path);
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
