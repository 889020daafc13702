/* What the names in a parameter file that was written for Open MPI correspond to in mcax. */
#ifndef MCA_OPEN_MPI_H
#define MCA_OPEN_MPI_H

#include "mca/text.h"

/* For a setting that names no parameter here: a phrase that says what to do instead, or NULL if nothing is known. */
const char *open_mpi_advice(const char *name);
/* Whether the name is of a btl that Open MPI has. Such a setting is never an error, since it is no misspelling. */
bool open_mpi_has_btl_of(const char *name);

/* Whether Open MPI has a parameter of the same name as this one of mcax's. */
bool open_mpi_has_param(const char *name);
/* Whether some release of Open MPI has this component. */
bool open_mpi_has_component(const char *framework, struct slice name);

/* The component that does the job of one of Open MPI's. */
struct counterpart {
    const char *framework, *theirs, *ours;
    bool is_equivalent; /* it can stand in, in a list of the components to use */
};

/* NULL if there is none. */
const struct counterpart *open_mpi_counterpart(const char *framework, struct slice name);

#endif
