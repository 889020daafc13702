/* Sets a scene up, and plays it. */
#include "scene.h"

#include "messages.h"

#include <linux/capability.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { OWNER, READER };

/* ---- The router ---- */

static unsigned link_count(const struct machine *machine)
{
    return machine->links > 0 ? machine->links : 1;
}

static void relay_text(struct side *from, struct side *to)
{
    char text[MAX_TEXT];
    channel_recv_text(from, text);
    channel_send_text(to, text);
}

void scene_direct(struct side *side, const struct scene *scene)
{
    char shared[] = "/tmp/mcax-scene-XXXXXX";
    const unsigned owners = scene->owner.first_link + link_count(&scene->owner),
                   readers = scene->reader.first_link + link_count(&scene->reader);
    create_network(owners > readers ? owners : readers);
    EXPECT(mkdtemp(shared) && setenv("SHARED", shared, 1) == 0);
    run_shell("echo 1 >/proc/sys/net/ipv4/ip_forward && echo 0123456789abcdef0123456789abcdef >$SHARED/secret && "
              "chmod 600 $SHARED/secret");
    if (scene->router)
        run_shell("%s", scene->router);
    struct side owner = start_far_peer(side, OWNER, scene->owner.first_link, link_count(&scene->owner));
    struct side reader = start_far_peer(side, READER, scene->reader.first_link, link_count(&scene->reader));

    relay_text(&owner, &reader);
    relay_text(&reader, &owner);
    relay_text(&owner, &reader);
    dismiss_peer(&reader);
    dismiss_peer(&owner);
    run_shell("rm -r $SHARED");
}

/* ---- The owner and the reader ---- */

/* Root then has no more right to a file than any user. The progress thread, which starts later, inherits that. */
static void drop_file_privileges(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct rights[2];
    EXPECT(syscall(SYS_capget, &header, rights) == 0);
    rights[0].effective &= ~(1U << CAP_DAC_OVERRIDE);
    EXPECT(syscall(SYS_capset, &header, rights) == 0);
}

static void use_region(struct side *side, mcax_remote_t *remote, const struct scene *scene)
{
    EXPECT_TEXT(scene->transport, mcax_peer_transport(side->mcax, mcax_remote_owner(remote)));
    read_and_write(side, remote);
    if (strcmp(scene->transport, "tcp") == 0) /* the stripes must pass too */
        EXPECT_SOON(counter_of(side, "btl_tcp_sockets") > 1);
}

static mcax_region_t *new_region(struct side *side)
{
    mcax_region_t *region = NULL;
    OK(mcax_register(side->mcax, buffer_new(side, LARGE, TARGET_SEED)->data, LARGE, READ_WRITE, &region));
    return region;
}

/* The owner also uses a region of the reader's, although it may have no way to dial that machine. */
static void play_owner(struct side *side, const struct scene *scene)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    mcax_region_t *region = new_region(side);
    if (scene->name)
        OK(mcax_region_name(region, "region"));
    if (scene->is_other_user)
        run_shell("chmod 0 $SHARED/mcax-*");
    channel_send_text(side, mcax_region_key(region));
    channel_recv_text(side, key);
    sleep_ms(scene->idle_ms);
    if (scene->transport) {
        OK(mcax_attach(side->mcax, key, &remote, NULL));
        use_region(side, remote, scene);
    }
}

/* It connects twice, since a warning must come only once. */
static void play_reader(struct side *side, const struct scene *scene)
{
    char key[MAX_TEXT];
    mcax_remote_t *remote = NULL;
    channel_recv_text(side, key);
    const char *target = scene->name ? scene->name : key;
    if (!scene->transport) {
        EXPECT_ERROR(side, MCAX_UNREACHABLE, mcax_attach(side->mcax, target, &remote, NULL));
        for (size_t i = 0; i < COUNT_OF(scene->errors) && scene->errors[i]; i++)
            expect_in_error(scene->errors[i]);
    } else {
        OK(mcax_attach(side->mcax, target, &remote, NULL));
        if (scene->reader.warning) {
            OK(mcax_disconnect(side->mcax, mcax_remote_owner(remote)));
            OK(mcax_attach(side->mcax, target, &remote, NULL));
        }
        use_region(side, remote, scene);
    }
    channel_send_text(side, mcax_region_key(new_region(side)));
    channel_recv_text(side, key);
}

void scene_play(struct side *side, const struct scene *scene)
{
    const struct machine *machine = side->number == OWNER ? &scene->owner : &scene->reader;
    enter_far_namespace(side);
    const char *shared = getenv("SHARED");
    EXPECT(shared && chdir(shared) == 0);
    if (machine->setup)
        run_shell("%s", machine->setup);
    if (scene->is_other_user && side->number == READER)
        drop_file_privileges();

    const char *settings[COUNT_OF(machine->settings) + 1] = {0};
    memcpy(settings, machine->settings, sizeof machine->settings);
    begin_log_capture();
    OK(mcax_open(settings, &side->mcax));
    side->done = new_completion(side);
    (side->number == OWNER ? play_owner : play_reader)(side, scene);
    expect_log(machine->warning);
    if (machine->check)
        run_shell("%s", machine->check);
    if (side->number == OWNER)
        channel_send_text(side, "done");
}
