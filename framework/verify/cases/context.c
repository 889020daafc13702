/* Contexts: status names, error messages, settings, the lists of components, parameters and counters, and closing. */
#include "../harness.h"

#include <stdio.h>
#include <unistd.h>

enum { TAG = 1 };

static void check_status_names(struct side *side)
{
    (void)side;
    EXPECT(is_one_word(mcax_version()));
    for (int status = MCAX_OK; status >= MCAX_SYSTEM; status--) {
        set_failure_note("status %d", status);
        const char *name = mcax_status_name((mcax_status_t)status);
        EXPECT(name && *name);
        for (int other = MCAX_OK; other > status; other--)
            EXPECT(strcmp(name, mcax_status_name((mcax_status_t)other)) != 0);
    }
    EXPECT(mcax_status_name((mcax_status_t)-1000) && mcax_status_name((mcax_status_t)1000));
}

/* Each thread causes an error that names it, and must still see that message after the others have failed too. */
static void fail_with_own_message(struct side *side)
{
    char name[32];
    const char *value;
    snprintf(name, sizeof name, "unknown_in_thread_%u", side->thread);
    EXPECT(mcax_last_error() && !strstr(mcax_last_error(), "unknown_in"));
    EXPECT_STATUS(MCAX_INVALID, mcax_get_param(side->mcax, name, &value));
    sleep_ms(MOMENT_MS);
    EXPECT(strstr(mcax_last_error(), name));
}

/* The "%s%n" in the name also checks that an argument is never used as a format string. */
static void keep_errors_apart(struct side *side)
{
    const char *value;
    EXPECT_STATUS(MCAX_INVALID, mcax_get_param(side->mcax, "unknown_in_main_%s%n", &value));
    const char *error = mcax_last_error();
    in_threads(side, 4, fail_with_own_message);
    OK(mcax_get_param(side->mcax, "btl", &value));
    EXPECT(strstr(error, "unknown_in_main_%s%n"));
    EXPECT_TEXT(error, mcax_last_error());
}

static const char *param_value(struct side *side, const char *name)
{
    const char *value = NULL;
    OK(mcax_get_param(side->mcax, name, &value));
    return value;
}

static void override_environment(struct side *side)
{
    EXPECT(setenv("MCAX_MAX_CALLBACK_SIZE", "2k", 1) == 0);
    OK(mcax_open(NULL, &side->mcax));
    EXPECT_TEXT("2048", param_value(side, "max_callback_size"));

    char setting[] = "max_callback_size=3k";
    struct side other = *side;
    open_context(&other, setting);
    memset(setting, 'x', sizeof setting - 1);
    EXPECT_TEXT("3072", param_value(&other, "max_callback_size"));
    EXPECT_TEXT("2048", param_value(side, "max_callback_size"));
    close_context(&other);
}

static void open_with_bad_settings(struct side *side)
{
    static const char *const settings[] = {"max_callback_size=plenty", "max_callback_size", "btl=no_such_transport"};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        set_failure_note("setting %s", settings[i]);
        mcax_t *mcax = NULL;
        EXPECT_ERROR(side, MCAX_INVALID, mcax_open((const char *[]){settings[i], NULL}, &mcax));
        EXPECT(mcax == NULL);
    }
}

static void list_components(struct side *side)
{
    const mcax_component_info_t *info;
    bool has_transport = false;
    for (size_t i = 0; (info = mcax_component_info(side->mcax, i)); i++) {
        EXPECT(info->framework && info->name && info->version);
        if (strcmp(info->framework, "btl") == 0 && strcmp(info->name, this_configuration->transport) == 0)
            has_transport = info->unused_because == NULL;
        for (size_t j = 0; j < i; j++) {
            const mcax_component_info_t *earlier = mcax_component_info(side->mcax, j);
            EXPECT(strcmp(earlier->framework, info->framework) != 0 || earlier->priority >= info->priority);
        }
    }
    EXPECT(has_transport);
    EXPECT(mcax_component_info(side->mcax, SIZE_MAX) == NULL);
}

