/*
 * mcax_wait_signal. The words that threads wait for are a poller, so such a wait spins, sleeps and serves peers as any
 * other does. It comes after the btls, both when polling and when arming. So a word that a packet has changed is seen
 * in the same poll, and an initiator that changes a word and then finds the btl unarmed need not wake anybody.
 */
#ifndef CORE_RMA_SIGNAL_WAIT_H
#define CORE_RMA_SIGNAL_WAIT_H

#include "core/rma/rma.h"

/* Adds that poller. */
void signals_open(mcax_t *mcax);

#endif
