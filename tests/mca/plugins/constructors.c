/* Records each load and unload of the test plugin. Both also install signal handlers, as UCX's libraries do. */
#include "test_btls.h"

#include <dlfcn.h>
#include <signal.h>
#include <string.h>

static void plugin_signal_handler(int number)
{
    (void)number;
}

static void record_and_take_signals(const char *event)
{
    static const char anchor;
    Dl_info self;
    if (dladdr(&anchor, &self))
        record_event(event, strrchr(self.dli_fname, '/') + 1);

    const int numbers[] = {SIGHUP, SIGSEGV, SIGUSR1, SIGPIPE, SIGRTMAX};
    for (size_t i = 0; i < sizeof(numbers) / sizeof(numbers[0]); i++)
        sigaction(numbers[i], &(struct sigaction){.sa_handler = plugin_signal_handler}, NULL);
}

__attribute__((constructor)) static void on_load(void)
{
    record_and_take_signals("load");
}

__attribute__((destructor)) static void on_unload(void)
{
    record_and_take_signals("unload");
}
