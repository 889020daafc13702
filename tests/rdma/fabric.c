/* Tests of fabrics that misbehave, and of the settings that UCX gets on RDMA. */
#include "../cluster/cluster.h"
#include "../cluster/messages.h"
#include "../cluster/ucx_settings.h"
#include "../cluster/ucx_shim.h"
#include "broken_verbs.h"
#include "verbs.h"

#include <linux/capability.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { MTU = 4096, ROUNDS = 24, MINOR_WITH_RAILS = 16, MINOR_WITH_SRD_PUTS = 20 };

/* Between begin_log_capture and end_log_capture. */
static bool has_logged(const char *part)
{
    char text[8 * MAX_TEXT] = "";
    EXPECT(pread(STDERR_FILENO, text, sizeof text - 1, 0) >= 0);
    return strstr(text, part) != NULL;
}

/* ---- No events ---- */

enum { WITH_EVENTS, WITHOUT_EVENTS };

/* Nothing but the adapter could wake these processes: they have no heartbeats, and both sleep between the rounds. */
static void open_for_sleep(struct side *side)
{
    if (this_case->variant == WITHOUT_EVENTS)
        silence_completion_events();
    open_context(side, "spin_time=0");
    if (is_lead(side)) {
        *side = start_peer(side, 0);
        begin_log_capture();
    }
    connect_sides(side);
}

static void use_sleeping_owner(struct side *side)
{
    open_for_sleep(side);
    mcax_remote_t *remote = attach_published(side);
    for (uint64_t round = 0, old; round < ROUNDS; round++) {
        sleep_ms(2);
        OK(mcax_atomic(remote, 0, sizeof old, MCAX_ADD, 0, &old, NULL));
    }
    struct buffer *local = buffer_new(side, 256 * KIB, BLANK);
    OK(mcax_get(remote, 0, local->data, local->size, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    EXPECT_EQUAL(local->size, counter_of(side, "btl_ucx_rma_bytes"));

    const uint64_t polls = counter_of(side, "btl_ucx_timed_polls");
    expect_log(this_case->variant == WITHOUT_EVENTS ? "raises no event" : NULL);
    if (this_case->variant == WITHOUT_EVENTS)
        EXPECT_SOON(counter_of(side, "btl_ucx_timed_polls") > polls + ROUNDS);
    else
        EXPECT_EQUAL(0, polls);
}

static void own_region_asleep(struct side *side)
{
    open_for_sleep(side);
    publish_new_region(side, 256 * KIB, READ_WRITE);
}

static __typeof__(ucp_ep_print_info) *real_print_info;

/* Calls rc by the name of EFA's transport. */
static void print_info_as_srd(ucp_ep_h ep, FILE *stream)
{
    char *text = NULL, *rest;
    size_t size;
    FILE *memory_file = open_memstream(&text, &size);
    EXPECT(memory_file != NULL);
    real_print_info(ep, memory_file);
    EXPECT(fclose(memory_file) == 0);
    rest = text;
    for (char *found; (found = strstr(rest, ":rc_verbs/")) != NULL; rest = found + strlen(":rc_verbs/"))
        fprintf(stream, "%.*s:srd/", (int)(found - rest), rest);
    fputs(rest, stream);
    free(text);
}

static void attach_through_srd(struct side *side)
{
    real_print_info = (__typeof__(real_print_info))shim_ucx_call("ucp_ep_print_info", (void *)print_info_as_srd);
    begin_log_capture();
    connect_sides(side);
    expect_log("raises no event");
    mcax_remote_t *remote = attach_on_any_path(side);
    EXPECT_TEXT(ucx_minor_version() >= MINOR_WITH_SRD_PUTS ? "ucx:rma" : "ucx:messages", mcax_remote_path(remote));
    read_and_write(side, remote);
}

static void connect_and_own_region(struct side *side)
{
    connect_sides(side);
    publish_new_region(side, 256 * KIB, READ_WRITE);
}

/* ---- Verbs that carry nothing ---- */

enum { TCP_TOO, UCX_ALONE, NO_ROUTE };

/* For NO_ROUTE the sides get a device each, which reach only themselves, and UCX is kept from noticing beforehand. */
static void open_on_dead_fabric(struct side *side, const char *setting)
{
    if (this_case->variant == NO_ROUTE) {
        setenv("UCX_NET_DEVICES", is_lead(side) ? "rxe0:1" : "rxe1:1", 1);
        setenv("UCX_IB_ROCE_LOCAL_SUBNET", "n", 1);
        setenv("UCX_IB_ROCE_REACHABILITY_MODE", "all", 1);
    } else {
        drop_datagrams();
    }
    open_context(side, setting);
}

/* The first attempts of a slow guest may run out of time while UCX is still starting, and then say that instead. */
static bool fails_for_want_of_rdma(struct side *side)
{
    EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_connect(side->mcax, side->address, &side->peer, NULL));
    return strstr(mcax_last_error(), "rc_verbs/rxe0:1") && strstr(mcax_last_error(), "UCX_IB_GID_INDEX");
}

static bool falls_back_for_want_of_rdma(struct side *side)
{
    if (mcax_connect(side->mcax, side->address, &side->peer, NULL) != MCAX_OK)
        return false;
    EXPECT_TEXT("tcp", mcax_peer_transport(side->mcax, side->peer));
    if (has_logged("warning: falling back to the btl tcp") && has_logged("RDMA carries nothing"))
        return true;
    OK(mcax_disconnect(side->mcax, side->peer));
    return false;
}

static void dial_across_dead_fabric(struct side *side)
{
    setenv("MCAX_CONNECT_TIMEOUT", this_case->variant == NO_ROUTE ? "100s" : "2s", 1);
    open_on_dead_fabric(side, this_case->variant == UCX_ALONE ? NULL : "btl=tcp,ucx");
    *side = start_peer(side, 0);
    exchange_addresses(side);
    if (this_case->variant == UCX_ALONE) {
        EXPECT_SOON(fails_for_want_of_rdma(side));
    } else {
        begin_log_capture();
        EXPECT_SOON(falls_back_for_want_of_rdma(side));
        end_log_capture();
        send_pattern(side, TAG, SMALL, 0);
    }
    channel_barrier(side);
}

static void wait_across_dead_fabric(struct side *side)
{
    char message[SMALL];
    unsetenv("MCAX_CONNECT_TIMEOUT");
    open_on_dead_fabric(side, "btl=tcp,ucx");
    exchange_addresses(side);
    channel_barrier(side);
    if (this_case->variant != UCX_ALONE) {
        OK(mcax_recv(side->mcax, MCAX_ANY_PEER, TAG, message, sizeof message, NULL, NULL));
        EXPECT(host_has_pattern(message, sizeof message, 0));
    }
}

/* ---- Locked memory ---- */

/* The threads that this one starts later lack the capability too. */
static void limit_locked_memory(size_t size)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
    EXPECT(syscall(SYS_capget, &header, sets) == 0);
    sets[0].effective &= ~(1U << CAP_IPC_LOCK);
    EXPECT(syscall(SYS_capset, &header, sets) == 0);
    EXPECT(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){size, RLIM_INFINITY}) == 0);
}

