/*
 * The fastest calls, which count their bytes, execute no locked instruction and read no clock, apart from the btl's own
 * fence and doorbell. With the processor's trap flag set, each instruction raises SIGTRAP, and the handler looks at the
 * next one. That is slow, so a timer of the library's may come between, and then the call is traced again.
 */
#include "verify/harness.h"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#include <dlfcn.h>
#include <signal.h>
#include <sys/auxv.h>

enum { TAG = 1, WARM_UP = 300, TRAP_FLAG = 0x100, VDSO_SIZE = 8 << 10, MAX_KEPT = 64 };

static volatile sig_atomic_t is_tracing, instructions, costly;
static const void *volatile costly_code[MAX_KEPT];

/* An xchg with memory is locked without the prefix. The clock is read in the vDSO, or by rdtsc. */
static bool is_costly(const unsigned char *code)
{
    if ((uintptr_t)code - getauxval(AT_SYSINFO_EHDR) < VDSO_SIZE)
        return true;
    while (*code == 0x66 || *code == 0x64 || (*code & 0xf0) == 0x40)
        code++;
    return code[0] == 0xf0 || ((code[0] | 1) == 0x87 && code[1] < 0xc0) || (code[0] == 0x0f && code[1] == 0x31);
}

static void on_trap(int signal, siginfo_t *info, void *context)
{
    (void)signal, (void)info;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    registers[REG_EFL] = is_tracing ? registers[REG_EFL] | TRAP_FLAG : registers[REG_EFL] & ~TRAP_FLAG;
    instructions++;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    if (is_costly(code) && costly < MAX_KEPT)
        costly_code[costly++] = code;
}

static int count_costly(void (*call)(struct side *side), struct side *side)
{
    sigaction(SIGTRAP, &(struct sigaction){.sa_sigaction = on_trap, .sa_flags = SA_SIGINFO}, NULL);
    instructions = costly = 0;
    is_tracing = true;
    __asm__ volatile("int3" ::: "memory");
    call(side);
    is_tracing = false;
    EXPECT(instructions > 5);
    int outside_btl = 0;
    Dl_info object;
    for (int i = 0; i < costly; i++)
        outside_btl += !dladdr(costly_code[i], &object) || !strstr(object.dli_fname, "mcax_btl_");
    return outside_btl;
}

/* `prepare` may be NULL. The untraced calls bias the context's lock to this thread, and the long lease keeps it so. */
static int trace_warm_call(void (*prepare)(struct side *side), void (*call)(struct side *side), struct side *side)
{
    for (unsigned i = 0;; i++) {
        if (prepare)
            prepare(side);
        if (i == WARM_UP)
            return count_costly(call, side);
        call(side);
    }
}

static mcax_remote_t *remote;
static uint64_t *word;

static void put_word(struct side *side)
{
    (void)side;
    OK(mcax_put(remote, 0, word, sizeof *word, NULL));
}

static void add_to_word(struct side *side)
{
    (void)side;
    OK(mcax_atomic(remote, 0, sizeof *word, MCAX_ADD, 1, NULL, NULL));
}

static void read_clock(struct side *side)
{
    (void)side;
    *word = (uint64_t)now_ms();
}

static void send_word(struct side *side)
{
    OK(mcax_send(side->mcax, side->peer, TAG, word, sizeof *word, NULL));
}

static void receive_word(struct side *side)
{
    OK(mcax_recv(side->mcax, side->peer, TAG, word, sizeof *word, NULL, NULL));
}

static void post_receive(struct side *side)
{
    OK(mcax_recv(side->mcax, side->peer, TAG + 1, word, sizeof *word, NULL, side->done));
}

static void have_echo_sent(struct side *side)
{
    send_word(side);
    channel_recv(side);
}

static void trace_fast_paths(struct side *side)
{
    remote = attach_published(side);
    word = library_memory.allocate(side->mcax, sizeof *word);
    EXPECT(trace_warm_call(NULL, read_clock, side) > 0); /* these two show that the trace finds what it looks for */
    EXPECT_SOON(trace_warm_call(NULL, add_to_word, side) == 1);
    EXPECT_SOON(trace_warm_call(NULL, put_word, side) == 0);
    EXPECT_SOON(trace_warm_call(NULL, post_receive, side) == 0);
    OK(mcax_cancel(side->done));
    EXPECT_STATUS(MCAX_CANCELLED, await(side->done));
    EXPECT_SOON(trace_warm_call(have_echo_sent, receive_word, side) == 0);
    *word = UINT64_MAX;
    EXPECT_SOON(trace_warm_call(NULL, send_word, side) == 0);
}

/* It stops echoing at a word of all ones. */
static void echo_words(struct side *side)
{
    own_region(side);
    word = library_memory.allocate(side->mcax, sizeof *word);
    for (receive_word(side); *word != UINT64_MAX; receive_word(side)) {
        send_word(side);
        channel_send(side, 0);
    }
}

const struct test_case instruction_cases[] = {
    {"counting_takes_no_locked_instruction", "Small puts, sends and receives take no locked instruction or clock read.",
     trace_fast_paths, echo_words, .settings = {"progress_lease=1s"}},
    {0},
};
#else
const struct test_case instruction_cases[] = {{0}};
#endif
