/* Every collective behind one signature, so that each can be put through the same failures. */
#include "../check.h"

/* What is wrong with one rank's call. */
enum flaw { NO_FLAW, TOO_SHORT, NULL_BUFFER, NO_MEMORY };

struct call {
    MPI_Comm comm;
    /* The ints in each rank's block. */
    int count, root;
    /* Goes into the data, so that no two calls have the same. */
    int serial;
    enum flaw flaw;
};

/* Whose result needs whom. */
enum flow { ALL_TO_ALL, FROM_ROOT, TO_ROOT };

struct collective {
    const char *name;
    enum flow flow;
    /* Returns the call's error code. If that is MPI_SUCCESS, the result has been checked. */
    int (*run)(const struct call *);
    /* Whether a rank with a bad argument cannot know the others, and so cannot tell them. */
    int is_members_only;
};

/* Ends with a null name. */
extern const struct collective collectives[];
