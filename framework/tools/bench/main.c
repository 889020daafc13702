/* mcax bench: reads the options, and runs the chosen groups of cases. */
#include "../tool.h"
#include "bench.h"

#include <stdio.h>
#include <string.h>

static int print_help(void)
{
    puts("Usage: mcax bench [--gpu] [--quick] [--remote COMMAND] [--tsv] [GROUP]...\n"
         "Start a second process, measure transfers between the two, and check the data.\n\n"
         "  --gpu     Use GPU memory, and also time the driver's plain copies of the same bytes\n"
         "  --quick   Take a few seconds, with fewer sizes and shorter timings\n"
         "  --remote  Start the second process on another machine; COMMAND runs mcax there, as 'ssh HOST mcax' does\n"
         "  --tsv     Print tab-separated values, with sizes in bytes\n\n"
         "Groups, all of which run if none is named:");
    for (const struct bench_group *group = bench_groups; group->name; group++)
        printf("  %-11s%s\n", group->name, group->summary);
    return TOOL_OK;
}

static const struct bench_group *find_group(const char *name)
{
    for (const struct bench_group *group = bench_groups; group->name; group++)
        if (strcmp(group->name, name) == 0)
            return group;
    return NULL;
}

static bool can_run(const struct bench *bench, const struct bench_group *group)
{
    return !group->is_local || !(bench->is_gpu || bench->is_launched);
}

static void run_group(struct bench *bench, const struct bench_group *group)
{
    if (!can_run(bench, group))
        bench_abort("the group '%s' does not run under a launcher", group->name);
    bench->group = group->name;
    group->run(bench);
}

int bench_main(int argc, char **argv, const char *const *settings)
{
    static const struct option options[] = {{"quick", no_argument, NULL, 'q'},
                                            {"gpu", no_argument, NULL, 'g'},
                                            {"tsv", no_argument, NULL, 't'},
                                            {"follower", no_argument, NULL, 'f'},
                                            {"remote", required_argument, NULL, 'r'},
                                            {"remote-follower", no_argument, NULL, 'F'},
                                            {"help", no_argument, NULL, 'h'},
                                            {"helper", no_argument, NULL, 'H'},
                                            {0}};
    struct bench bench = {.is_leader = true, .settings = settings};

    for (int option; (option = tool_next_option(argc, argv, options)) != -1;) {
        if (option == 'q')
            bench.is_quick = true;
        else if (option == 'g')
            bench.is_gpu = true;
        else if (option == 't')
            bench.is_tsv = true;
        else if (option == 'f' || option == 'F')
            bench.is_leader = false;
        else if (option == 'r')
            bench.remote_command = optarg;
        else if (option == 'H')
            return helper_main(settings);
        else
            return option == 'h' ? print_help() : TOOL_BAD_USAGE;
        bench.is_launched |= option == 'r' || option == 'F';
    }
    bench.group_names = argv + optind;
    for (int i = optind; i < argc; i++) {
        const struct bench_group *group = find_group(argv[i]);
        if (!group)
            return tool_bad_usage("unknown group '%s'", argv[i]);
        if (!can_run(&bench, group))
            return tool_bad_usage("the group '%s' does not run with %s", argv[i], bench.is_gpu ? "--gpu" : "--remote");
    }

    pair_start(&bench, argc, argv, settings);
    if (bench.is_leader)
        report_heading(&bench);
    for (int i = optind; i < argc; i++)
        run_group(&bench, find_group(argv[i]));
    for (const struct bench_group *group = bench_groups; optind == argc && group->name; group++)
        if (can_run(&bench, group))
            run_group(&bench, group);
    return pair_stop(&bench);
}
