/* Loads libmcax with dlopen and RTLD_LOCAL, as a language binding does, and prints each selected component's file. */
#include <dlfcn.h>
#include <err.h>
#include <mcax.h>
#include <stdio.h>

static void *library;

static void *find_symbol(const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        errx(1, "%s", dlerror());
    return function;
}

#define CALL(function, ...) ((__typeof__(function) *)find_symbol(#function))(__VA_ARGS__)

int main(int argc, char **argv)
{
    mcax_t *mcax;
    const mcax_component_info_t *component;

    if (argc != 2)
        errx(2, "usage: binding LIBRARY");
    library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (!library)
        errx(1, "%s", dlerror());
    if (CALL(mcax_open, NULL, &mcax) != MCAX_OK)
        errx(1, "%s", CALL(mcax_last_error));
    for (size_t i = 0; (component = CALL(mcax_component_info, mcax, i)); i++)
        if (!component->unused_because)
            puts(component->file);
    if (CALL(mcax_close, mcax, MCAX_FOREVER) != MCAX_OK)
        errx(1, "%s", CALL(mcax_last_error));
    return dlclose(library);
}