static void use_default_queues(void)
{
    unsetenv("UCX_IB_RX_QUEUE_LEN");
    unsetenv("UCX_IB_RX_BUFS_GROW");
    unsetenv("UCX_IB_TX_BUFS_GROW");
}

static void open_with_low_limit(struct side *side)
{
    /* CAP_IPC_LOCK lifts the limit. */
    EXPECT(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, RLIM_INFINITY}) == 0);
    open_context(side, NULL);
    close_context(side);

    limit_locked_memory(8 * MIB);
    EXPECT_STATUS(MCAX_INVALID, mcax_open((const char *[]){"btl=ucx", NULL}, &(mcax_t *){0}));
    expect_in_error("`ulimit -l` is 8192 KiB");
    begin_log_capture();
    open_context(side, "btl=^smcuda");
    expect_log("`ulimit -l` is 8192 KiB");
    *side = start_peer(side, 0);
    connect_expecting(side, "tcp");
    exchange_messages(side, SMALL);
}

static void lose_limit_after_open(struct side *side)
{
    limit_locked_memory(RLIM_INFINITY);
    open_context(side, "btl=tcp,ucx");
    mcax_t *ucx_alone;
    OK(mcax_open((const char *[]){"btl=ucx", NULL}, &ucx_alone));
    *side = start_peer(side, 0);
    limit_locked_memory(8 * MIB);
    begin_log_capture();
    connect_expecting(side, "tcp");
    expect_log("`ulimit -l` is 8192 KiB");
    EXPECT_STATUS(MCAX_NO_RESOURCE, mcax_connect(ucx_alone, side->address, &(mcax_peer_t){0}, NULL));
    expect_in_error("`ulimit -l` is 8192 KiB");
    OK(mcax_close(ucx_alone, patience_ms()));
    exchange_messages(side, SMALL);
}

