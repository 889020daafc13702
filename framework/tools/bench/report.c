/* The benchmark's output: one row for each case, as a table or as TSV. */
#include "../tool.h"
#include "bench.h"

#include <stdio.h>

/* Each row is flushed, so that a long run shows its progress, and stops once its output cannot be written. */
static void flush_output(void)
{
    if (fflush(stdout) != 0)
        bench_abort("cannot write to standard output: %m");
}

void report_heading(const struct bench *bench)
{
    if (bench->is_tsv) {
        puts("group\toperation\tmemory\tbytes\tthreads\tpath\tmicroseconds\toperations_per_second\tbytes_per_second"
             "\tcount\theap_bytes_each");
    } else {
        printf("mcax %s, two processes on ", mcax_version());
        if (bench->is_launched)
            printf("the launcher's two ranks\n\n");
        else if (bench->core_count > 1)
            printf("cores %d and %d\n\n", bench->cores[0], bench->cores[bench->core_count - 1]);
        else
            printf("core %d alone\n\n", bench->cores[0]);
        printf("%-9s  %-9s  %-10s  %7s  %7s  %-15s  %10s  %10s  %12s\n", "group", "operation", "memory", "size",
               "threads", "path", "us each", "per second", "bandwidth");
    }
    flush_output();
}

void report_row(const struct bench *bench, const struct bench_case *self, const char *path,
                double seconds_per_operation)
{
    const char *memory = buffer_kind_name(self->memory);
    double microseconds = seconds_per_operation * 1e6;
    double rate = 1 / seconds_per_operation;
    double bandwidth = rate * (double)self->size;

    char suffix[64] = "";
    if (self->count > 0)
        snprintf(suffix, sizeof suffix, self->heap_bytes_each ? "  among %zu, of %zu B each" : "  among %zu",
                 self->count, self->heap_bytes_each);
    if (bench->is_tsv)
        printf("%s\t%s\t%s\t%zu\t%u\t%s\t%.4f\t%.1f\t%.0f\t%zu\t%zu\n", bench->group, self->operation, memory,
               self->size, self->threads, path, microseconds, rate, bandwidth, self->count, self->heap_bytes_each);
    else
        printf("%-9s  %-9s  %-10s  %7s  %7u  %-15s  %10.3f  %10.0f  %10s/s%s\n", bench->group, self->operation, memory,
               tool_size_text((double)self->size).text, self->threads, path, microseconds, rate,
               tool_size_text(bandwidth).text, suffix);
    flush_output();
}
