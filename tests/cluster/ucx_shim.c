/* The btl calls UCX through a table that it fills with dlsym, where no preloaded library can step in. This edits that.
 */
#include "ucx_shim.h"

#include "verify/harness.h"

#include <dlfcn.h>
#include <link.h>

struct edit {
    void *real, *replacement;
    unsigned count;
};

__attribute__((no_sanitize("address", "thread"))) static void edit_words(void **words, size_t count, struct edit *edit)
{
    for (size_t i = 0; i < count; i++) {
        if (words[i] == edit->real) {
            words[i] = edit->replacement;
            edit->count++;
        }
    }
}

static int edit_plugin(struct dl_phdr_info *object, size_t size, void *edit)
{
    (void)size;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
        if (strstr(object->dlpi_name, "mcax_btl_ucx") && segment->p_type == PT_LOAD && (segment->p_flags & PF_W))
            edit_words((void **)(object->dlpi_addr + segment->p_vaddr), segment->p_memsz / sizeof(void *), edit);
    return 0;
}

void *shim_ucx_call(const char *name, void *replacement)
{
    void *libucp = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
    EXPECT(libucp != NULL);
    struct edit edit = {dlsym(libucp, name), .replacement = replacement};
    EXPECT(edit.real != NULL);
    dl_iterate_phdr(edit_plugin, &edit);
    EXPECT_EQUAL(1, edit.count);
    return edit.real;
}
