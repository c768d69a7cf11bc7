/* Making a collective in each of its three forms. */
enum form { BLOCKING, NON_BLOCKING, PERSISTENT, FORMS };

/* Calls MPI_Name, MPI_Iname or MPI_Name_init, as `form` says, and sees it through. */
#define COLLECTIVE(Name, Iname, ...)                                                               \
    do {                                                                                           \
        MPI_Request request_;                                                                      \
        if (form == BLOCKING) MPI_##Name(__VA_ARGS__);                                             \
        if (form == NON_BLOCKING) MPI_##Iname(__VA_ARGS__, &request_);                             \
        if (form == PERSISTENT) MPI_##Name##_init(__VA_ARGS__, MPI_INFO_NULL, &request_);          \
        if (form == PERSISTENT) MPI_Start(&request_);                                              \
        if (form != BLOCKING) MPI_Wait(&request_, IGNORE);                                         \
        if (form == PERSISTENT) MPI_Request_free(&request_);                                       \
    } while (0)

/* The most ranks that the tests' arrays have room for. */
#define MOST 16
