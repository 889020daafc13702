/* Executes a parsed kernel, one thread after another. Like a GPU, it is little-endian. */
#include "ptx.h"

#include <stdio.h>
#include <string.h>

struct thread {
    const struct ptx_kernel *kernel;
    struct ptx_launch *launch;
    uint64_t values[PTX_MAX_SLOTS];
    bool is_set[PTX_MAX_SLOTS];
};

static uint64_t compute(enum ptx_operation operation, const uint64_t *in)
{
    switch (operation) {
    case PTX_ADD:
        return in[0] + in[1];
    case PTX_SUB:
        return in[0] - in[1];
    case PTX_NEG:
        return -in[0];
    case PTX_MUL:
        return in[0] * in[1];
    case PTX_MAD:
        return in[0] * in[1] + in[2];
    case PTX_DIV:
        return in[0] / in[1];
    case PTX_REM:
        return in[0] % in[1];
    case PTX_MIN:
        return in[0] < in[1] ? in[0] : in[1];
    case PTX_AND:
        return in[0] & in[1];
    case PTX_OR:
        return in[0] | in[1];
    case PTX_XOR:
        return in[0] ^ in[1];
    case PTX_SHR:
        return in[1] < 32 ? in[0] >> in[1] : 0;
    case PTX_IS_EQUAL:
        return in[0] == in[1];
    case PTX_IS_AT_LEAST:
        return in[0] >= in[1];
    default:
        return in[0];
    }
}

static void set_slot(struct thread *thread, unsigned slot, uint64_t value)
{
    thread->values[slot] = value;
    thread->is_set[slot] = true;
}

/* A vector must be aligned to its whole size. This and the next two return NULL, or the fault. */
static const char *access_memory(struct thread *thread, const struct ptx_instruction *instruction, const uint64_t *in)
{
    struct ptx_launch *launch = thread->launch;
    const bool is_store = instruction->operation == PTX_STORE;
    const size_t count = is_store ? instruction->input_count - 1U : instruction->output_count;
    const size_t bytes = instruction->bytes, size = count * bytes, parameter_size = thread->kernel->parameter_size;
    const uint64_t address = in[0] + instruction->offset;
    if (address & (size - 1))
        return "a misaligned access";
    char *memory = NULL;
    if (instruction->operation != PTX_LOAD_PARAMETER)
        memory = launch->resolve(launch->argument, address, size);
    else if (address < parameter_size && size <= parameter_size - address)
        memory = (char *)launch->parameter + address;
    if (!memory)
        return "an access out of bounds";

    for (size_t i = 0; i < count; i++) {
        uint64_t value = 0;
        if (is_store) {
            memcpy(memory + i * bytes, &in[1 + i], bytes);
        } else {
            memcpy(&value, memory + i * bytes, bytes);
            set_slot(thread, instruction->outputs[i], value);
        }
    }
    launch->stored_bytes += is_store ? size : 0;
    return NULL;
}

static const char *execute(struct thread *thread, const struct ptx_instruction *instruction)
{
    const enum ptx_operation operation = instruction->operation;
    uint64_t in[sizeof instruction->inputs] = {0};
    for (size_t i = 0; i < instruction->input_count; i++) {
        if (!thread->is_set[instruction->inputs[i]])
            return "a read of a register that has no value";
        in[i] = thread->values[instruction->inputs[i]];
    }
    if (operation == PTX_LOAD_PARAMETER || operation == PTX_LOAD || operation == PTX_STORE)
        return access_memory(thread, instruction, in);
    if ((operation == PTX_DIV || operation == PTX_REM) && in[1] == 0)
        return "a division by zero";
    const uint64_t result = compute(operation, in);
    set_slot(thread, instruction->outputs[0], instruction->bytes == 4 ? (uint32_t)result : result);
    return NULL;
}

static const char *run_thread(struct thread *thread, unsigned *line)
{
    const struct ptx_kernel *kernel = thread->kernel;
    for (size_t next = 0; next < kernel->length;) {
        const struct ptx_instruction *instruction = &kernel->code[next++];
        *line = instruction->line;
        if (thread->launch->steps_left-- == 0)
            return "an endless loop";
        if (instruction->guard >= 0 && !thread->is_set[instruction->guard])
            return "a read of a predicate that has no value";
        if (instruction->guard >= 0 && thread->values[instruction->guard] == instruction->is_negated)
            continue;
        if (instruction->operation == PTX_RETURN)
            return NULL;
        if (instruction->operation == PTX_BRANCH) {
            next = instruction->offset;
            continue;
        }
        const char *fault = execute(thread, instruction);
        if (fault)
            return fault;
    }
    return "an end without `ret`";
}

bool ptx_run(const struct ptx_kernel *kernel, struct ptx_launch *launch, char error[PTX_MAX_ERROR])
{
    struct thread thread = {.kernel = kernel, .launch = launch};
    memcpy(thread.values, kernel->values, sizeof thread.values);
    for (unsigned block = 0; block < launch->blocks; block++) {
        for (unsigned index = 0; index < launch->threads; index++) {
            memcpy(thread.is_set, kernel->is_constant, sizeof thread.is_set);
            set_slot(&thread, PTX_TID, index);
            set_slot(&thread, PTX_NTID, launch->threads);
            set_slot(&thread, PTX_CTAID, block);
            set_slot(&thread, PTX_NCTAID, launch->blocks);
            unsigned line = 0;
            const char *fault = run_thread(&thread, &line);
            if (fault) {
                snprintf(error, PTX_MAX_ERROR, "line %u, block %u, thread %u: %s", line, block, index, fault);
                return false;
            }
        }
    }
    return true;
}
