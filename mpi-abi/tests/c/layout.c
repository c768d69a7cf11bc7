/* The layouts that the library relies on. It is compiled against each header. */
#include <mpi.h>
#include <stddef.h>

_Static_assert(sizeof(MPI_Status) == 32 && _Alignof(MPI_Status) == 4, "status");
_Static_assert(offsetof(MPI_Status, MPI_SOURCE) == 0, "source");
_Static_assert(offsetof(MPI_Status, MPI_TAG) == 4, "tag");
_Static_assert(offsetof(MPI_Status, MPI_ERROR) == 8, "error");
_Static_assert(sizeof(MPI_Aint) == 8 && sizeof(MPI_Count) == 8 && sizeof(MPI_Offset) == 8, "counts");
_Static_assert(sizeof(MPI_Comm) == sizeof(void *), "handles");

int main(void) { return 0; }
