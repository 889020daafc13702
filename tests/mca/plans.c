/* Tests what the public API cannot reach. They link the MCA without the core, and give it their own struct mca_plan. */
#include "mca/mca.h"
#include "mca/param_file.h"
#include "mca/plugin.h"
#include "sandbox.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Failing allocations. The MCA allocates with calloc, which the linker redirects here (--wrap) ---- */

static atomic_long allocations_until_failure;

void *__real_calloc(size_t count, size_t size);

void *__wrap_calloc(size_t count, size_t size)
{
    if (allocations_until_failure > 0 && --allocations_until_failure == 0) {
        errno = ENOMEM;
        return NULL;
    }
    return __real_calloc(count, size);
}

/* ---- Two frameworks: "engine" selects one component, and a "wheel" looks that up when it opens ---- */

struct ops {
    uint32_t size, older, newer;
};

static atomic_int open_count;
static const char *engine_seen, *closing_order;

static mcax_status_t open_part(mcax_instance_t *instance, const void *config, void **module)
{
    (void)config;
    const mcax_instance_t *engine = mca_selected(instance->mca, "engine", 0);
    if (engine)
        engine_seen = engine->info.name;
    *module = instance;
    open_count++;
    return MCAX_OK;
}

static void close_part(void *module)
{
    if (closing_order)
        closing_order = format("%s%s ", closing_order, ((mcax_instance_t *)module)->info.name);
    open_count--;
}

static const struct ops older_ops = {offsetof(struct ops, newer), 1, 2};
static const mcax_param_t wheel_params[] = {
    {.name = "marks", .type = MCAX_PARAM_PATHS, .default_text = "~/a,b", .old_names = "tracks"}, {0}};
static const mcax_counter_t counters[] = {{"turns", "Turns."}, {0}};

#define PART(framework, name) \
    MCAX_COMPONENT(framework, 1, name), .ops = &older_ops, .open = open_part, .close = close_part

static const mcax_component_t parts[] = {
    {PART("engine", "steam"), .priority = 1},
    {PART("engine", "diesel"), .priority = 2},
    {PART("wheel", "front"), .params = wheel_params, .config_size = sizeof(char **), .counters = counters},
};

static const struct mca_framework frameworks[] = {
    {.name = "engine", .abi = 1, .ops_size = sizeof(struct ops), .picks_one = true},
    {.name = "wheel", .abi = 1, .ops_size = sizeof(struct ops)},
    {0},
};

static const struct mca_plan plan = {.frameworks = frameworks, .counters = counters};

static void add_parts(void)
{
    for (int i = 0; i < COUNT(parts); i++)
        ck_assert_int_eq(mca_add_component(frameworks, &parts[i]), MCAX_OK);
}

static struct mca *open_plan(const char *const *settings)
{
    struct mca *mca = NULL;
    ck_assert_msg(mca_open(&plan, settings, &mca) == MCAX_OK, "%s", mcax_last_error());
    return mca;
}

START_TEST(framework_selects_before_the_next_opens_and_closes_after_it)
{
    closing_order = "";
    struct mca *mca = open_plan(NULL);
    ck_assert_str_eq(engine_seen, "diesel");
    ck_assert_ptr_null(mca_selected(mca, "engine", 1));
    assert_has(mca_component_info(mca, 1)->unused_because, "diesel", "priority");
    mca_close(mca);
    ck_assert_str_eq(closing_order, "steam front diesel ");

    mca = open_plan(LIST("engine_steam_priority=3"));
    ck_assert_str_eq(engine_seen, "steam");
    mca_close(mca);
}
END_TEST

START_TEST(operations_missing_from_an_older_table_read_as_zero)
{
    struct mca *mca = open_plan(NULL);
    const struct ops *ops = mca_selected(mca, "wheel", 0)->ops;
    ck_assert_uint_eq(ops->older, 1);
    ck_assert_uint_eq(ops->newer, 0);
    mca_close(mca);
}
END_TEST

START_TEST(plans_counters_have_no_prefix)
{
    struct mca *mca = open_plan(NULL);
    uint64_t turns = 0;
    mcax_count(mcax_counters(mca_core(mca)), 4);
    ck_assert_int_eq(mca_get_counter(mca, "turns", &turns), MCAX_OK);
    ck_assert_uint_eq(turns, 4);
    ck_assert_str_eq(mca_counter_info(mca, 1)->name, "wheel_front_turns");
    mca_close(mca);
}
END_TEST