static void accept_through_tcp(struct side *side)
{
    limit_locked_memory(RLIM_INFINITY);
    open_context(side, "btl=tcp,ucx");
    connect_expecting(side, "tcp");
    exchange_messages(side, SMALL);
}

/* 32 MiB is the least that mcax accepts for one port. There is then no room for a worker for puts and gets. */
static void work_with_least_limit(struct side *side)
{
    use_default_queues();
    limit_locked_memory(32 * MIB);
    open_and_connect(side, NULL);
    exchange_messages(side, 256 * KIB);
    mcax_remote_t *remote = attach_published(side);
    begin_log_capture();
    read_and_write(side, remote);
    expect_log("`ulimit -l`");
    EXPECT_EQUAL(1, counter_of(side, "btl_ucx_workers_made"));
    EXPECT_BELOW(30 * KIB, process_status("VmPin")); /* so no buffer of UCX's was refused */
}

static void own_region_without_limit(struct side *side)
{
    limit_locked_memory(RLIM_INFINITY);
    open_and_connect(side, NULL);
    exchange_messages(side, 256 * KIB);
    publish_new_region(side, 256 * KIB, READ_WRITE);
}

/* ---- Settings ---- */

enum { BY_DEFAULT, USER_WANTS_ONE };

static void use_rails(void)
{
    use_both_devices();
    if (this_case->variant == USER_WANTS_ONE)
        setenv("UCX_MAX_RMA_RAILS", "1", 1);
}

/* The owner sends the data of a get, so nearly all of a device's packets are that data. */
static void get_through_rails(struct side *side)
{
    use_rails();
    record_ucx_settings();
    connect_sides(side);
    EXPECT(!has_ucx_setting("PCI_RELAXED_ORDERING=try"));
    mcax_remote_t *remote = attach_published(side);
    struct buffer *local = buffer_of(side, &library_memory, 2 * MIB, BLANK);
    const uint64_t before[] = {device_counter(0, "sent_pkts"), device_counter(1, "sent_pkts")};
    OK(mcax_get(remote, 0, local->data, local->size, NULL));
    EXPECT(has_pattern(local, TARGET_SEED));
    unsigned rails = 0;
    for (unsigned device = 0; device < COUNT_OF(before); device++)
        rails += device_counter(device, "sent_pkts") - before[device] > local->size / MTU / 4;
    EXPECT_EQUAL(this_case->variant == BY_DEFAULT && ucx_minor_version() >= MINOR_WITH_RAILS ? 2 : 1, rails);
}

static void own_region_on_rails(struct side *side)
{
    use_rails();
    connect_sides(side);
    publish_new_region(side, 2 * MIB, READ_WRITE);
}

enum { WITHOUT_PORT, BY_EXCLUSION };

static void connect_on_second_device(struct side *side)
{
    setenv("UCX_NET_DEVICES", this_case->variant == WITHOUT_PORT ? "rxe1" : "^rxe0:1", 1);
    connect_sides(side);
}

static void get_through_second_device(struct side *side)
{
    const uint64_t before[] = {device_counter(0, "sent_pkts"), device_counter(1, "sent_pkts")};
    connect_on_second_device(side);
    read_and_write(side, attach_published(side));
    EXPECT_EQUAL(before[0], device_counter(0, "sent_pkts"));
    EXPECT(device_counter(1, "sent_pkts") - before[1] >= 256 * KIB / MTU);
}

static void own_region_on_second_device(struct side *side)
{
    connect_on_second_device(side);
    publish_new_region(side, 256 * KIB, READ_WRITE);
}

