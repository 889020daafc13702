/* Lists every table of cases in this folder. Together they test the guarantees of mcax.h. */
#include "../suite.h"

/* The table NAME_cases is defined at the end of NAME.c. */
/* clang-format off */
#define FOR_EACH_GROUP(X) \
    X(context) X(argument) X(completion) X(queue) X(cancel) X(abort) X(abort_message) \
    X(abort_eager) X(message) X(matching) X(mask) X(probe_later) X(callback) X(progress_some) \
    X(notify) X(event_loop) X(connect) X(loss) X(region) X(ranges) X(attach_later) \
    X(revocation) X(revoke) X(dormancy) X(transfer) X(batch) X(batch_property) X(atomic) \
    X(signal) X(thread) X(process) X(resource) X(report)
/* clang-format on */

#define DECLARE(name) extern const struct test_case name##_cases[];
#define TABLE(name) name##_cases,
#define NAME(name) #name,

FOR_EACH_GROUP(DECLARE)
const struct test_case *const case_tables[] = {FOR_EACH_GROUP(TABLE) NULL};
const char *const group_names[] = {FOR_EACH_GROUP(NAME) NULL};
