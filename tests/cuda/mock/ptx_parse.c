/* Turns the text of a kernel into instructions, and checks the width of every operand. */
#include "ptx.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/*
 * Each letter of `operands` is one operand: p is a predicate, w has 32 bits, and d 64. 2 and 4 are vectors of w. m is
 * an address in brackets, and l a label. An upper-case letter is written, as are the vectors of a load.
 */
static const struct opcode {
    const char *name, *operands;
    enum ptx_operation operation;
    uint8_t bytes;
} opcodes[] = {
    {"mov.u32", "Ww", PTX_MOV, 4},
    {"mov.u64", "Dd", PTX_MOV, 8},
    {"cvt.u64.u32", "Dw", PTX_MOV, 8},
    {"add.u32", "Www", PTX_ADD, 4},
    {"add.u64", "Ddd", PTX_ADD, 8},
    {"sub.u32", "Www", PTX_SUB, 4},
    {"sub.u64", "Ddd", PTX_SUB, 8},
    {"neg.s64", "Dd", PTX_NEG, 8},
    {"mul.lo.u32", "Www", PTX_MUL, 4},
    {"mad.lo.u32", "Wwww", PTX_MAD, 4},
    {"mad.lo.u64", "Dddd", PTX_MAD, 8},
    {"mad.wide.u32", "Dwwd", PTX_MAD, 8},
    {"div.u32", "Www", PTX_DIV, 4},
    {"rem.u32", "Www", PTX_REM, 4},
    {"min.u64", "Ddd", PTX_MIN, 8},
    {"and.b32", "Www", PTX_AND, 4},
    {"and.b64", "Ddd", PTX_AND, 8},
    {"or.b64", "Ddd", PTX_OR, 8},
    {"xor.b64", "Ddd", PTX_XOR, 8},
    {"shr.u32", "Www", PTX_SHR, 4},
    {"setp.eq.u32", "Pww", PTX_IS_EQUAL, 4},
    {"setp.eq.u64", "Pdd", PTX_IS_EQUAL, 4},
    {"setp.ge.u32", "Pww", PTX_IS_AT_LEAST, 4},
    {"setp.ge.u64", "Pdd", PTX_IS_AT_LEAST, 4},
    {"ld.param.u32", "Wm", PTX_LOAD_PARAMETER, 4},
    {"ld.param.u64", "Dm", PTX_LOAD_PARAMETER, 8},
    {"ld.global.u8", "Wm", PTX_LOAD, 1},
    {"ld.global.u16", "Wm", PTX_LOAD, 2},
    {"ld.global.u32", "Wm", PTX_LOAD, 4},
    {"ld.global.u64", "Dm", PTX_LOAD, 8},
    {"ld.global.v2.u32", "2m", PTX_LOAD, 4},
    {"ld.global.v4.u32", "4m", PTX_LOAD, 4},
    {"st.global.u8", "mw", PTX_STORE, 1},
    {"st.global.u16", "mw", PTX_STORE, 2},
    {"st.global.u32", "mw", PTX_STORE, 4},
    {"st.global.v2.u32", "m2", PTX_STORE, 4},
    {"st.global.v4.u32", "m4", PTX_STORE, 4},
    {"bra", "l", PTX_BRANCH, 0},
    {"ret", "", PTX_RETURN, 0},
    {0},
};

enum { MAX_NAME = 32 };

struct parser {
    const char *at;
    unsigned line;
    char token[MAX_NAME]; /* the next one: a word, or one other character. Empty at the end, and after an error */
    char *error;
    struct ptx_kernel *kernel;

    struct slot {
        char name[MAX_NAME], width;
    } slots[PTX_MAX_SLOTS];
    size_t slot_count;
    char labels[PTX_MAX_INSTRUCTIONS][MAX_NAME], targets[PTX_MAX_INSTRUCTIONS][MAX_NAME]; /* by instruction */
};

/* ---- Tokens ---- */

/* Only the first error is kept. No token follows it, so every loop ends. */
static void reject(struct parser *parser, const char *what)
{
    if (!*parser->error)
        snprintf(parser->error, PTX_MAX_ERROR, "line %u: %s at '%s'", parser->line, what, parser->token);
    parser->at = "";
    *parser->token = '\0';
}

