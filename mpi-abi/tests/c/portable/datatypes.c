/* Derived datatypes. The transcript has their bounds and a digest of the bytes that they select. */
#include "../check.h"
#include <stddef.h>

static unsigned digest(const unsigned char *bytes, int len) {
    unsigned sum = 0;
    FOR(i, len) sum = sum * 31 + bytes[i];
    return sum;
}

/* Sends `count` elements to the next rank as bytes, and bytes into `count` elements. */
static void try_out(const char *name, MPI_Datatype type, int count) {
    enum { HALF = 1 << 19 };
    static unsigned char memory[2 * HALF], packed[HALF];
    MPI_Aint lb, extent;
    MPI_Count lb_c, extent_c;
    MPI_Status status;
    int bytes;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &bytes);
    MPI_Type_get_extent(type, &lb, &extent);
    MPI_Type_get_extent_c(type, &lb_c, &extent_c);
    CHECK(lb == lb_c && extent == extent_c);
    int len = bytes * count;
    FOR(i, 2 * HALF) memory[i] = i * 7 + i / 251;
    MPI_Sendrecv(memory + HALF, count, type, next, 0, packed, len, MPI_BYTE, prev, 0, WORLD, IGNORE);
    memset(memory, 0, sizeof memory);
    MPI_Sendrecv(packed, len, MPI_BYTE, next, 0, memory + HALF, count, type, prev, 0, WORLD, &status);
    EQ(count_of(&status, type), bytes ? count : 0);
    SHOW("%s: size %d, lb %ld, extent %ld, packed %08x, unpacked %08x", name, bytes, (long)lb,
         (long)extent, digest(packed, len), digest(memory, sizeof memory));
}

TEST(derived_datatypes_select_the_right_bytes) {
    MPI_Datatype t[12];
    MPI_Type_contiguous(5, MPI_SHORT_INT, t);
    try_out("contiguous pairs", t[0], 3000);
    MPI_Type_vector(7, 3, 5, MPI_SHORT, t + 1);
    try_out("vector", t[1], 5000);
    MPI_Type_vector(4, 1, -3, t[1], t + 2);
    try_out("backward vector of vectors", t[2], 2);
    MPI_Type_indexed(4, (int[]){2, 0, 1, 3}, (int[]){5, 100, -2, 7}, MPI_DOUBLE, t + 3);
    try_out("indexed", t[3], 9);
    MPI_Type_create_indexed_block(3, 2, (int[]){4, 0, 2}, t[0], t + 4);
    try_out("indexed block", t[4], 11);
    MPI_Type_create_struct(3, (int[]){1, 2, 3}, (MPI_Aint[]){0, 8, 24},
                           (MPI_Datatype[]){MPI_CHAR, MPI_DOUBLE, MPI_CHAR}, t + 5);
    try_out("padded struct", t[5], 10000);
    MPI_Type_create_resized(t[1], -4, 100, t + 6);
    try_out("resized", t[6], 4);
    MPI_Type_contiguous(3, t[6], t + 7);
    MPI_Type_free(t + 6);
    try_out("of a freed type", t[7], 2);
    MPI_Type_create_resized(MPI_INT, 0, -8, t + 6);
    try_out("negative extent", t[6], 6);
    MPI_Type_dup(t[3], t + 8);
    try_out("duplicate", t[8], 1);
    MPI_Type_contiguous(0, MPI_INT, t + 9);
    try_out("empty", t[9], 5);
    MPI_Type_indexed(1, (int[]){50}, (int[]){3}, MPI_INT, t + 10);
    try_out("one displaced run", t[10], 1000);
    MPI_Type_vector(3, 40000, 40001, MPI_FLOAT, t + 11);
    try_out("long runs", t[11], 1);
    FOR(i, LEN(t)) MPI_Type_free(t + i);
    CHECK(t[0] == MPI_DATATYPE_NULL);
}

TEST(datatypes_of_many_blocks_or_levels_select_the_right_bytes) {
    enum { BLOCKS = 3000 };
    static int lens[BLOCKS], places[BLOCKS];
    static MPI_Aint offsets[BLOCKS];
    static MPI_Datatype kinds[BLOCKS];
    MPI_Datatype t[6], inner;
    MPI_Type_create_resized(MPI_SHORT, 0, 6, t);
    FOR(i, BLOCKS) {
        lens[i] = i % 4, places[i] = 3 * (i * 7 % BLOCKS), offsets[i] = 8 * places[i];
        kinds[i] = i % 100 < 40 ? MPI_SHORT_INT : i % 100 < 45 ? MPI_DOUBLE_INT : i % 2 ? MPI_INT : MPI_DOUBLE;
    }
    MPI_Type_indexed(BLOCKS, lens, places, MPI_INT, t + 1);
    try_out("many runs", t[1], 5);
    MPI_Type_indexed(BLOCKS, lens, places, t[0], t + 2);
    try_out("many blocks with gaps", t[2], 5);
    MPI_Type_create_indexed_block(BLOCKS, 2, places, MPI_SHORT_INT, t + 3);
    try_out("many blocks of pairs", t[3], 3);
    MPI_Type_create_struct(BLOCKS, lens, offsets, kinds, t + 4);
    try_out("many fields", t[4], 3);
    MPI_Type_dup(MPI_INT, t + 5);
    FOR(level, 12) {
        inner = t[5];
        MPI_Type_indexed(2, (int[]){1, 1}, (int[]){level % 3 ? 1 : 2, 0}, inner, t + 5);
        MPI_Type_free(&inner);
    }
    try_out("many levels", t[5], 2);
    FOR(i, LEN(t)) MPI_Type_free(t + i);
}

TEST(a_datatype_may_hold_addresses_and_be_freed_while_in_use) {
    int whole = -1, *out = pattern(rank, 3);
    static int part[2];
    MPI_Aint places[2];
    MPI_Datatype type;
    MPI_Request request;
    MPI_Get_address(&whole, places);
    MPI_Get_address(part, places + 1);
    EQ(MPI_Aint_add(places[0], MPI_Aint_diff(places[1], places[0])), places[1]);
    MPI_Type_create_struct(2, (int[]){1, 2}, places, (MPI_Datatype[]){MPI_INT, MPI_INT}, &type);
    MPI_Type_commit(&type);
    MPI_Irecv(MPI_BOTTOM, 1, type, prev, 0, WORLD, &request);
    MPI_Type_free(&type);
    MPI_Barrier(WORLD);
    MPI_Send(out, 3, MPI_INT, next, 0, WORLD);
    MPI_Wait(&request, IGNORE);
    CHECK(is_pattern((int[]){whole, part[0], part[1]}, prev, 3));
    free(out);
}

TEST(a_size_beyond_an_int_is_undefined) {
    MPI_Datatype big;
    MPI_Aint lb, extent;
    int bytes;
    MPI_Type_vector(1 << 20, 1 << 10, 1 << 11, MPI_INT, &big);
    MPI_Type_size(big, &bytes);
    MPI_Type_get_extent(big, &lb, &extent);
    SHOW("huge: size %d, extent %ld", bytes, (long)extent);
    MPI_Type_free(&big);
}
