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
             "\tcount\theap_bytes_each\tvariant\tratio\tresident_growth_bytes");
    } else {
        printf("mcax %s, two processes on ", mcax_version());
        if (bench->remote_command)
            printf("this machine and that of `%s`\n\n", bench->remote_command);
        else if (bench->is_launched)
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

/* Prints what only some rows have, after the table's last column. */
static void print_remarks(const struct bench_case *self)
{
    if (self->variant)
        printf("  %s", self->variant);
    if (self->count > 0)
        printf("%samong %zu", self->variant ? " " : "  ", self->count);
    if (self->count > 0 && self->heap_bytes_each > 0)
        printf(", of %zu B each", self->heap_bytes_each);
    if (self->ratio > 0)
        printf(", %.2f x %s", self->ratio, self->ratio_to);
    if (self->resident_growth > 0)
        printf(", resident memory grew by %s", tool_size_text((double)self->resident_growth).text);
}

void report_row(const struct bench *bench, const struct bench_case *self, const char *path,
                double seconds_per_operation)
{
    const char *memory = buffer_kind_name(self->memory);
    double microseconds = seconds_per_operation * 1e6;
    double rate = 1 / seconds_per_operation;
    double bandwidth = rate * (double)self->size;

    if (bench->is_tsv) {
        printf("%s\t%s\t%s\t%zu\t%u\t%s\t%.4f\t%.1f\t%.0f\t%zu\t%zu\t%s\t%.4g\t%zu", bench->group, self->operation,
               memory, self->size, self->threads, path, microseconds, rate, bandwidth, self->count,
               self->heap_bytes_each, self->variant ? self->variant : "-", self->ratio, self->resident_growth);
    } else {
        printf("%-9s  %-9s  %-10s  %7s  %7u  %-15s  %10.3f  %10.0f  %10s/s", bench->group, self->operation, memory,
               tool_size_text((double)self->size).text, self->threads, path, microseconds, rate,
               tool_size_text(bandwidth).text);
        print_remarks(self);
    }
    putchar('\n');
    flush_output();
}

void report_beside_socket(const struct bench *bench, struct bench_case self, const char *transport, double mcax_seconds,
                          double socket_seconds)
{
    const struct bench_case socket = {
        .operation = "socket", .variant = self.variant, .size = self.size, .count = self.count, .threads = 1};
    self.operation = "send";
    self.threads = 1;
    self.ratio = mcax_seconds / socket_seconds;
    self.ratio_to = socket.operation;
    report_row(bench, &self, transport, mcax_seconds);
    report_row(bench, &socket, "kernel", socket_seconds);
}
