/*
 * Advances the coarse clock. A tick is pending exactly while the clock runs, so the tick alone writes it then, and
 * otherwise only the thread that holds the lock does.
 */
#include "core/progress/coarse_clock.h"

#include "core/dispatch.h"

#define USUAL_TICK (250 * MILLISECOND)

int64_t coarse_clock_tick(const mcax_t *mcax)
{
    const int64_t for_warnings = mcax->config.warn_after / 4;
    return for_warnings == 0 || for_warnings > USUAL_TICK ? USUAL_TICK : (int64_t)larger(for_warnings, MILLISECOND);
}

static int64_t advance(mcax_t *mcax)
{
    const int64_t now = clock_now();
    progress_of(mcax)->clock.now = now;
    loop_set_tick(progress_loop(mcax), coarse_clock_tick(mcax));
    return now;
}

static void tick(void *arg)
{
    mcax_t *mcax = arg;
    struct coarse_clock *clock = &progress_of(mcax)->clock;
    if (atomic_exchange(&clock->was_read, false))
        advance(mcax);
    else
        clock->now = 0;
}

void coarse_clock_init(mcax_t *mcax)
{
    progress_loop(mcax)->on_tick = (struct watch){tick, mcax};
}

int64_t coarse_clock_start(mcax_t *mcax)
{
    const int64_t now = advance(mcax);
    dispatch_clock_started(mcax, now);
    return now;
}
