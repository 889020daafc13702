/* Names of any origin in each format, and the file that report_dir asks for. */
#include "verify/harness.h"

#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define FFFD "\xef\xbf\xbd"

static void expect_in(const char *report, const char *part)
{
    set_failure_note("seeking %s in:\n%.1500s", part, report);
    EXPECT(strstr(report, part));
}

static void expect_names(const struct side *side, const char *format, const char *host, const char *region)
{
    char *report = take_report(side, format);
    expect_in(report, host);
    expect_in(report, region);
    EXPECT(!strchr(report, '\x1b') && !strchr(report, '\xff'));
    free(report);
}

/* After the é come a C1 control, an overlong slash, a surrogate and a byte that UTF-8 never has. */
static void quote_hostile_names(struct side *side)
{
    static const char host[] = "a\"\\\n\x1b%s";
    mcax_region_t *region = NULL;
    if (unshare(CLONE_NEWUTS) != 0)
        skip_case("it needs root, for a host name of its own");
    EXPECT(sethostname(host, strlen(host)) == 0);
    open_and_connect(side, NULL);
    OK(mcax_register(side->mcax, buffer_new(side, SMALL, BLANK)->data, SMALL, MCAX_READ, &region));
    OK(mcax_region_name(region, "\"}\\\xc3\xa9\xc2\x9b\xc0\xaf\xed\xa0\x80\xff"));
    expect_names(side, "json", "\"host\":\"a\\\"\\\\\\u000a\\u001b%s\"",
                 "\"\\\"}\\\\\xc3\xa9\\u009b" FFFD FFFD FFFD FFFD FFFD FFFD "\"");
    expect_names(side, "prometheus", "peer_host=\"a\\\"\\\\\\n" FFFD "%s\"",
                 "name=\"\\\"}\\\\\xc3\xa9" FFFD FFFD FFFD FFFD FFFD FFFD FFFD "\"");
    expect_names(side, "text", "on a\\x22\\x5c\\x0a\\x1b\\x25s: connected",
                 "\"}\\\xc3\xa9\\xc2\\x9b\\xc0\\xaf\\xed\\xa0\\x80\\xff: 24 B");
}

static void connect_and_stay(struct side *side)
{
    open_and_connect(side, NULL);
}

static void write_report_at_close(struct side *side)
{
    char folder[] = "/tmp/mcax-report-XXXXXX", text[1 << 15];
    mcax_t *refused = NULL;
    EXPECT(mkdtemp(folder) && chdir(folder) == 0);
    EXPECT_STATUS(MCAX_INVALID, mcax_open((const char *[]){"report_dir=absent", NULL}, &refused));
    EXPECT(strstr(mcax_last_error(), "report_dir"));
    open_and_connect(side, "report_dir=.");
    EXPECT(chdir("/") == 0);
    OK(mcax_shutdown(side->mcax, patience_ms()));
    close_context(side);

    glob_t found;
    snprintf(text, sizeof text, "%s/mcax-*-%d-*.json", folder, getpid());
    EXPECT(glob(text, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    FILE *file = fopen(found.gl_pathv[0], "re");
    EXPECT(file && fgets(text, sizeof text, file));
    expect_in(text, "\"state\":\"connected\"");
    expect_in(text, "\"ip_address\":null,");
    struct stat kind;
    EXPECT(fstat(fileno(file), &kind) == 0 && (kind.st_mode & ALLPERMS) == 0600);
    expect_in(text, "\"counters\":{\"peers\":1,");
    EXPECT(fclose(file) == 0 && unlink(found.gl_pathv[0]) == 0 && rmdir(folder) == 0);
    globfree(&found);
}

const struct test_case text_cases[] = {
    {"report_quotes_hostile_names", "Host and region names stay text in each format, whatever bytes they have.",
     quote_hostile_names, connect_and_stay, BARE, .settings = {"verbose=-1"}},
    {"report_is_written_at_close", "report_dir gets one report from each context, with its peers and counters.",
     write_report_at_close, connect_and_stay, BARE},
    {0},
};
