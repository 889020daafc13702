/*
 * The mock driver's modules and kernels. It knows two kernels by name: mcax's gather and the probe's spin. A small
 * launch of gather runs in the PTX interpreter. A large one would take too long there, so a plain loop over the same
 * tables stands in for it. As on a GPU, the tables are read only when the launch runs. A GPU could run it at any moment
 * after cuLaunchKernel, so it faults if they have changed since.
 */
#include "mock.h"
#include "ptx.h"

#include "../../../components/cuda/gather_abi.h"

#include <stdio.h>
#include <sys/param.h>

/* Launches up to both limits are always interpreted. */
enum { FEW_PIECES = 32, FEW_BYTES = 16 << 10 };

enum { INTERPRETED, ENTRIES, BLOCKS, LONGEST_PIECE, COUNTERS };

static uint64_t counters[COUNTERS];

const uint64_t *kernel_counter(const char *name)
{
    static const char *const names[COUNTERS] = {"interpreted", "kernel_entries", "kernel_blocks",
                                                "kernel_longest_piece"};
    for (size_t i = 0; i < COUNTERS; i++)
        if (strcmp(names[i], name) == 0)
            return &counters[i];
    return NULL;
}

/* ---- Modules ---- */

struct CUmod_st {
    CUcontext context;
    char *text;
    struct CUfunc_st {
        unsigned long long context_id;
        const struct ptx_kernel *code; /* NULL for spin */
    } gather, spin;
    struct ptx_kernel gather_code;
    struct CUmod_st *next;
};

/* A context that has faulted or was reset cannot unload its modules. This list keeps them from counting as leaks. */
static CUmodule modules;

/* Returns a copy of the text, with the edit of CUDA_DOUBLE_PTX_EDIT. */
static char *edit_text(const char *text)
{
    const char *edit = getenv("CUDA_DOUBLE_PTX_EDIT"), *bar = edit ? strchr(edit, '|') : NULL;
    if (!bar)
        return strdup(text);
    const char *found = memmem(text, strlen(text), edit, (size_t)(bar - edit));
    char *edited;
    if (!found || asprintf(&edited, "%.*s%s%s", (int)(found - text), text, bar + 1, found + (bar - edit)) < 0)
        abort();
    return edited;
}

