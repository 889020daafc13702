/*
 * Measures variants of one operation side by side. Each round takes one sample of each variant, in an order that
 * rotates and reverses, so that noise and order affect all alike.
 */
#include "bench.h"

#include <stdlib.h>

void bench_take_turns(size_t variants, size_t rounds, double (*sample)(void *arg, size_t variant), void *arg,
                      double *medians)
{
    double *seconds = bench_calloc(variants * rounds, sizeof *seconds);

    /* The first samples pay for page faults and mappings. */
    for (size_t variant = 0; variant < variants; variant++)
        sample(arg, variant);
    for (size_t round = 0; round < rounds; round++) {
        for (size_t i = 0; i < variants; i++) {
            size_t variant = (round / 2 + (round % 2 == 0 ? i : variants - i)) % variants;
            seconds[variant * rounds + round] = sample(arg, variant);
        }
    }
    for (size_t variant = 0; variant < variants; variant++)
        medians[variant] = bench_median(seconds + variant * rounds, rounds);
    free(seconds);
}
