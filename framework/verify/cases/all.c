/* The promises of mcax.h. */
#include "../suite.h"

/* Each is the end of a file here, and ends with an empty row. */
extern const struct behaviour context_cases[], argument_cases[], completion_cases[], cancel_cases[], message_cases[],
    matching_cases[], callback_cases[], notify_cases[], event_loop_cases[], connect_cases[], loss_cases[],
    region_cases[], revocation_cases[], transfer_cases[], atomic_cases[], thread_cases[], process_cases[],
    resource_cases[];

const struct behaviour *const case_tables[] = {
    context_cases, argument_cases,   completion_cases, cancel_cases,   message_cases, matching_cases,   callback_cases,
    notify_cases,  event_loop_cases, connect_cases,    loss_cases,     region_cases,  revocation_cases, transfer_cases,
    atomic_cases,  thread_cases,     process_cases,    resource_cases, NULL,
};