START_TEST(each_failed_allocation_fails_the_open_cleanly)
{
    write_file("home/.mcax/params.conf", "tracks = ~/c\nverbos = 1\nparam_files = named\n");
    write_file("named", "--mca engine '^steam,disel' -x UNSET=1\n");
    write_file("plugins/mcax_wheel_junk.so", "junk");
    mcax_fail(MCAX_BUSY, "the thread now has its buffer");

    long failures = 0;
    for (;; failures++) {
        struct mca *mca;
        const char *const *settings = LIST("engine_diesel_priority=5");
        allocations_until_failure = failures + 1;
        mcax_status_t status = mca_open(&plan, settings, &mca);
        if (atomic_exchange(&allocations_until_failure, 0) > 0) {
            ck_assert_int_eq(status, MCAX_OK);
            mca_close(mca);
            break;
        }
        ck_assert_int_eq(status, MCAX_NO_RESOURCE);
        assert_has(mcax_last_error(), "out of memory");
        ck_assert_int_eq(open_count, 0);
    }
    ck_assert_int_gt(failures, 50);
}
END_TEST

START_TEST(error_without_memory_says_so)
{
    allocations_until_failure = 1;
    mcax_fail(MCAX_BUSY, "lost");
    assert_has(mcax_last_error(), "out of memory");
    mcax_fail(MCAX_BUSY, "kept");
    ck_assert_str_eq(mcax_last_error(), "kept");
}
END_TEST

static bool load_test_btl(const char *path)
{
    struct plugin *plugin;
    return plugin_load(path, "mcax_btl_alpha_component", &plugin, &(const void *){0}) == MCAX_OK;
}

static pthread_barrier_t forked;

/* The thread must not exit until after the fork, because a sanitizer's own locks are not safe against a fork. */
static void *load_in_thread(void *path)
{
    bool has_loaded = load_test_btl(path);
    pthread_barrier_wait(&forked);
    return has_loaded ? path : NULL;
}

static void let_constructors_finish(void)
{
    ck_assert_int_ge(open("events", O_RDONLY | O_NONBLOCK), 0);
}

START_TEST(child_forked_during_a_load_can_load)
{
    const char *first = in_sandbox("first.so"), *second = in_sandbox("second.so");
    copy_file(in_build("tests/mca/plugins/.libs/test_btls.so"), first);
    copy_file(first, second);

    /* The plugin's constructor blocks on this pipe, holding the loader's lock, until the fork has begun. */
    ck_assert(unlink("events") == 0 && mkfifo("events", 0644) == 0);
    pthread_t loader;
    pthread_barrier_init(&forked, NULL, 2);
    ck_assert_int_eq(pthread_create(&loader, NULL, load_in_thread, (void *)first), 0);
    while (!strstr(run(0, LIST("cat", format("/proc/%d/maps", getpid()))), first))
        continue;
    pthread_atfork(let_constructors_finish, NULL, NULL);

    pid_t child = fork();
    if (child == 0)
        _exit(!load_test_btl(second));
    int outcome;
    void *loaded;
    pthread_barrier_wait(&forked);
    ck_assert(pthread_join(loader, &loaded) == 0 && waitpid(child, &outcome, 0) == child);
    ck_assert_ptr_nonnull(loaded);
    ck_assert_int_eq(outcome, 0);
}
END_TEST

static mcax_status_t count_setting(void *count, const struct param_file_entry *entry)
{
    (void)entry;
    ++*(int *)count;
    return MCAX_OK;
}

START_TEST(parser_reads_nothing_past_a_file_that_is_cut_anywhere)
{
    static const char text[] =
        "\ufeffexport a = 'b' # c\r\n--mca d \u201ce\u201d -mca f g\u00a0h\u00a0-x l='m' -x n\r-x o=p\ni=j#k";
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ck_assert(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);

    int count = 0;
    for (size_t size = 0; size < sizeof(text); size++) {
        count = 0;
        mcax_status_t status = param_file_parse("cut", memcpy(pages + page - size, text, size), size,
                                                &(struct param_file_reader){count_setting, NULL, &count});
        ck_assert(status == MCAX_OK || status == MCAX_INVALID);
    }
    ck_assert_int_eq(count, 7);
}
END_TEST

int main(void)
{
    Suite *suite = suite_create("mca plans");
    TCase *tests = sandbox_case(suite, "plans");
    tcase_add_checked_fixture(tests, add_parts, NULL);
    tcase_add_test(tests, framework_selects_before_the_next_opens_and_closes_after_it);
    tcase_add_test(tests, operations_missing_from_an_older_table_read_as_zero);
    tcase_add_test(tests, plans_counters_have_no_prefix);
    tcase_add_test(tests, each_failed_allocation_fails_the_open_cleanly);
    tcase_add_test(tests, error_without_memory_says_so);
    tcase_add_test(tests, child_forked_during_a_load_can_load);
    tcase_add_test(tests, parser_reads_nothing_past_a_file_that_is_cut_anywhere);
    return sandbox_run_suite(suite);
}
