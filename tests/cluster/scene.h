/*
 * A scene is a network, described by shell commands, in which a reader reaches an owner's region. The lead is the
 * router: it has the address 10.77.N.1 on each subnet N, forwards between them, and opens no context. The owner is
 * host 2 of its subnets, and the reader is host 3. In every command, $SHARED is a folder that all three share, and
 * that is also their working folder.
 */
#ifndef SCENE_H
#define SCENE_H

#include "cluster.h"

struct machine {
    unsigned first_link, links; /* its subnets */
    const char *setup;          /* NULL, or a command that runs before its context is opened */
    const char *settings[4];
    const char *warning; /* a part of the only line that mcax may log there; NULL if it must log nothing */
    const char *check;   /* NULL, or a command that must succeed after the transfers */
};

struct scene {
    const char *router; /* NULL, or a command for the router */
    struct machine owner, reader;
    const char *name;      /* the reader attaches this HOST:PORT/region instead of the key, unless it is NULL */
    bool is_other_user;    /* the reader may not use the owner's Unix socket */
    int idle_ms;           /* the time for which both sides send nothing, between the two sets of transfers */
    const char *transport; /* the btl that must carry the data; NULL if the attach must fail */
    const char *errors[3]; /* parts of the error message for that failure. One that begins with '!' must be absent */
};

/* A case's two functions call these. */
void scene_direct(struct side *side, const struct scene *scene);
void scene_play(struct side *side, const struct scene *scene);

/* The start of an nft command for a table that has these chains. Close it with a single quote. */
#define NFT                                                                                                       \
    "nft 'add table inet t; add chain inet t before { type nat hook prerouting priority -100; }; "                \
    "add chain inet t after { type nat hook postrouting priority 100; }; "                                        \
    "add chain inet t through { type filter hook forward priority 0; }; "                                         \
    "add chain inet t in { type filter hook input priority 0; }; add chain inet t out { type filter hook output " \
    "priority 0; }; "
#define RULE(chain, text) "add rule inet t " chain " " text "; "
/* A command that succeeds if this interface has sent more, or less, than 4 MiB. */
#define HAS_CARRIED_BULK(interface) "[ $(cat /sys/class/net/" interface "/statistics/tx_bytes) -gt 4194304 ]"
#define HAS_CARRIED_NO_BULK(interface) "! " HAS_CARRIED_BULK(interface)

#endif
