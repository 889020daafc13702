/* Messages that carry their own number, so that a receiver can check their order and their bytes cheaply. */
#ifndef FLOW_NUMBERED_H
#define FLOW_NUMBERED_H

#include "verify/harness.h"

enum { TAG = 1, OTHER_TAG, THIRD_TAG };

/* An eager message is charged ENVELOPE bytes of eager_budget besides its size. So one of UNIT bytes takes up 4 KiB. */
enum { ENVELOPE = 128, UNIT = 4096 - ENVELOPE };

/* Numbers wrap around at NUMBERS. MAX_NUMBERED is below each btl's eager limit, and several packets of smcuda. */
enum { NUMBERS = 1 << 15, MAX_NUMBERED = 60000 };

/* The bytes of a message: 64-bit words that count up from its number. They never change, and need no freeing. */
const void *numbered_bytes(size_t number);
bool is_numbered(const void *data, size_t size, size_t number);

void send_numbered(struct side *side, uint64_t tag, size_t size, size_t number, mcax_completion_t *done);
void recv_numbered(struct side *side, uint64_t tag, size_t size, size_t number);
/* Blocking sends and receives of `count` messages of UNIT bytes, numbered from `first`. */
void send_units(struct side *side, uint64_t tag, size_t first, size_t count);
void recv_units(struct side *side, uint64_t tag, size_t first, size_t count);

/* Reads a counter after a poll, since an eager message does not wake a receiver that makes no call. */
uint64_t polled_counter(const struct side *side, const char *name);

#endif
