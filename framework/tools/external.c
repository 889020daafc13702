/* `mcax verify` and `mcax nixl`. Each executes a separate program that is installed in the same folder as this one. */
#include "tool.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SIBLING_PATH_SIZE = PATH_MAX + sizeof "mcax-verify" };

static int find_sibling(const char *name, char path[static SIBLING_PATH_SIZE])
{
    if (!realpath("/proc/self/exe", path))
        return tool_fail("cannot find this program's folder: %m");
    memcpy(strrchr(path, '/') + 1, name, strlen(name) + 1);
    return TOOL_OK;
}

/*
 * mcax-verify starts many processes, so the settings are passed as MCAX_* environment variables, which they all
 * inherit.
 */
int verify_main(int argc, char **argv, const char *const *settings)
{
    (void)argc;
    char path[SIBLING_PATH_SIZE], *variable;
    for (; *settings; settings++) {
        if (asprintf(&variable, "MCAX_%s", *settings) < 0)
            return tool_fail("out of memory");
        /* upper case, to replace a variable that the user has set */
        for (char *letter = variable; *letter != '='; letter++)
            *letter = (char)toupper((unsigned char)*letter);
        putenv(variable);
    }
    int result = find_sibling("mcax-verify", path);
    if (result != TOOL_OK)
        return result;
    execv(path, argv);
    return tool_fail("cannot run %s: %m", path);
}

/*
 * The NIXL launcher is a Python script. It takes the settings as options, since --env has to print them. `python -m
 * mcax` names its own interpreter in NIXL_MCAX_PYTHON; the variable is removed here, so that the launched program does
 * not inherit it.
 */
int nixl_main(int argc, char **argv, const char *const *settings)
{
    char script[SIBLING_PATH_SIZE], python[PATH_MAX];
    int result = find_sibling("mcax-nixl", script);
    if (result != TOOL_OK)
        return result;
    if (access(script, R_OK) < 0)
        return tool_fail("cannot read %s: %m; install the package mcax-nixl, or build mcax with a C++ compiler",
                         script);
    const char *chosen = getenv("NIXL_MCAX_PYTHON");
    snprintf(python, sizeof python, "%s", chosen && *chosen ? chosen : "python3");
    unsetenv("NIXL_MCAX_PYTHON");

    size_t setting_count = 0;
    while (settings[setting_count])
        setting_count++;
    char *words[2 + 3 * setting_count + (size_t)argc], **word = words;
    *word++ = python;
    *word++ = script;
    for (; *settings; settings++) {
        char *equals = strchr(*settings, '=');
        *word++ = "--mca";
        *word++ = strndupa(*settings, (size_t)(equals - *settings));
        *word++ = equals + 1;
    }
    memcpy(word, argv + 1, (size_t)argc * sizeof *argv); /* with the NULL at the end */
    execvp(python, words);
    return tool_fail("cannot run %s: %m; the launcher needs Python 3.10 or later", python);
}
