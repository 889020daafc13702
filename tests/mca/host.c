/*
 * Usage: host LIBRARY [SETTING]...
 *
 * Loads libmcax with RTLD_LOCAL, as an interpreter would, and changes to another folder. It then opens a context and
 * prints its parameter files, components and parameters.
 */
#include <dlfcn.h>
#include <mcax.h>
#include <stdio.h>
#include <unistd.h>

#define CALL(function) ((__typeof__(function) *)dlsym(library, #function))

int main(int argc, char **argv)
{
    void *library = argc > 1 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
    if (!library || chdir("/") < 0) {
        fprintf(stderr, "cannot load the library: %s\n", dlerror());
        return 2;
    }

    mcax_t *mcax;
    if (CALL(mcax_open)((const char *const *)argv + 2, &mcax) != MCAX_OK) {
        puts(CALL(mcax_last_error)());
        return 1;
    }

    const char *file;
    for (size_t i = 0; (file = CALL(mcax_param_file)(mcax, i)); i++)
        printf("read %s\n", file);
    const mcax_component_info_t *component;
    for (size_t i = 0; (component = CALL(mcax_component_info)(mcax, i)); i++)
        printf("%s %s from %s\n", component->unused_because ? "skipped" : "selected", component->name, component->file);
    const mcax_param_info_t *param;
    for (size_t i = 0; (param = CALL(mcax_param_info)(mcax, i)); i++)
        printf("%s=%s from %s\n", param->name, param->value, param->source);
    return CALL(mcax_close)(mcax, MCAX_FOREVER) == MCAX_OK ? 0 : 1;
}
