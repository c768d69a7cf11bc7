/* Mentions functions that Tagwire lacks, and with -DCALL also calls some. */
#include <mpi.h>

/* As in a library's header, which most of that library's users include and never call. */
__attribute__((unused)) static inline int close_file(MPI_File *file) { return MPI_File_close(file); }

int (*finalize_session)(MPI_Session *) = MPI_Session_finalize;

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
#ifdef CALL
    MPI_File_sync(MPI_FILE_NULL);
    PMPI_File_delete("none", MPI_INFO_NULL);
#endif
    return MPI_Finalize();
}