CUresult cuModuleLoadData(CUmodule *loaded, const void *image)
{
    CALL(NEEDS_CONTEXT | WAITS);
    REQUIRE(!env_number("CUDA_DISABLE_PTX_JIT", 0), JIT_COMPILATION_DISABLED);
    REQUIRE(strstr(image, ".version "), INVALID_PTX);
    CUmodule module = new_object(sizeof *module);
    char error[PTX_MAX_ERROR];
    module->text = edit_text(image);
    if (strstr(module->text, ".entry gather(") && !ptx_parse(module->text, "gather", &module->gather_code, error)) {
        free(module->text);
        free(module);
        return report_violation(CUDA_ERROR_INVALID_PTX, error);
    }
    module->context = current_context();
    module->gather = (struct CUfunc_st){module->context->id, &module->gather_code};
    module->spin = (struct CUfunc_st){module->context->id, NULL};
    module->context->objects++;
    LL_PREPEND(modules, module);
    *loaded = module;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
    CALL(NEEDS_CONTEXT | WAITS | RELEASES);
    module->context->objects--;
    LL_DELETE(modules, module);
    free(module->text);
    free(module);
    return release_result();
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    CALL(NEEDS_CONTEXT);
    char entry[96];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    REQUIRE(strstr(module->text, entry), NOT_FOUND);
    *function = strcmp(name, "gather") == 0 ? &module->gather : strcmp(name, "spin") == 0 ? &module->spin : NULL;
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

/* ---- A kernel's view of memory ---- */

enum { ALIAS_SHIFT = 56 };

/* An alias is the host address with a top byte that differs from one registration to the next. */
CUdeviceptr kernel_address_of(CUdeviceptr address)
{
    const struct allocation *memory = allocation_at(address);
    const bool has_alias = memory && memory->kind == REGISTERED && env_number("CUDA_DOUBLE_HOST_ALIAS", 0);
    return has_alias ? address | (memory->id % 255 + 1) << ALIAS_SHIFT : address;
}

static CUdeviceptr without_alias(CUdeviceptr address)
{
    return address & ((1ULL << ALIAS_SHIFT) - 1);
}

static bool may_touch(CUcontext context, CUdeviceptr address)
{
    return context_may_access(context, without_alias(address)) && kernel_address_of(without_alias(address)) == address;
}

static char *resolve_for_kernel(void *context, uint64_t address, size_t size)
{
    size_t mapped = size;
    char *bytes = may_touch(context, address) ? resolve_address(without_alias(address), &mapped) : NULL;
    return mapped == size ? bytes : NULL;
}

/* ---- The gather kernel ---- */

struct gather_run {
    struct gather_launch parameter;
    unsigned blocks, threads;
    CUcontext context;
    const struct ptx_kernel *code;
    uint64_t checksum; /* of the tables, when it was launched */
};

/* A launch's tables, and what they add up to. */
struct tables {
    const struct gather_row *rows;
    const struct gather_base *bases;
    size_t row_count;
    uint64_t repeats, bytes;
};

/* Returns false if the parameter contradicts itself, or a table is out of the kernel's reach. */
static bool find_tables(const struct gather_run *run, struct tables *tables)
{
    const struct gather_launch *launch = &run->parameter;
    *tables = (struct tables){.repeats = launch->base_count};
    for (size_t i = 0; i < MIN(launch->stride_count, GATHER_MAX_STRIDES); i++)
        tables->repeats *= launch->strides[i].count;
    if (launch->stride_count > GATHER_MAX_STRIDES || tables->repeats == 0 || launch->pieces % tables->repeats != 0)
        return false;
    tables->row_count = launch->pieces / tables->repeats;
    tables->rows = (void *)resolve_for_kernel(run->context, launch->rows, tables->row_count * sizeof *tables->rows);
    tables->bases = (void *)resolve_for_kernel(run->context, launch->bases, launch->base_count * sizeof *tables->bases);
    for (size_t i = 0; tables->rows && i < tables->row_count; i++)
        tables->bytes += tables->rows[i].size * tables->repeats;
    return tables->rows && tables->bases;
}

static uint64_t mix(uint64_t sum, uint64_t word)
{
    return (sum ^ sum >> 32 ^ word) * 0x9e3779b97f4a7c15;
}

static uint64_t checksum_of(const struct gather_launch *launch, const struct tables *tables)
{
    uint64_t sum = 0;
    for (const struct gather_base *base = tables->bases; base < tables->bases + launch->base_count; base++)
        sum = mix(mix(sum, base->from), base->to);
    for (const struct gather_row *row = tables->rows; row < tables->rows + tables->row_count; row++)
        sum = mix(mix(mix(sum, row->from), row->to), row->size);
    return sum;
}

static struct span piece_at(const struct gather_launch *launch, const struct tables *tables, uint32_t number)
{
    struct span piece = {0};
    for (const struct gather_stride *stride = launch->strides; stride < launch->strides + launch->stride_count;
         number /= stride++->count) {
        piece.from += number % stride->count * stride->from;
        piece.to += number % stride->count * stride->to;
    }
    const struct gather_base base = tables->bases[number % launch->base_count];
    const struct gather_row row = tables->rows[number / launch->base_count];
    return (struct span){piece.from + base.from + row.from, piece.to + base.to + row.to, row.size};
}

/* A read past a piece's end faults only at the end of an allocation, so the bytes that a launch touches are counted. */
struct accesses {
    const struct gather_run *run;
    const struct tables *tables;
    uint64_t bytes; /* loaded or stored, outside the tables */
};

static char *resolve_and_count(void *argument, uint64_t address, size_t size)
{
    struct accesses *accesses = argument;
    const struct gather_launch *launch = &accesses->run->parameter;
    if (!overlaps(launch->rows, accesses->tables->row_count * sizeof(struct gather_row), address, size) &&
        !overlaps(launch->bases, launch->base_count * sizeof(struct gather_base), address, size))
        accesses->bytes += size;
    return resolve_for_kernel(accesses->run->context, address, size);
}

static bool interpret(const struct gather_run *run, const struct tables *tables)
{
    const uint64_t threads = (uint64_t)run->blocks * run->threads + (uint64_t)run->parameter.pieces * GATHER_WARP;
    struct accesses accesses = {run, tables, .bytes = 0};
    struct ptx_launch launch = {run->blocks,       run->threads, &run->parameter,
                                resolve_and_count, &accesses,    .steps_left = 400 * threads + 40 * tables->bytes};
    char error[PTX_MAX_ERROR] = "the gather kernel did not load and store each byte exactly once";
    counters[INTERPRETED]++;
    if (ptx_run(run->code, &launch, error) && launch.stored_bytes == tables->bytes &&
        accesses.bytes == 2 * tables->bytes)
        return true;
    report_violation(CUDA_ERROR_ILLEGAL_ADDRESS, error);
    return false;
}

bool kernel_run(const struct command *command)
{
    const struct gather_run *run = command->owned;
    const struct gather_launch *launch = &run->parameter;
    struct tables tables;
    if (!find_tables(run, &tables))
        return false;
    if (checksum_of(launch, &tables) != run->checksum) {
        report_violation(CUDA_ERROR_ILLEGAL_ADDRESS, "the gather kernel's tables have changed since its launch");
        return false;
    }
    const bool is_interpreted =
        (launch->pieces <= FEW_PIECES && tables.bytes <= FEW_BYTES) || env_number("CUDA_DOUBLE_INTERPRET", 0);
    counters[ENTRIES] = tables.row_count + launch->base_count;
    counters[BLOCKS] = run->blocks;
    counters[LONGEST_PIECE] = 0;
    for (uint32_t i = launch->pieces; i-- > 0;) {
        struct span piece = piece_at(launch, &tables, i);
        if (!may_touch(run->context, piece.from) || !may_touch(run->context, piece.to))
            return false;
        piece = (struct span){without_alias(piece.from), without_alias(piece.to), piece.size};
        counters[LONGEST_PIECE] = MAX(counters[LONGEST_PIECE], piece.size);
        if (is_interpreted)
            count_copy(run->context, piece.from, piece.to, piece.size);
        else if (!copy_run(run->context, &(struct command){COPY, &piece, .count = 1}))
            return false;
    }
    return !is_interpreted || interpret(run, &tables);
}

bool kernel_accesses(const struct command *command, CUdeviceptr address, size_t size)
{
    const struct gather_run *run = command->owned;
    struct tables tables;
    if (!find_tables(run, &tables))
        return false;
    bool is_accessed = overlaps(run->parameter.rows, tables.row_count * sizeof *tables.rows, address, size);
    for (uint32_t i = 0; i < run->parameter.pieces && !is_accessed; i++) {
        const struct span piece = piece_at(&run->parameter, &tables, i);
        is_accessed = overlaps(without_alias(piece.from), piece.size, address, size) ||
                      overlaps(without_alias(piece.to), piece.size, address, size);
    }
    return is_accessed;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra)
{
    (void)shared_bytes, (void)extra;
    CALL_ON(stream);
    REQUIRE(current_context() == stream->context && function->context_id == stream->context_id, INVALID_HANDLE);
    REQUIRE(grid_x > 0 && grid_x <= INT32_MAX && grid_y == 1 && grid_z == 1 && block_x > 0 && block_x <= 1024 &&
                block_y == 1 && block_z == 1,
            INVALID_VALUE);
    if (!function->code) {
        stream_add(stream, (struct command){AWAIT_TIME, .value = now_ns() + *(const uint64_t *)arguments[0]});
        return CUDA_SUCCESS;
    }
    if (function->code->parameter_size != sizeof(struct gather_launch))
        return report_violation(CUDA_ERROR_INVALID_VALUE, "the gather kernel's parameter has the wrong size");

    struct gather_run *run = new_object(sizeof *run);
    *run = (struct gather_run){*(const struct gather_launch *)arguments[0], grid_x, block_x, stream->context,
                               .code = function->code};
    struct tables tables;
    if (find_tables(run, &tables)) {
        run->checksum = checksum_of(&run->parameter, &tables);
        hold_before_copy(stream, tables.bytes);
    }
    stream_add(stream, (struct command){GATHER, .owned = run});
    return CUDA_SUCCESS;
}
