/* Fortran's datatypes, used from C. */
#include "../check.h"
#include <complex.h>

/* Checks the datatype's size, and one operation on it against the compiler's answer. */
#define GIVES(T, datatype, op, left, right, result)                                                \
    do {                                                                                           \
        T in[] = {left, right}, inout[] = {right, left};                                           \
        int bytes;                                                                                 \
        MPI_Type_size(datatype, &bytes);                                                           \
        EQ(bytes, sizeof(T));                                                                      \
        MPI_Reduce_local(in, inout, 2, datatype, op);                                              \
        CHECK(inout[0] == (T)(result) && inout[1] == (T)(result));                                 \
    } while (0)

#define NUMBER(T, D) GIVES(T, D, MPI_SUM, -3, 5, 2); GIVES(T, D, MPI_PROD, -3, 5, -15)
#define ORDERED(T, D) NUMBER(T, D); GIVES(T, D, MPI_MIN, -3, 5, -3); GIVES(T, D, MPI_MAX, -3, 5, 5)
#define WHOLE(T, D) ORDERED(T, D); GIVES(T, D, MPI_BAND, 6, 3, 2); GIVES(T, D, MPI_BXOR, 6, 3, 5)
#define TRUTH(T, D)                                                                                \
    GIVES(T, D, MPI_LAND, 1, 0, 0); GIVES(T, D, MPI_LOR, 1, 0, 1); GIVES(T, D, MPI_LXOR, 1, 1, 0)
#define COMPLEX(T, D) NUMBER(T, D); GIVES(T, D, MPI_PROD, 1 + 2 * I, 3 - I, 5 + 5 * I)

TEST(fortran_datatypes_have_their_operations) {
    WHOLE(int, MPI_INTEGER);
    WHOLE(int8_t, MPI_INTEGER1);
    WHOLE(int16_t, MPI_INTEGER2);
    WHOLE(int32_t, MPI_INTEGER4);
    WHOLE(int64_t, MPI_INTEGER8);
    ORDERED(float, MPI_REAL);
    ORDERED(float, MPI_REAL4);
    ORDERED(double, MPI_DOUBLE_PRECISION);
    ORDERED(double, MPI_REAL8);
    COMPLEX(float complex, MPI_COMPLEX);
    COMPLEX(float complex, MPI_COMPLEX8);
    COMPLEX(double complex, MPI_DOUBLE_COMPLEX);
    COMPLEX(double complex, MPI_COMPLEX16);
    TRUTH(int, MPI_LOGICAL);
    TRUTH(int8_t, MPI_LOGICAL1);
    TRUTH(int16_t, MPI_LOGICAL2);
    TRUTH(int32_t, MPI_LOGICAL4);
    TRUTH(int64_t, MPI_LOGICAL8);
    char text[] = {'a' + rank, 'z'};
    MPI_Bcast(text, 2, MPI_CHARACTER, 0, WORLD);
    CHECK(text[0] == 'a' && text[1] == 'z');
}

#define FIND(T, datatype)                                                                          \
    do {                                                                                           \
        T in[] = {rank, -rank, 7, -rank}, low[4], high[4];                                         \
        MPI_Allreduce(in, low, 2, datatype, MPI_MINLOC, WORLD);                                    \
        MPI_Allreduce(in, high, 2, datatype, MPI_MAXLOC, WORLD);                                   \
        CHECK(low[0] == 0 && low[1] == 0 && high[0] == size - 1 && high[1] == 1 - size);           \
        CHECK(low[2] == 7 && low[3] == 1 - size && high[3] == 1 - size);                           \
    } while (0)

TEST(fortran_pairs_have_an_index_of_their_own_type) {
    FIND(float, MPI_2REAL);
    FIND(double, MPI_2DOUBLE_PRECISION);
    FIND(int, MPI_2INTEGER);
}

static void check_parameters(MPI_Datatype type, int combiner, int count, const int *wanted) {
    int n[4], got[2];
    MPI_Type_get_envelope(type, n, n + 1, n + 2, n + 3);
    CHECK(n[0] == count && !n[1] && !n[2] && n[3] == combiner);
    MPI_Type_get_contents(type, count, 0, 0, got, NULL, NULL);
    FOR(i, count) EQ(got[i], wanted[i]);
}

TEST(fortran_datatypes_are_chosen_by_size_or_by_precision) {
    MPI_Datatype type, again;
    MPI_Type_create_f90_integer(4, &type);
    check_parameters(type, MPI_COMBINER_F90_INTEGER, 1, (int[]){4});
    WHOLE(int16_t, type);
    MPI_Type_create_f90_integer(10, &type);
    WHOLE(int64_t, type);
    MPI_Type_create_f90_real(6, 30, &type);
    ORDERED(float, type);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &type);
    MPI_Type_create_f90_real(7, MPI_UNDEFINED, &again);
    CHECK(type == again);
    check_parameters(type, MPI_COMBINER_F90_REAL, 2, (int[]){7, MPI_UNDEFINED});
    ORDERED(double, type);
    MPI_Type_create_f90_complex(MPI_UNDEFINED, 100, &type);
    check_parameters(type, MPI_COMBINER_F90_COMPLEX, 2, (int[]){MPI_UNDEFINED, 100});
    COMPLEX(double complex, type);

    MPI_Type_match_size(MPI_TYPECLASS_INTEGER, 2, &type);
    WHOLE(int16_t, type);
    MPI_Type_match_size(MPI_TYPECLASS_REAL, 8, &type);
    ORDERED(double, type);
    MPI_Type_match_size(MPI_TYPECLASS_COMPLEX, 8, &type);
    COMPLEX(float complex, type);
    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Type_match_size(MPI_TYPECLASS_REAL, 3, &type), MPI_ERR_ARG);
    CHECK(MPI_Type_create_f90_real(100, 1, &type));
}
