/* secret_file: the forms that its contents take, and each way in which it can be missing or wrong. */
#include "names.h"

#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

static mcax_status_t open_with_file(const char *path, struct side *side)
{
    return mcax_open((const char *[]){text_of("secret_file=%s", path).text, NULL}, &side->mcax);
}

static void expect_same_secret(const struct side *owner, const char *path)
{
    struct side caller = {0};
    OK(open_with_file(path, &caller));
    OK(try_connect(&caller, loopback_name(owner, "").text));
    close_context(&caller);
}

static void read_real_files(struct side *side)
{
    static const char *const forms[] = {SECRET "\n", SECRET "\r\n", "\xef\xbb\xbf" SECRET "\r\n", "  " SECRET " \n\n",
                                        "uQ3mZ0x9T7vB2kLw\r\n8RfYc1Hs5NdJ6pAe\r\n"};
    create_network(0);
    setenv("MCAX_LINK_INTERFACES", "lo", 1);
    open_with_secret(side, SECRET, NULL);
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        set_failure_note("form %zu", i);
        expect_same_secret(side, file_with(forms[i], strlen(forms[i])).text);
    }

    char utf16[2 * sizeof SECRET "\r\n"] = "\xff\xfe";
    for (size_t i = 0; i < strlen(SECRET "\r\n"); i++)
        utf16[2 + 2 * i] = (SECRET "\r\n")[i];
    expect_same_secret(side, file_with(utf16, sizeof utf16).text);

    /* Kubernetes mounts each key of a Secret as a link through a linked folder. */
    EXPECT(mount("none", "/mnt", "tmpfs", 0, NULL) == 0);
    run_shell("cd /mnt && mkdir ..2031_01 && echo %s >..2031_01/key && ln -s ..2031_01 ..data && ln -s ..data/key key",
              SECRET);
    expect_same_secret(side, "/mnt/key");
    EXPECT_EQUAL(0, counter_of(side, "lookups_denied"));
}

static void refuse_bad_files(struct side *side)
{
    EXPECT_FAILURE(MCAX_INVALID, "secret_file, /nonexistent/key: No such file",
                   open_with_file("/nonexistent/key", side));
    EXPECT_FAILURE(MCAX_INVALID, "is a folder", open_with_file("/", side));
    EXPECT_FAILURE(MCAX_INVALID, "over 4096 bytes", open_with_file("/dev/zero", side));
    EXPECT_FAILURE(MCAX_INVALID, "is empty", open_with_file(file_with("", 0).text, side));
    EXPECT_FAILURE(MCAX_INVALID, "is empty", open_with_file(file_with("\xef\xbb\xbf\r\n", 5).text, side));
    EXPECT_FAILURE(MCAX_INVALID, "too short", open_with_file(file_with("fifteen-letters\n", 16).text, side));
    EXPECT(!strstr(mcax_last_error(), "fifteen"));
    OK(open_with_file(file_with("sixteen--letters", 16).text, side));
}

static void call_without_the_secret(struct side *side)
{
    open_with_secret(side, SECRET, NULL);
    name_new_region(side, "there", SMALL, 1);
    struct side other = new_side(SECRET "2", NULL), bare = new_side(NULL, NULL);
    EXPECT_FAILURE(MCAX_DENIED, "another secret", try_connect(&other, loopback_name(side, "").text));
    EXPECT_FAILURE(MCAX_DENIED, "another secret", try_attach(&other, loopback_name(side, "/there").text));
    EXPECT_FAILURE(MCAX_DENIED, "another secret", try_attach(&other, loopback_name(side, "/absent").text));
    EXPECT_FAILURE(MCAX_INVALID, "this side has none; set secret_file",
                   try_connect(&bare, loopback_name(side, "").text));
    EXPECT_FAILURE(MCAX_DENIED, "the peer has no secret", try_connect(side, loopback_name(&bare, "").text));
    EXPECT(counter_of(side, "lookups_denied") == 3 && counter_of(&bare, "lookups_denied") == 1);
    EXPECT(counter_of(side, "lookups_answered") == 0 && counter_of(side, "peers") == 0);

    /* Addresses carry a secret of their own. */
    OK(try_connect(&other, mcax_address(side->mcax)));
    OK(try_connect(&bare, mcax_address(side->mcax)));
    close_context(&other);
    close_context(&bare);
}

static void keep_secret_out_of_texts(struct side *side)
{
    FILE *log = tmpfile();
    const int before = dup(STDERR_FILENO);
    EXPECT(log && dup2(fileno(log), STDERR_FILENO) >= 0);
    open_with_secret(side, SECRET, "verbose=100");
    const struct text address = text_of("%.50s", mcax_address(side->mcax) + strlen("mcax-a-"));
    name_new_region(side, "a", SMALL, 1);
    struct side caller = new_side(SECRET, "verbose=100"), bare = new_side(NULL, NULL);
    expect_region(&caller, loopback_name(side, "/a").text, 1);
    name_new_region(&bare, "in vain", SMALL, 1);
    close_context(&caller);
    close_context(&bare);
    const mcax_param_info_t *param;
    for (size_t i = 0; (param = mcax_param_info(side->mcax, i)) != NULL; i++)
        fprintf(stderr, "%s\n", param->value);
    close_context(side);
    dup2(before, STDERR_FILENO);

    static char text[1 << 20];
    EXPECT(pread(fileno(log), text, sizeof text - 1, 0) > 0 && fclose(log) == 0);
    EXPECT(strstr(text, "secret_file = ") && strstr(text, "no peer can attach \"in vain\""));
    EXPECT(!strstr(text, SECRET) && !strstr(text, address.text));
}

const struct test_case secret_file_cases[] = {
    {"secret_survives_editors_and_mounts", "Line ends, byte order marks, UTF-16 and symbolic links change no secret",
     read_real_files, NULL, BARE},
    {"bad_secret_file_is_explained", "A missing, empty, short or endless secret_file fails mcax_open, with the cause",
     refuse_bad_files, NULL, BARE},
    {"wrong_or_missing_secret_is_explained", "The error says which side lacks the secret, and never if a name exists",
     call_without_the_secret, NULL, BARE},
    {"secret_is_never_shown", "Neither the log nor the parameters hold the secret or the address",
     keep_secret_out_of_texts, NULL, BARE},
    {0},
};
