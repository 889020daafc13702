/* The steps that the cases of this folder share. */
#ifndef NAMES_H
#define NAMES_H

#include "../cluster/cluster.h"

#define SECRET "uQ3mZ0x9T7vB2kLw8RfYc1Hs5NdJ6pAe"

/* It is returned by value, so that it can be used as an argument. */
struct text {
    char text[1000];
};
struct text text_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The path of a new file with these contents, which lasts as long as this process. */
struct text file_with(const void *contents, size_t size);
/* Opens side->mcax with a secret_file that holds `secret`, or with none if that is NULL. `setting` may be NULL. */
void open_with_secret(struct side *side, const char *secret, const char *setting);
/* The same for a further context in this process. The case must close it. */
struct side new_side(const char *secret, const char *setting);

/* "127.0.0.1:PORT" for that side's context, and then `rest`. */
struct text loopback_name(const struct side *side, const char *rest);

/* Registers a new buffer with the pattern `seed`, and names it. */
mcax_region_t *name_new_region(const struct side *side, const char *name, size_t size, uint64_t seed);
void expect_contents(const struct side *side, mcax_remote_t *remote, uint64_t seed);
/* Attaches `name`, checks all of its bytes, and detaches it. */
void expect_region(const struct side *side, const char *name, uint64_t seed);

/* Checks a call's status, and that its error message has `words` in it but not the secret. */
#define EXPECT_FAILURE(status, words, call) (EXPECT_STATUS(status, call), expect_words(PLACE_AT(__LINE__), words))
void expect_words(const char *place, const char *words);

/* Blocking calls whose outputs are of no interest. */
mcax_status_t try_connect(const struct side *side, const char *name);
mcax_status_t try_attach(const struct side *side, const char *name);

#endif