static void list_parameters(struct side *side)
{
    const mcax_param_info_t *info;
    size_t of_core = 0, of_transport = 0;
    for (size_t i = 0; (info = mcax_param_info(side->mcax, i)); i++) {
        set_failure_note("parameter %s", info->name);
        EXPECT(info->type && info->default_text && info->source && info->help && *info->help);
        EXPECT(info->level >= 1 && info->level <= 9);
        EXPECT_TEXT(info->value, param_value(side, info->name));
        of_core += strcmp(info->name, "connect_timeout") == 0 && info->component == NULL;
        of_transport += info->component && strcmp(info->component, this_configuration->transport) == 0;
    }
    EXPECT(of_core == 1 && of_transport > 0);
    EXPECT(mcax_param_info(side->mcax, SIZE_MAX) == NULL);
}

static void list_parameter_files(struct side *side)
{
    char setting[] = "param_files=/tmp/mcax-behaviour-XXXXXX", *path = strchr(setting, '=') + 1;
    int fd = mkstemp(path);
    EXPECT(fd >= 0 && dprintf(fd, "max_callback_size = 5k\n") > 0 && close(fd) == 0);
    mcax_status_t opened = mcax_open((const char *[]){setting, NULL}, &side->mcax);
    EXPECT(unlink(path) == 0);
    OK(opened);

    size_t listed = 0;
    for (size_t i = 0; mcax_param_file(side->mcax, i); i++)
        listed += strcmp(mcax_param_file(side->mcax, i), path) == 0;
    EXPECT_EQUAL(1, listed);
    EXPECT_TEXT("5120", param_value(side, "max_callback_size"));
    EXPECT(mcax_param_file(side->mcax, SIZE_MAX) == NULL);
}

/* Reads every counter, and returns a number that changes when any of them does. */
static uint64_t hash_counters(struct side *side)
{
    const mcax_counter_info_t *info;
    uint64_t sum = 0;
    for (size_t i = 0; (info = mcax_counter_info(side->mcax, i)); i++) {
        uint64_t count = 0;
        EXPECT(info->help && *info->help);
        OK(mcax_get_counter(side->mcax, info->name, &count));
        sum += count * (2 * i + 1) << i % 32; /* weighted, so that changes in two counters do not cancel out */
    }
    return sum;
}

/* The counter offered_messages counts the messages that were sent by rendezvous. */
static void count_traffic(struct side *side)
{
    uint64_t before = hash_counters(side);
    uint64_t rendezvous_count = counter_of(side, "offered_messages");
    channel_barrier(side);
    exchange_messages(side, SMALL);
    exchange_messages(side, LARGE);
    EXPECT(counter_of(side, "offered_messages") > rendezvous_count);
    EXPECT(hash_counters(side) != before);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_get_counter(side->mcax, "no_such_counter", &before));
    EXPECT(mcax_counter_info(side->mcax, SIZE_MAX) == NULL);
}

static void close_with_work_unfinished(struct side *side)
{
    side->memory = &malloc_memory; /* the buffers are checked after the close, which frees mcax_alloc memory */
    struct buffer *small = start_recv(side, TAG, SMALL), *large = start_recv(side, TAG, LARGE);
    start_send(side, TAG + 1, LARGE, 1);
    close_context(side);
    channel_barrier(side);
    channel_barrier(side);
    EXPECT(has_pattern(small, BLANK) && has_pattern(large, BLANK));
}

static void send_to_closed_context(struct side *side)
{
    struct buffer *buffer = buffer_new(side, LARGE, 1);
    channel_barrier(side);
    EXPECT_EITHER(MCAX_OK, MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, buffer->data, SMALL, NULL));
    await_loss(side);
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_send(side->mcax, side->peer, TAG, buffer->data, LARGE, NULL));
    EXPECT_STATUS(MCAX_PEER_LOST, mcax_recv(side->mcax, side->peer, TAG + 1, buffer->data, LARGE, NULL, NULL));
    channel_barrier(side);
}

/* A stopped initiator cannot confirm the revocation, so the close may time out, depending on the path. */
static void close_while_initiator_is_stopped(struct side *side)
{
    publish_new_region(side, LARGE, READ_WRITE);
    channel_barrier(side);
    stop_peer(side);
    mcax_status_t status = EXPECT_EITHER(MCAX_TIMEOUT, MCAX_OK, mcax_close(side->mcax, MOMENT_MS));
    if (status == MCAX_TIMEOUT)
        status = EXPECT_EITHER(MCAX_TIMEOUT, MCAX_OK, mcax_close(side->mcax, 0));
    resume_peer(side);
    if (status == MCAX_TIMEOUT)
        close_context(side);
    side->mcax = NULL;
    channel_barrier(side);
}

