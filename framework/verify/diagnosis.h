/* Finds out which duty of mcax/btl.h a btl neglects, for `mcax verify`. */
#ifndef VERIFY_DIAGNOSIS_H
#define VERIFY_DIAGNOSIS_H

#include "suite.h"

/* The probe of that name, for play_role_if_asked, or NULL. */
const struct test_case *diagnosis_probe(const char *name);
/* Runs the probes until one fails. Returns NULL if all pass, or else the lines that say why, which the caller frees. */
char *diagnose(const struct configuration *configuration);

#endif
