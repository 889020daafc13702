/* Records each load and unload of the specimens, and takes signals on both occasions, as UCX's libraries do. */
#include "specimens.h"

#include <dlfcn.h>
#include <signal.h>
#include <string.h>

static void steal(int number)
{
    (void)number;
}

static void record_and_take_signals(const char *event)
{
    static const char anchor;
    Dl_info self;
    if (dladdr(&anchor, &self))
        specimen_record(event, strrchr(self.dli_fname, '/') + 1);

    const int numbers[] = {SIGHUP, SIGSEGV, SIGUSR1, SIGPIPE, SIGRTMAX};
    for (size_t i = 0; i < sizeof(numbers) / sizeof(numbers[0]); i++)
        sigaction(numbers[i], &(struct sigaction){.sa_handler = steal}, NULL);
}

__attribute__((constructor)) static void on_load(void)
{
    record_and_take_signals("load");
}

__attribute__((destructor)) static void on_unload(void)
{
    record_and_take_signals("unload");
}
