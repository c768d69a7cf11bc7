/* MPI_Pack and MPI_Unpack, in memory's representation and in external32. */
#include "../check.h"
#include <complex.h>
#include <stdbool.h>
#include <stddef.h>

struct record {
    char letter;
    double weights[2];
    short small;
    int whole;
};

static MPI_Datatype record_type(void) {
    MPI_Aint places[] = {offsetof(struct record, letter), offsetof(struct record, weights),
                         offsetof(struct record, small), offsetof(struct record, whole)};
    MPI_Datatype type, fields[] = {MPI_CHAR, MPI_DOUBLE, MPI_SHORT, MPI_INT};
    MPI_Type_create_struct(4, (int[]){1, 2, 1, 1}, places, fields, &type);
    MPI_Type_commit(&type);
    return type;
}

static struct record *records(int who, int count) {
    struct record *all = calloc(count, sizeof *all);
    FOR(i, count) all[i] = (struct record){'a' + i % 26, {who, -i / 4.0}, -i % 999, who + i};
    return all;
}

static void check_records(const struct record *got, int who, int count) {
    struct record *wanted = records(who, count);
    FOR(i, count) {
        CHECK(got[i].letter == wanted[i].letter && got[i].small == wanted[i].small);
        CHECK(got[i].weights[0] == who && got[i].weights[1] == wanted[i].weights[1]);
        EQ(got[i].whole, wanted[i].whole);
    }
    free(wanted);
}

TEST(packed_messages_match_typed_ones) {
    enum { COUNT = 1000 };
    MPI_Datatype type = record_type();
    struct record *out = records(rank, COUNT), *in = records(-1, COUNT);
    int room, position = 0, header = 0;
    MPI_Pack_size(COUNT, type, WORLD, &room);
    char *packed = malloc(room += 100);
    MPI_Pack(&rank, 1, MPI_INT, packed, room, &position, WORLD);
    MPI_Pack(NULL, 0, type, packed, room, &position, WORLD);
    MPI_Pack(out, COUNT, type, packed, room, &position, WORLD);
    MPI_Sendrecv_replace(packed, position, MPI_PACKED, next, 0, prev, 0, WORLD, IGNORE);
    MPI_Count end = position, wide = 0;
    MPI_Unpack_c(packed, end, &wide, &header, 1, MPI_INT, WORLD);
    MPI_Unpack_c(packed, end, &wide, in, COUNT, type, WORLD);
    CHECK(wide == end && header == prev);
    check_records(in, prev, COUNT);

    wide = 0, position = 0;
    MPI_Pack_c(in, COUNT, type, packed, room, &wide, WORLD);
    MPI_Sendrecv(packed, wide, MPI_PACKED, prev, 0, in, COUNT, type, next, 0, WORLD, IGNORE);
    check_records(in, rank, COUNT);
    MPI_Sendrecv(out, COUNT, type, next, 0, packed, room, MPI_PACKED, prev, 0, WORLD, IGNORE);
    FOR(i, COUNT) MPI_Unpack(packed, room, &position, in + i, 1, type, WORLD);
    check_records(in, prev, COUNT);
    MPI_Type_free(&type);
    free(out), free(in), free(packed);
}

/* Shows the external form of one element, and unpacks that again. */
static void convert(const char *name, const void *value, void *again, MPI_Datatype type) {
    unsigned char packed[40];
    char text[2 * sizeof packed + 1];
    MPI_Aint len, position = 1;
    MPI_Pack_external_size("external32", 1, type, &len);
    MPI_Pack_external("external32", value, 1, type, packed, sizeof packed, &position);
    EQ(position, 1 + len);
    FOR(i, len) sprintf(text + 2 * i, "%02x", packed[1 + i]);
    SHOW("%s: %s", name, text);
    position = 1;
    MPI_Unpack_external("external32", packed, 1 + len, &position, again, 1, type);
    EQ(position, 1 + len);
}

#define CONVERT(T, datatype, value)                                                                \
    do {                                                                                           \
        T original = value, again = 0;                                                             \
        convert(#datatype, &original, &again, datatype);                                           \
        CHECK(again == original);                                                                  \
    } while (0)

TEST(packing_in_external32_is_big_endian_with_fixed_sizes) {
    CONVERT(char, MPI_CHAR, 'x');
    CONVERT(bool, MPI_C_BOOL, true);
    CONVERT(short, MPI_SHORT, -300);
    CONVERT(int, MPI_INT, -70000);
    CONVERT(long, MPI_LONG, -70000);
    CONVERT(unsigned long, MPI_UNSIGNED_LONG, 4000000000);
    CONVERT(long long, MPI_LONG_LONG, -5000000000);
    CONVERT(MPI_Aint, MPI_AINT, 5000000000);
    CONVERT(float, MPI_FLOAT, 0.1f);
    CONVERT(double, MPI_DOUBLE, -0.1);
    CONVERT(long double, MPI_LONG_DOUBLE, -1.0L / 3);
    CONVERT(float complex, MPI_C_FLOAT_COMPLEX, 1.5f - 2 * I);
    CONVERT(double complex, MPI_C_DOUBLE_COMPLEX, 1.5 - 2 * I);
    CONVERT(long double complex, MPI_C_LONG_DOUBLE_COMPLEX, 1.5L - 2 * I);
    CONVERT(int, MPI_INTEGER, 258);
    CONVERT(double, MPI_DOUBLE_PRECISION, 3.25);
}

/* MPICH 5.0.2 crashes on a struct here, so tagwire.c has that case. */
TEST(packing_in_external32_takes_derived_datatypes) {
    enum { COUNT = 100000 };
    int *out = pattern(0, 2 * COUNT), *in = pattern(1, 2 * COUNT);
    MPI_Datatype evens;
    MPI_Type_vector(COUNT, 1, 2, MPI_INT, &evens);
    MPI_Type_commit(&evens);
    MPI_Count len, position = 0;
    MPI_Pack_external_size_c("external32", 1, evens, &len);
    EQ(len, 4 * COUNT);
    unsigned char *packed = malloc(len);
    MPI_Pack_external_c("external32", out, 1, evens, packed, len, &position);
    FOR(i, COUNT) EQ(packed[4 * i + 1] << 16 | packed[4 * i + 2] << 8 | packed[4 * i + 3], 2 * i);
    position = 0;
    MPI_Unpack_external_c("external32", packed, len, &position, in, 1, evens);
    EQ(position, len);
    FOR(i, 2 * COUNT) EQ(in[i], i % 2 * 1000003 + i);
    MPI_Type_free(&evens);
    free(out), free(in), free(packed);
}