static void next_token(struct parser *parser)
{
    for (; isspace((unsigned char)*parser->at) || strncmp(parser->at, "//", 2) == 0;
         parser->line += *parser->at++ == '\n')
        if (*parser->at == '/')
            parser->at += strcspn(parser->at, "\n") - 1;
    size_t length = 0;
    while (isalnum((unsigned char)parser->at[length]) || (parser->at[length] && strchr("%._", parser->at[length])))
        length++;
    length += length == 0 && *parser->at;
    snprintf(parser->token, MAX_NAME, "%.*s", (int)length, parser->at);
    parser->at += length;
    if (length >= MAX_NAME)
        reject(parser, "too long a word");
}

static bool accept_token(struct parser *parser, const char *token)
{
    const bool is_there = strcmp(parser->token, token) == 0;
    if (is_there)
        next_token(parser);
    return is_there;
}

static void expect_token(struct parser *parser, const char *token)
{
    if (!accept_token(parser, token))
        reject(parser, "unknown syntax");
}

static void take_name(struct parser *parser, char name[MAX_NAME])
{
    memcpy(name, parser->token, MAX_NAME);
    next_token(parser);
}

static uint64_t take_number(struct parser *parser)
{
    char *end;
    const uint64_t number = strtoull(parser->token, &end, 0);
    if (*end || end == parser->token)
        reject(parser, "expected a number");
    next_token(parser);
    return number;
}

/* ---- Operands ---- */

static uint8_t add_slot(struct parser *parser, const char *name, char width)
{
    if (parser->slot_count == PTX_MAX_SLOTS) {
        reject(parser, "too many registers and constants");
        return 0;
    }
    struct slot *slot = &parser->slots[parser->slot_count];
    snprintf(slot->name, MAX_NAME, "%.31s", name);
    slot->width = width;
    return (uint8_t)parser->slot_count++;
}

static uint8_t add_constant(struct parser *parser, const char *name, char width, uint64_t value)
{
    const uint8_t slot = add_slot(parser, name, width);
    parser->kernel->values[slot] = width == 'w' ? (uint32_t)value : value;
    parser->kernel->is_constant[slot] = true;
    return slot;
}

static uint8_t take_slot(struct parser *parser, char width, bool is_written)
{
    if (isdigit((unsigned char)*parser->token) && !is_written && width != 'p')
        return add_constant(parser, "", width, take_number(parser));
    size_t slot = is_written ? PTX_SPECIAL_SLOTS : 0;
    while (slot < parser->slot_count && strcmp(parser->slots[slot].name, parser->token) != 0)
        slot++;
    if (slot == parser->slot_count || parser->slots[slot].width != width ||
        (is_written && parser->kernel->is_constant[slot])) {
        reject(parser, "expected a declared register of the instruction's width");
        return 0;
    }
    next_token(parser);
    return (uint8_t)slot;
}

static void add_operand(struct parser *parser, struct ptx_instruction *instruction, char width, bool is_written)
{
    const uint8_t slot = take_slot(parser, width, is_written);
    if (is_written)
        instruction->outputs[instruction->output_count++] = slot;
    else
        instruction->inputs[instruction->input_count++] = slot;
}

static void parse_operand(struct parser *parser, struct ptx_instruction *instruction, char kind)
{
    if (kind == 'l') {
        take_name(parser, parser->targets[parser->kernel->length]);
    } else if (kind == 'm') {
        expect_token(parser, "[");
        add_operand(parser, instruction, 'd', false);
        instruction->offset = accept_token(parser, "+") ? take_number(parser) : 0;
        expect_token(parser, "]");
    } else if (isdigit((unsigned char)kind)) {
        for (int i = 0; i < kind - '0'; i++) {
            expect_token(parser, i == 0 ? "{" : ",");
            add_operand(parser, instruction, 'w', instruction->operation == PTX_LOAD);
        }
        expect_token(parser, "}");
    } else {
        add_operand(parser, instruction, (char)tolower((unsigned char)kind), isupper((unsigned char)kind));
    }
}

/* ---- Statements ---- */

