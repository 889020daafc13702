/* The timer that advances the coarse clock. */
#include "core/progress/coarse_clock.h"

#include "core/dispatch.h"

/* Each tick takes the lock from the application, which costs that a few microseconds. */
#define USUAL_TICK (250 * MILLISECOND)

int64_t coarse_clock_tick(const mcax_t *mcax)
{
    const int64_t for_warnings = mcax->config.warn_after / 4;
    return for_warnings == 0 || for_warnings > USUAL_TICK ? USUAL_TICK : (int64_t)larger(for_warnings, MILLISECOND);
}

static void tick(void *arg)
{
    mcax_t *mcax = arg;
    struct coarse_clock *clock = &progress_of(mcax)->clock;
    dispatch_tick(mcax, clock->now);
    if (clock->serial == progress_of(mcax)->serial)
        clock->now = 0;
    else
        coarse_clock_start(mcax);
}

int64_t coarse_clock_start(mcax_t *mcax)
{
    struct coarse_clock *clock = &progress_of(mcax)->clock;
    *clock = (struct coarse_clock){clock_now(), progress_of(mcax)->serial, {.fire = tick, .arg = mcax}};
    timer_set(progress_loop(mcax), &clock->timer, coarse_clock_tick(mcax));
    return clock->now;
}
