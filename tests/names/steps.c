/* The steps of names.h. */
#include "names.h"

#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

struct text text_of(const char *format, ...)
{
    struct text made;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made.text, sizeof made.text, format, arguments);
    va_end(arguments);
    return made;
}

struct text file_with(const void *contents, size_t size)
{
    int fd = memfd_create("file", MFD_CLOEXEC);
    EXPECT_EQUAL(size, write(fd, contents, size));
    return text_of("/proc/self/fd/%d", fd);
}

void open_with_secret(struct side *side, const char *secret, const char *setting)
{
    const struct text file = text_of("secret_file=%s", secret ? file_with(secret, strlen(secret)).text : "");
    OK(mcax_open((const char *[]){file.text, setting, NULL}, &side->mcax));
    side->done = new_completion(side);
}

struct side new_side(const char *secret, const char *setting)
{
    struct side side = {.memory = &malloc_memory, .channel = -1};
    open_with_secret(&side, secret, setting);
    return side;
}

struct text loopback_name(const struct side *side, const char *rest)
{
    return text_of("127.0.0.1:%d%s", mcax_port(side->mcax), rest);
}

mcax_region_t *name_new_region(const struct side *side, const char *name, size_t size, uint64_t seed)
{
    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, buffer_new(side, size, seed)->data, size, MCAX_READ, &region));
    OK(mcax_region_name(region, name));
    return region;
}

void expect_contents(const struct side *side, mcax_remote_t *remote, uint64_t seed)
{
    struct buffer *copy = buffer_new(side, mcax_remote_size(remote), BLANK);
    OK(mcax_get(remote, 0, copy->data, copy->size, NULL));
    EXPECT(copy->size > 0 && has_pattern(copy, seed));
    buffer_free(copy);
}

void expect_region(const struct side *side, const char *name, uint64_t seed)
{
    mcax_remote_t *remote = NULL;
    set_failure_note("%s", name);
    OK(mcax_attach(side->mcax, name, &remote, NULL));
    expect_contents(side, remote, seed);
    mcax_detach(remote);
}

void expect_words(const char *place, const char *words)
{
    if (!strstr(mcax_last_error(), words) || strstr(mcax_last_error(), SECRET))
        fail_at(place, "expected \"%s\", and no secret, in: %s", words, mcax_last_error());
}

mcax_status_t try_connect(const struct side *side, const char *name)
{
    mcax_peer_t peer;
    return mcax_connect(side->mcax, name, &peer, NULL);
}

mcax_status_t try_attach(const struct side *side, const char *name)
{
    mcax_remote_t *remote;
    mcax_status_t status = mcax_attach(side->mcax, name, &remote, NULL);
    mcax_detach(remote);
    return status;
}
