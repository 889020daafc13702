/* Builds the text that names several peers. */
#include "core/peer/roll.h"

#include <stdio.h>

void roll_begin(struct roll *roll, mcax_t *mcax)
{
    *roll = (struct roll){.serial = ++peers_of(mcax)->latest_roll};
}

void roll_add(struct roll *roll, struct peer *peer)
{
    if (peer->latest_roll == roll->serial)
        return;
    peer->latest_roll = roll->serial;
    if (++roll->count == 1)
        roll->first = peer->id;
    if (roll->count > MAX_NAMED_PEERS)
        return;
    const size_t used = strlen(roll->text);
    snprintf(roll->text + used, sizeof roll->text - used, "%s%s", used > 0 ? " and " : "", peer->name.text);
}

struct roll_subject roll_subject(const struct roll *roll)
{
    struct roll_subject subject;
    if (roll->count == 1)
        snprintf(subject.text, sizeof subject.text, "a peer (%s) has", roll->text);
    else if (roll->count <= MAX_NAMED_PEERS)
        snprintf(subject.text, sizeof subject.text, "%zu peers (%s) have", roll->count, roll->text);
    else
        snprintf(subject.text, sizeof subject.text, "%zu peers (%s and %zu more) have", roll->count, roll->text,
                 roll->count - MAX_NAMED_PEERS);
    return subject;
}
