/* Which lanes a btl sees as live, as the records of exited threads pass to new ones. */
#include "observe.h"

#include <mcax/btl.h>

static void *note_own_lane(void *lane)
{
    *(unsigned *)lane = mcax_btl_own_lane();
    EXPECT(mcax_btl_lane_is_live(*(unsigned *)lane));
    return NULL;
}

/* Returns the lowest lane that no thread has, by letting a thread take it and exit. */
static unsigned first_free_lane(void)
{
    pthread_t thread;
    unsigned lane = 0;
    EXPECT_EQUAL(0, pthread_create(&thread, NULL, note_own_lane, &lane));
    EXPECT_EQUAL(0, pthread_join(thread, NULL));
    return lane;
}

static void let_progress_thread_take_over(struct side *side)
{
    const unsigned own = mcax_btl_own_lane(), vacated = first_free_lane();
    EXPECT(!mcax_btl_lane_is_live(vacated));
    open_context(side, NULL);
    progress_thread_sleeps(); /* returns once that thread has its record */
    EXPECT(first_free_lane() > vacated);
    EXPECT(!mcax_btl_lane_is_live(vacated));
    EXPECT(mcax_btl_lane_is_live(own));
    close_context(side);
}

const struct test_case lane_cases[] = {
    {"library_thread_keeps_no_lane_live",
     "An exited thread's lane stays dead when one of mcax's own threads takes over its record.",
     let_progress_thread_take_over, NULL, BARE | FIRST_ONLY | THREADED},
    {0},
};
