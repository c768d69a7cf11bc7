/* Every predefined datatype, with every predefined operation that applies to it. */
#include "../check.h"
#include <complex.h>
#include <stdbool.h>

static void describe(MPI_Datatype datatype, int c_size) {
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Aint lb, extent;
    int len, bytes;
    MPI_Type_get_name(datatype, name, &len);
    MPI_Type_size(datatype, &bytes);
    MPI_Type_get_extent(datatype, &lb, &extent);
    CHECK(lb == 0 && extent == c_size && len == (int)strlen(name));
    int has_two_names = datatype == MPI_LONG_LONG || datatype == MPI_C_COMPLEX;
    SHOW("%s has %d bytes", has_two_names ? "a type with a synonym" : name, bytes);
}

/* Compares the library's answer with the compiler's, for each pair of VALUES. */
#define TRY(T, datatype, op, expression)                                                           \
    do {                                                                                           \
        const T values[] = VALUES(T);                                                              \
        enum { N = LEN(values) };                                                                  \
        T in[N * N], inout[N * N];                                                                 \
        FOR(i, N * N) in[i] = values[i / N], inout[i] = values[i % N];                             \
        MPI_Reduce_local(in, inout, N * N, datatype, op);                                          \
        FOR(i, N * N) {                                                                            \
            T a = values[i / N], b = values[i % N];                                                \
            CHECK(inout[i] == (T)(expression));                                                    \
        }                                                                                          \
    } while (0)

#define ARITHMETIC(T, D) describe(D, sizeof(T)); TRY(T, D, MPI_SUM, a + b); TRY(T, D, MPI_PROD, a * b)
#define REAL(T, D) ARITHMETIC(T, D); TRY(T, D, MPI_MIN, a < b ? a : b); TRY(T, D, MPI_MAX, a > b ? a : b)
#define BITWISE(T, D) TRY(T, D, MPI_BAND, a & b); TRY(T, D, MPI_BOR, a | b); TRY(T, D, MPI_BXOR, a ^ b)
#define LOGICAL(T, D) TRY(T, D, MPI_LAND, a && b); TRY(T, D, MPI_LOR, a || b); TRY(T, D, MPI_LXOR, !a != !b)
#define ADDRESS(T, D) REAL(T, D); BITWISE(T, D)
#define INTEGER(T, D) ADDRESS(T, D); LOGICAL(T, D)

TEST(operations_on_integers) {
#define VALUES(T) {0, 1, 6, (T)-3}
    INTEGER(short, MPI_SHORT);
    INTEGER(int, MPI_INT);
    INTEGER(long, MPI_LONG);
    INTEGER(long long, MPI_LONG_LONG);
    INTEGER(signed char, MPI_SIGNED_CHAR);
    INTEGER(unsigned char, MPI_UNSIGNED_CHAR);
    INTEGER(unsigned, MPI_UNSIGNED);
    INTEGER(unsigned long, MPI_UNSIGNED_LONG);
    INTEGER(unsigned long long, MPI_UNSIGNED_LONG_LONG);
    INTEGER(int8_t, MPI_INT8_T);
    INTEGER(int16_t, MPI_INT16_T);
    INTEGER(int32_t, MPI_INT32_T);
    INTEGER(int64_t, MPI_INT64_T);
    INTEGER(uint8_t, MPI_UINT8_T);
    INTEGER(uint32_t, MPI_UINT32_T);
    INTEGER(uint64_t, MPI_UINT64_T);
    ADDRESS(MPI_Aint, MPI_AINT);
    ADDRESS(MPI_Count, MPI_COUNT);
    ADDRESS(MPI_Offset, MPI_OFFSET);
    BITWISE(unsigned char, MPI_BYTE);
    LOGICAL(bool, MPI_C_BOOL);
    LOGICAL(bool, MPI_CXX_BOOL);
#undef VALUES
/* C multiplies these as ints, which must not overflow. */
#define VALUES(T) {0, 1, 6, 40000}
    INTEGER(unsigned short, MPI_UNSIGNED_SHORT);
    INTEGER(uint16_t, MPI_UINT16_T);
#undef VALUES
    describe(MPI_CHAR, 1), describe(MPI_BYTE, 1), describe(MPI_PACKED, 1);
    describe(MPI_WCHAR, sizeof(wchar_t)), describe(MPI_C_BOOL, sizeof(bool));
}

TEST(operations_on_floating_point) {
#define VALUES(T) {0, (T)1 / 3, -2.5, (T)1e10 / 7}
    REAL(float, MPI_FLOAT);
    REAL(double, MPI_DOUBLE);
    REAL(long double, MPI_LONG_DOUBLE);
#undef VALUES
#define VALUES(T) {0, 1.5 + 2 * I, -3 + 0.25 * I}
    ARITHMETIC(float complex, MPI_C_FLOAT_COMPLEX);
    ARITHMETIC(double complex, MPI_C_DOUBLE_COMPLEX);
    ARITHMETIC(long double complex, MPI_C_LONG_DOUBLE_COMPLEX);
    ARITHMETIC(float complex, MPI_CXX_FLOAT_COMPLEX);
    ARITHMETIC(double complex, MPI_CXX_DOUBLE_COMPLEX);
    ARITHMETIC(long double complex, MPI_CXX_LONG_DOUBLE_COMPLEX);
}

#define LOCATE(T, datatype)                                                                        \
    do {                                                                                           \
        struct { T value; int index; } in[] = {{-rank, rank}, {7, size - rank}}, low[2], high[2];  \
        describe(datatype, sizeof *in);                                                            \
        MPI_Allreduce(in, low, 2, datatype, MPI_MINLOC, WORLD);                                    \
        MPI_Allreduce(in, high, 2, datatype, MPI_MAXLOC, WORLD);                                   \
        CHECK(low->value == 1 - size && low->index == size - 1 && !high->value && !high->index);   \
        CHECK(low[1].value == 7 && low[1].index == 1 && high[1].index == 1);                       \
    } while (0)

TEST(operations_on_pairs_break_ties_by_the_lowest_index) {
    LOCATE(float, MPI_FLOAT_INT);
    LOCATE(double, MPI_DOUBLE_INT);
    LOCATE(long, MPI_LONG_INT);
    LOCATE(int, MPI_2INT);
    LOCATE(short, MPI_SHORT_INT);
    LOCATE(long double, MPI_LONG_DOUBLE_INT);
}
