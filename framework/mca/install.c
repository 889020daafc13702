/* Finds the folders of the parameter files and the plugins, from the path of libmcax. */
#include "mca/install.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#ifndef MCAX_LIB_TO_ETC
#define MCAX_LIB_TO_ETC "../etc"
#endif

/* Constant once the library is loaded. */
static char library_folder[PATH_MAX];
static int library_folder_error;

/* Runs at load time, because the loader may have used a relative path, which a later chdir would invalidate. */
__attribute__((constructor)) static void find_library_folder(void)
{
    Dl_info library;
    if (!dladdr(library_folder, &library))
        library_folder_error = ENOENT;
    else if (!realpath(library.dli_fname, library_folder))
        library_folder_error = errno;
    else
        *strrchr(library_folder, '/') = '\0';
}

mcax_status_t install_locate(struct arena *arena, struct install *install)
{
    if (library_folder_error) {
        errno = library_folder_error;
        return mcax_fail_errno(
            "cannot find the folder of libmcax, which is needed to find its plugins and parameter files");
    }

    /* realpath has left no symbolic link in the path, so each "../" simply removes its last component. */
    const char *rest = MCAX_LIB_TO_ETC, *end = strchr(library_folder, '\0');
    for (; strncmp(rest, "../", 3) == 0 && end > library_folder; rest += 3)
        end = memrchr(library_folder, '/', (size_t)(end - library_folder));

    install->etc = arena_printf(arena, "%.*s/%s", (int)(end - library_folder), library_folder, rest);
    install->plugins = arena_printf(arena, "%s/mcax", library_folder);
    return arena_status(arena);
}
