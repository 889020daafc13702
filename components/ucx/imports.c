/* Edits a loaded library's tables, as elf(5) describes them. */
#include "imports.h"

#include <link.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct redirection {
    uintptr_t member;
    const struct import *replacements;
};

/* The code segment of each library that has been changed. A free entry starts at 0. */
enum { MAX_LIBRARIES = 8 };
static struct {
    atomic_uintptr_t start, size;
} redirected[MAX_LIBRARIES];

static void note_redirected(uintptr_t start, size_t size)
{
    for (size_t i = 0; i < MAX_LIBRARIES; i++) {
        uintptr_t found = 0;
        if (atomic_compare_exchange_strong(&redirected[i].start, &found, start) || found == start) {
            redirected[i].size = size;
            return;
        }
    }
}

bool is_in_redirected_library(const void *code)
{
    for (size_t i = 0; i < MAX_LIBRARIES; i++)
        if ((uintptr_t)code - redirected[i].start < redirected[i].size)
            return true;
    return false;
}

static const ElfW(Phdr) * find_segment(const struct dl_phdr_info *library, ElfW(Word) type)
{
    for (size_t i = 0; i < library->dlpi_phnum; i++)
        if (library->dlpi_phdr[i].p_type == type)
            return &library->dlpi_phdr[i];
    return NULL;
}

static void *at_offset(const struct dl_phdr_info *library, ElfW(Addr) offset)
{
    return (void *)(library->dlpi_addr + offset); /* NOLINT(performance-no-int-to-ptr): ELF gives numbers */
}

/* Returns the value of an entry of the dynamic section, or 0. */
static ElfW(Addr) dynamic_value(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
    const ElfW(Dyn) *entry = at_offset(library, find_segment(library, PT_DYNAMIC)->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* On most processors, the loader has already added the library's base to the addresses in the dynamic section. */
static const void *dynamic_table(const struct dl_phdr_info *library, ElfW(Sxword) tag)
{
    ElfW(Addr) address = dynamic_value(library, tag);
    return at_offset(library, address >= library->dlpi_addr ? address - library->dlpi_addr : address);
}

/* The loader makes the whole pages of the segment PT_GNU_RELRO read-only, once it has filled them in. */
static void write_slot(const struct dl_phdr_info *library, ElfW(Addr) offset, void *function)
{
    const ElfW(Phdr) *relro = find_segment(library, PT_GNU_RELRO);
    size_t page_size = (size_t)getpagesize(), page = offset / page_size;
    bool is_read_only =
        relro && page >= relro->p_vaddr / page_size && page < (relro->p_vaddr + relro->p_memsz) / page_size;
    if (is_read_only && mprotect(at_offset(library, page * page_size), page_size, PROT_READ | PROT_WRITE) < 0)
        return;
    __atomic_store_n((void **)at_offset(library, offset), function, __ATOMIC_RELEASE);
    if (is_read_only)
        mprotect(at_offset(library, page * page_size), page_size, PROT_READ);
}

static void redirect_relocations(const struct dl_phdr_info *library, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag,
                                 const struct import *replacements)
{
    const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    const ElfW(Rela) *relocations = dynamic_table(library, table_tag);
    size_t count = dynamic_value(library, size_tag) / sizeof *relocations;
    for (size_t i = 0; i < count; i++) {
        const char *name = names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name;
        for (const struct import *import = replacements; import->name; import++)
            if (strcmp(name, import->name) == 0)
                write_slot(library, relocations[i].r_offset, import->function);
    }
}

/* UCX runs only on 64-bit processors, all of which use relocations with addends. */
static int redirect_if_member(struct dl_phdr_info *library, size_t size, void *opaque)
{
    (void)size;
    const struct redirection *wanted = opaque;
    for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum;
         segment++) {
        if (segment->p_type == PT_LOAD && wanted->member - library->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
            note_redirected(library->dlpi_addr + segment->p_vaddr, segment->p_memsz);
            redirect_relocations(library, DT_JMPREL, DT_PLTRELSZ, wanted->replacements);
            redirect_relocations(library, DT_RELA, DT_RELASZ, wanted->replacements); /* if built with -fno-plt */
            return 1;
        }
    }
    return 0;
}

void redirect_imports(const void *member, const struct import *replacements)
{
    if (member)
        dl_iterate_phdr(redirect_if_member, &(struct redirection){(uintptr_t)member, replacements});
}