static void use_region_of_closing_target(struct side *side)
{
    mcax_remote_t *remote = attach_published(side);
    struct buffer *buffer = buffer_new(side, SMALL, BLANK);
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EITHER(MCAX_REVOKED, MCAX_PEER_LOST, mcax_get(remote, 0, buffer->data, SMALL, NULL));
    EXPECT_EITHER(MCAX_REVOKED, MCAX_PEER_LOST, mcax_put(remote, 0, buffer->data, SMALL, NULL));
    EXPECT(has_pattern(buffer, BLANK));
}

/* Blocks with no timeout, until mcax_shutdown ends the wait. */
static void wait_for_ever(struct side *side)
{
    EXPECT_STATUS(MCAX_INVALID, side->thread == 0 ? mcax_probe(side->mcax, MCAX_ANY_PEER, TAG, NULL, MCAX_FOREVER)
                                                  : mcax_progress(side->mcax, MCAX_FOREVER));
}

static void shut_down_and_use_objects(struct side *side)
{
    side->memory = &library_memory;
    struct published_region published = publish_new_region(side, LARGE, READ_WRITE);
    char byte;
    struct threads waiters;
    OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, &byte, 1, NULL, side->done));
    start_threads(&waiters, side, 2, wait_for_ever);
    channel_barrier(side);
    sleep_ms(MOMENT_MS);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    join_threads(&waiters);
    EXPECT_ERROR(side, MCAX_INVALID, mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, &byte, 1, NULL, NULL));
    EXPECT_STATUS(MCAX_CANCELLED, mcax_wait(side->done, 0));
    EXPECT_ERROR(side, MCAX_INVALID, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    channel_barrier(side);
    channel_barrier(side);
    EXPECT(has_pattern(published.buffer, TARGET_SEED));
    OK(mcax_deregister(published.region, 0));
    buffer_free(published.buffer);
}

static void write_after_shutdown(struct side *side)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    OK(mcax_attach(side->mcax, key, &remote, NULL));
    channel_barrier(side);
    channel_barrier(side);
    EXPECT_EITHER(MCAX_REVOKED, MCAX_PEER_LOST, mcax_put(remote, 0, "late", 4, NULL));
    EXPECT_STATUS(MCAX_UNREACHABLE, mcax_attach(side->mcax, key, &remote, NULL));
    channel_barrier(side);
}

const struct test_case context_cases[] = {
    {"statuses_have_names", "The library has a version, and every status has a distinct name.", check_status_names,
     .flags = ONCE_PER_BTL | BARE},
    {"last_error_belongs_to_its_thread",
     "mcax_last_error is never NULL, and lasts until the same thread's next failure.", keep_errors_apart,
     .flags = ONCE_PER_BTL | THREADED},
    {"settings_outrank_environment",
     "Settings are copied, override the environment, and apply only to their own context.", override_environment,
     .flags = ONCE_PER_BTL | BARE},
    {"bad_setting_is_invalid", "A bad setting gives MCAX_INVALID, an error message and no context.",
     open_with_bad_settings, .flags = ONCE_PER_BTL},
    {"components_are_listed", "Components are listed by falling priority, and the btl in use is marked as selected.",
     list_components, .flags = ONCE_PER_BTL},
    {"parameters_are_listed", "Every parameter is listed, with the value that mcax_get_param gives.", list_parameters,
     .flags = ONCE_PER_BTL},
    {"parameter_files_are_listed", "Every parameter file that was read is listed.", list_parameter_files,
     .flags = ONCE_PER_BTL | BARE},
    {"counters_count", "Every listed counter can be read, and traffic shows in them.", count_traffic, count_traffic},
    {"close_cancels_unfinished_operations",
     "mcax_close cancels unfinished operations, and nothing writes to their buffers afterwards.",
     close_with_work_unfinished, send_to_closed_context},
    {"close_revokes_regions_and_can_be_repeated",
     "mcax_close revokes every region; after MCAX_TIMEOUT it may be called again.", close_while_initiator_is_stopped,
     use_region_of_closing_target},
    {"shutdown_frees_nothing", "mcax_shutdown ends all traffic, and leaves objects and memory valid.",
     shut_down_and_use_objects, write_after_shutdown, ONCE_PER_BTL},
    {0},
};
