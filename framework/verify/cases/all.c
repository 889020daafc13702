/* Lists every table of cases in this folder. Together they test the guarantees of mcax.h. */
#include "../suite.h"

/* Each table is defined at the end of the file of the same name. */
extern const struct test_case context_cases[], argument_cases[], completion_cases[], queue_cases[], cancel_cases[],
    abort_cases[], abort_message_cases[], abort_eager_cases[], message_cases[], matching_cases[], mask_cases[],
    probe_later_cases[], callback_cases[], progress_some_cases[], notify_cases[], event_loop_cases[], connect_cases[],
    loss_cases[], region_cases[], ranges_cases[], attach_later_cases[], revocation_cases[], revoke_cases[],
    dormancy_cases[], transfer_cases[], batch_cases[], batch_property_cases[], atomic_cases[], signal_cases[],
    thread_cases[], process_cases[], resource_cases[];

const struct test_case *const case_tables[] = {
    context_cases,       argument_cases,      completion_cases,
    queue_cases,         cancel_cases,        abort_cases,
    abort_message_cases, abort_eager_cases,   message_cases,
    matching_cases,      mask_cases,          probe_later_cases,
    callback_cases,      progress_some_cases, notify_cases,
    event_loop_cases,    connect_cases,       loss_cases,
    region_cases,        ranges_cases,        attach_later_cases,
    revocation_cases,    revoke_cases,        dormancy_cases,
    transfer_cases,      batch_cases,         batch_property_cases,
    atomic_cases,        signal_cases,        thread_cases,
    process_cases,       resource_cases,      NULL,
};
