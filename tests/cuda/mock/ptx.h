/*
 * An interpreter for as much of PTX as the gather kernel uses. It rejects everything else, such as barriers and shared
 * memory. So threads cannot cooperate, and it may run each to its end in turn.
 */
#ifndef MOCK_PTX_H
#define MOCK_PTX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PTX_MAX_SLOTS = 192, PTX_MAX_INSTRUCTIONS = 256, PTX_MAX_ERROR = 160 };

/* Every operand is a slot: one of these special registers, a declared register, or a constant. */
enum { PTX_TID, PTX_NTID, PTX_CTAID, PTX_NCTAID, PTX_SPECIAL_SLOTS };

enum ptx_operation {
    PTX_MOV,
    PTX_ADD,
    PTX_SUB,
    PTX_NEG,
    PTX_MUL,
    PTX_MAD,
    PTX_DIV,
    PTX_REM,
    PTX_MIN,
    PTX_AND,
    PTX_OR,
    PTX_XOR,
    PTX_SHR,
    PTX_IS_EQUAL,
    PTX_IS_AT_LEAST,
    PTX_LOAD_PARAMETER,
    PTX_LOAD,
    PTX_STORE,
    PTX_BRANCH,
    PTX_RETURN,
};

struct ptx_instruction {
    enum ptx_operation operation;
    unsigned line;
    int guard; /* the slot of its predicate, or -1 */
    bool is_negated;
    uint8_t bytes; /* of the result, or of one element in memory */
    uint8_t outputs[4], output_count;
    uint8_t inputs[5], input_count; /* an address comes first */
    uint64_t offset;                /* added to the address; for a branch, the instruction to go to */
};

struct ptx_kernel {
    size_t parameter_size;
    struct ptx_instruction code[PTX_MAX_INSTRUCTIONS];
    size_t length;
    uint64_t values[PTX_MAX_SLOTS]; /* of the constants */
    bool is_constant[PTX_MAX_SLOTS];
};

/* Parses the entry `name` of a module. It must have one parameter, an array of bytes. */
bool ptx_parse(const char *module, const char *name, struct ptx_kernel *kernel, char error[PTX_MAX_ERROR]);

struct ptx_launch {
    unsigned blocks, threads;
    const void *parameter;
    /* Returns the CPU's pointer to global memory, or NULL if the kernel may not touch those bytes. */
    char *(*resolve)(void *argument, uint64_t address, size_t size);
    void *argument;
    uint64_t steps_left;   /* a launch that uses them up is taken to be endless */
    uint64_t stored_bytes; /* counted as it runs */
};

/* It fails at a misaligned or forbidden access, a division by zero, or a read of a register that was never written. */
bool ptx_run(const struct ptx_kernel *kernel, struct ptx_launch *launch, char error[PTX_MAX_ERROR]);

#endif