static void connect_with_harmful_settings(struct side *side)
{
    static const char *const settings[][2] = {
        {"UCX_RCACHE_ENABLE", "y"},  {"UCX_IB_REG_METHODS", "odp,rcache"},
        {"UCX_GVA_ENABLE", "on"},    {"UCX_MEMTYPE_REG_WHOLE_ALLOC_TYPES", "cuda,rocm"},
        {"UCX_PREFER_OFFLOAD", "n"}, {"UCX_PROTOS", "^put/offload/*"},
        {"UCX_TLS", "all"},          {"UCX_NET_DEVICES", "rxe0:1,lo"},
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        setenv(settings[i][0], settings[i][1], 1);
    const bool is_old = ucx_minor_version() == 13;
    setenv("UCX_PROTO_ENABLE", is_old ? "y" : "n", 1);
    record_ucx_settings();
    begin_log_capture();
    connect_sides(side);
    const bool has_warned = has_logged(is_old ? "ignoring UCX_IB_REG_METHODS=odp" : "ignoring UCX_GVA_ENABLE=on");
    end_log_capture();
    EXPECT(has_warned);
    static const char *const expected[] = {"UCX_RCACHE_ENABLE=n", "UCX_MEMTYPE_REG_WHOLE_ALLOC_TYPES=",
                                           "UCX_PROTOS=all",      "PUT_ENABLE=n",
                                           "UCX_SHM_DEVICES=",    "PCI_RELAXED_ORDERING=try"};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        expect_ucx_setting(expected[i]);
    expect_ucx_setting(is_old ? "\nREG_METHODS=direct" : "UCX_GVA_ENABLE=off");
    expect_ucx_setting(is_old ? "UCX_PROTO_ENABLE=n" : "UCX_PROTO_ENABLE=y");
    EXPECT(is_old || has_ucx_setting("UCX_PREFER_OFFLOAD=y"));
    EXPECT(!has_ucx_setting("IB_RX_QUEUE_LEN=1024")); /* the guest has set its own */
    read_and_write(side, attach_published(side));
}

const struct test_case fabric_cases[] = {
    {"adapter_without_events_is_polled", "Where nothing wakes a sleeper, packets and gets still move, with a warning.",
     use_sleeping_owner, own_region_asleep, BARE, WITHOUT_EVENTS},
    {"adapter_with_events_is_not_polled", "An adapter that raises events gives no such warning.", use_sleeping_owner,
     own_region_asleep, BARE | FULL_ONLY, WITH_EVENTS},
    {"srd_is_polled_and_gets_rma", "EFA's transport is polled from the start, and has ucx:rma where UCX gives it puts.",
     attach_through_srd, connect_and_own_region, UNCONNECTED | FULL_ONLY},
    {"dead_fabric_falls_back_to_tcp", "If verbs open but carry nothing, tcp takes over, and a warning says why.",
     dial_across_dead_fabric, wait_across_dead_fabric, BARE, TCP_TOO},
    {"unroutable_fabric_falls_back_to_tcp", "The same holds if UCX finds no route between the adapters.",
     dial_across_dead_fabric, wait_across_dead_fabric, BARE | FULL_ONLY, NO_ROUTE},
    {"dead_fabric_is_named", "With btl=ucx alone, the error names the device and what to check.",
     dial_across_dead_fabric, wait_across_dead_fabric, BARE | FULL_ONLY, UCX_ALONE},
    {"low_memlock_limit_is_named", "A low `ulimit -l` fails a named ucx, and otherwise gives tcp and a warning.",
     open_with_low_limit, accept_through_tcp, BARE},
    {"memlock_limit_is_checked_again", "A limit that is reached after mcax_open is named when UCX would start.",
     lose_limit_after_open, accept_through_tcp, BARE | FULL_ONLY},
    {"least_memlock_limit_suffices", "The least `ulimit -l` that mcax accepts carries messages, puts and gets.",
     work_with_least_limit, own_region_without_limit, BARE | FULL_ONLY},
    {"get_uses_two_rails", "With two adapters, a get uses both, where the release of UCX can.", get_through_rails,
     own_region_on_rails, UNCONNECTED, BY_DEFAULT},
    {"user_may_choose_one_rail", "UCX_MAX_RMA_RAILS wins over mcax's default.", get_through_rails, own_region_on_rails,
     UNCONNECTED | FULL_ONLY, USER_WANTS_ONE},
    {"device_may_lack_its_port", "With every release of UCX, a device's name in UCX_NET_DEVICES stands for its ports.",
     get_through_second_device, own_region_on_second_device, UNCONNECTED, WITHOUT_PORT},
    {"devices_may_be_excluded", "With every release of UCX, a list that begins with ^ leaves the other devices.",
     get_through_second_device, own_region_on_second_device, UNCONNECTED | FULL_ONLY, BY_EXCLUSION},
    {"harmful_ucx_settings_are_overridden", "No setting reaches UCX that would extend, widen or bypass a key.",
     connect_with_harmful_settings, connect_and_own_region, UNCONNECTED | FULL_ONLY},
    {0},
};