static void parse_registers(struct parser *parser)
{
    const char *width = accept_token(parser, ".pred") ? "p" : accept_token(parser, ".u32") ? "w" : "d";
    if (*width == 'd')
        expect_token(parser, ".u64");
    do {
        char name[MAX_NAME], numbered[2 * MAX_NAME];
        take_name(parser, name);
        if (!accept_token(parser, "<")) {
            add_slot(parser, name, *width);
            continue;
        }
        for (uint64_t i = 0, count = take_number(parser); i < count && !*parser->error; i++) {
            snprintf(numbered, sizeof numbered, "%s%u", name, (unsigned)i);
            add_slot(parser, numbered, *width);
        }
        expect_token(parser, ">");
    } while (accept_token(parser, ","));
    expect_token(parser, ";");
}

static void parse_instruction(struct parser *parser)
{
    struct ptx_instruction instruction = {.line = parser->line, .guard = -1};
    if (accept_token(parser, "@")) {
        instruction.is_negated = accept_token(parser, "!");
        instruction.guard = take_slot(parser, 'p', false);
    }
    const struct opcode *opcode = opcodes;
    while (opcode->name && !accept_token(parser, opcode->name))
        opcode++;
    if (!opcode->name) {
        reject(parser, "unknown instruction");
        return;
    }
    instruction.operation = opcode->operation;
    instruction.bytes = opcode->bytes;
    for (const char *kind = opcode->operands; *kind; kind++) {
        if (kind > opcode->operands)
            expect_token(parser, ",");
        parse_operand(parser, &instruction, *kind);
    }
    expect_token(parser, ";");
    parser->kernel->code[parser->kernel->length++] = instruction;
}

static void parse_statement(struct parser *parser)
{
    if (parser->kernel->length == PTX_MAX_INSTRUCTIONS) {
        reject(parser, "too many instructions");
    } else if (accept_token(parser, ".reg")) {
        parse_registers(parser);
    } else if (*parser->at == ':') {
        take_name(parser, parser->labels[parser->kernel->length]);
        expect_token(parser, ":");
    } else {
        parse_instruction(parser);
    }
}

/* The parameter's name is a constant: its address, which is 0, in the parameter space. */
static void parse_parameter(struct parser *parser)
{
    static const char *const opening[] = {"(", ".param", ".align", "8", ".b8", NULL};
    for (const char *const *token = opening; *token; token++)
        expect_token(parser, *token);
    add_constant(parser, parser->token, 'd', 0);
    next_token(parser);
    expect_token(parser, "[");
    parser->kernel->parameter_size = take_number(parser);
    expect_token(parser, "]");
    expect_token(parser, ")");
}

static void resolve_branches(struct parser *parser)
{
    struct ptx_kernel *kernel = parser->kernel;
    for (size_t i = 0; i < kernel->length; i++) {
        struct ptx_instruction *branch = &kernel->code[i];
        if (branch->operation != PTX_BRANCH)
            continue;
        while (branch->offset < kernel->length && strcmp(parser->labels[branch->offset], parser->targets[i]) != 0)
            branch->offset++;
        parser->line = branch->line;
        if (branch->offset == kernel->length)
            reject(parser, "a branch to an unknown label");
    }
}

bool ptx_parse(const char *module, const char *name, struct ptx_kernel *kernel, char error[PTX_MAX_ERROR])
{
    struct parser parser = {.at = module,
                            .line = 1,
                            .error = error,
                            .kernel = memset(kernel, 0, sizeof *kernel),
                            .slots = {{"%tid.x", 'w'}, {"%ntid.x", 'w'}, {"%ctaid.x", 'w'}, {"%nctaid.x", 'w'}},
                            .slot_count = PTX_SPECIAL_SLOTS};
    *error = '\0';
    do
        next_token(&parser);
    while (*parser.token && !(accept_token(&parser, ".entry") && accept_token(&parser, name)));
    parse_parameter(&parser);
    expect_token(&parser, "{");
    while (*parser.token && strcmp(parser.token, "}") != 0)
        parse_statement(&parser);
    expect_token(&parser, "}");
    resolve_branches(&parser);
    return !*error;
}
