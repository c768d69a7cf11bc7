/* The part of tagwire.c that is about datatypes and operations: what the standard leaves open, and
 * what MPICH 5.0.2 does not check or gets wrong. */
#include "check.h"
#include <math.h>
#include <wchar.h>

#define REFUSES(call, class, words)                                                                \
    do {                                                                                           \
        char text[MPI_MAX_ERROR_STRING];                                                           \
        int code = call, text_len;                                                                 \
        MPI_Error_string(code, text, &text_len);                                                   \
        FAILS(code, class);                                                                        \
        CHECK(strstr(text, words));                                                                \
    } while (0)

static void errors_name_datatypes_and_operations(void) {
    MPI_Datatype type;
    int x[4] = {0}, y[4] = {0};
    REFUSES(MPI_Reduce_local(x, y, 1, MPI_BYTE, MPI_SUM), MPI_ERR_OP,
            "MPI_SUM does not apply to MPI_BYTE");
    REFUSES(MPI_Reduce_local(x, y, 1, MPI_INTEGER, MPI_LOR), MPI_ERR_OP,
            "MPI_LOR does not apply to MPI_INTEGER");
    REFUSES(MPI_Reduce_local(x, y, 1, MPI_INT, MPI_REPLACE), MPI_ERR_OP,
            "MPI_REPLACE applies to windows");
    REFUSES(MPI_Send(x, 1, MPI_DATATYPE_NULL, 0, 0, WORLD), MPI_ERR_TYPE, "MPI_DATATYPE_NULL");
    MPI_Type_vector(2, 1, 2, MPI_INT, &type);
    REFUSES(MPI_Send(x, 1, type, 0, 0, WORLD), MPI_ERR_TYPE,
            "from MPI_Type_vector has not been committed");
    REFUSES(MPI_Type_get_contents(type, 2, 0, 1, x, NULL, &type), MPI_ERR_ARG,
            "room for 3 integers");
    MPI_Type_commit(&type);
    MPI_Type_set_name(type, "column  ");
    REFUSES(MPI_Reduce_local(x, y, 1, type, MPI_MAX), MPI_ERR_OP,
            "MPI_MAX does not apply to column");
    MPI_Type_free(&type);
    MPI_Type_create_resized_c(MPI_INT, 0, 8, &type);
    REFUSES(MPI_Type_get_envelope(type, x, x + 1, x + 2, x + 3), MPI_ERR_TYPE, "_c form");
    MPI_Type_free(&type);
    MPI_Type_create_f90_real(6, 30, &type);
    REFUSES(MPI_Type_free(&type), MPI_ERR_TYPE, "from MPI_Type_create_f90_real is predefined");
}

static void arrays_are_checked(void) {
    MPI_Datatype type;
    static const MPI_Count bad[][3] = {
        {4, 5, 0}, {4, 2, 3}, {4, 2, -1}, {4, -1, 0}, {0, 0, 0}, {4, 2, INT64_MAX},
    };
    FOR(i, LEN(bad))
        FAILS(MPI_Type_create_subarray_c(1, bad[i], bad[i] + 1, bad[i] + 2, MPI_ORDER_C, MPI_INT,
                                         &type), MPI_ERR_ARG);
    int one = 1, block = MPI_DISTRIBUTE_BLOCK;
    FAILS(MPI_Type_create_subarray(1, &one, &one, (int[]){0}, 0, MPI_INT, &type), MPI_ERR_ARG);
    FAILS(MPI_Type_create_subarray(0, &one, &one, &one, MPI_ORDER_C, MPI_INT, &type), MPI_ERR_ARG);
#define DARRAY(who, len, darg, processes)                                                          \
    MPI_Type_create_darray_c(2, who, 1, (MPI_Count[]){len}, &block, (int[]){darg},                 \
                             (int[]){processes}, MPI_ORDER_C, MPI_INT, &type)
    REFUSES(DARRAY(0, 8, 3, 2), MPI_ERR_ARG, "2 blocks of 3 do not cover 8");
    FAILS(DARRAY(0, 8, 4, 3), MPI_ERR_ARG);
    FAILS(DARRAY(0, 8, 0, 2), MPI_ERR_ARG);
    FAILS(DARRAY(2, 8, 4, 2), MPI_ERR_RANK);
    FAILS(DARRAY(0, INT64_MAX, MPI_DISTRIBUTE_DFLT_DARG, 2), MPI_ERR_COUNT);
}

static void packing_stays_inside_its_buffer(void) {
    char packed[8] = "unused";
    int position = 1, word = 5;
    MPI_Aint at = 1;
    FAILS(MPI_Pack(&word, 1, MPI_INT, packed, 4, &position, WORLD), MPI_ERR_TRUNCATE);
    FAILS(MPI_Unpack(packed, 4, &position, &word, 1, MPI_INT, WORLD), MPI_ERR_TRUNCATE);
    FAILS(MPI_Pack(&word, 1, MPI_INT, packed, 8, &(int){-1}, WORLD), MPI_ERR_ARG);
    FAILS(MPI_Pack(&word, 1, MPI_INT, NULL, 8, &position, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Pack_external("external32", &word, 1, MPI_INT, packed, 4, &at), MPI_ERR_TRUNCATE);
    FAILS(MPI_Unpack_external("external32", packed, 4, &at, &word, 1, MPI_INT), MPI_ERR_TRUNCATE);
    FAILS(MPI_Pack_external("native", &word, 1, MPI_INT, packed, 8, &at),
          MPI_ERR_UNSUPPORTED_DATAREP);
    REFUSES(MPI_Pack_external("external32", &(long){1L << 31}, 1, MPI_LONG, packed, 8, &at),
            MPI_ERR_CONVERSION, "MPI_LONG");
    CHECK(position == 1 && at == 1 && word == 5 && !strcmp(packed, "unused"));
}

/* The message is long enough that its values straddle the pieces in which it is converted. */
static void external32_converts_each_field(void) {
    enum { COUNT = 40000, LEN32 = 11 };
    struct field { char letter; long number; wchar_t wide; int truth; };
    static struct field out[COUNT], in[COUNT];
    static char packed[LEN32 * COUNT];
    MPI_Aint places[4], position = 0;
    MPI_Datatype type;
    void *fields[] = {&out->letter, &out->number, &out->wide, &out->truth};
    FOR(i, 4) places[i] = (char *)fields[i] - (char *)out;
    MPI_Type_create_struct(4, (int[]){1, 1, 1, 1}, places,
                           (MPI_Datatype[]){MPI_CHAR, MPI_LONG, MPI_WCHAR, MPI_LOGICAL}, &type);
    MPI_Type_commit(&type);
    FOR(i, COUNT) out[i] = (struct field){'a' + i % 26, -i, 0x20ac + i, i << 8};
    EQ(MPI_Pack_external("external32", out, COUNT, type, packed, sizeof packed, &position),
       MPI_SUCCESS);
    EQ(position, sizeof packed);
    CHECK(!memcmp(packed + LEN32, "b\xff\xff\xff\xff\x20\xad\0\0\1\0", LEN32));
    position = 0;
    MPI_Unpack_external("external32", packed, sizeof packed, &position, in, COUNT, type);
    FOR(i, COUNT) {
        CHECK(in[i].letter == out[i].letter && in[i].number == -i && in[i].wide == out[i].wide);
        EQ(in[i].truth, i > 0);
    }

    MPI_Status status;
    int count;
    MPI_Status_set_elements(&status, type, 6);
    EQ(count_of(&status, MPI_BYTE), 17 + 9);
    MPI_Get_elements(&status, type, &count);
    EQ(count, 6);
    MPI_Type_free(&type);
}

/* C has no portable names for these, so the operands are given in external32. */
static void unusual_sizes_have_their_operations(void) {
    static const struct {
        MPI_Datatype type;
        MPI_Op op;
        char operands[2][32], result[32];
    } cases[] = {
        {MPI_REAL2, MPI_SUM, {"\x3e", "\x40"}, "\x43"},
        {MPI_COMPLEX4, MPI_PROD, {"\0\0\x40", "\0\0\x40"}, "\xc4"},
        {MPI_REAL16, MPI_SUM, {"\x3f\xff\x80", "\x40"}, "\x40\0\xc0"},
        {MPI_REAL16, MPI_MIN, {"\xbf\xff", "\x40"}, "\xbf\xff"},
        {MPI_COMPLEX32, MPI_PROD, {"\x40", "\x40"}, "\x40\1"},
        {MPI_INTEGER16, MPI_MAX, {"\x80", "\1"}, "\1"},
        {MPI_LOGICAL16, MPI_LXOR, {"\1", "\0\1"}, ""},
    };
    FOR(i, LEN(cases)) {
        _Alignas(16) char values[2][32], result[32] = {0};
        FOR(j, 2) MPI_Unpack_external("external32", cases[i].operands[j], 32, &(MPI_Aint){0},
                                      values[j], 1, cases[i].type);
        EQ(MPI_Reduce_local(values[0], values[1], 1, cases[i].type, cases[i].op), MPI_SUCCESS);
        MPI_Pack_external("external32", values[1], 1, cases[i].type, result, 32, &(MPI_Aint){0});
        CHECK(!memcmp(result, cases[i].result, 32));
    }
    long double left[] = {NAN, 1}, right[] = {1, NAN};
    MPI_Reduce_local(left, right, 2, MPI_LONG_DOUBLE, MPI_MIN);
    CHECK(isnan(right[0]) && isnan(right[1]));
}

static MPI_Datatype in_use, same_handle;

static void free_and_add(void *left, void *right, int *len, MPI_Datatype *type) {
    int bytes = 0;
    if (in_use != MPI_DATATYPE_NULL) MPI_Type_free(&in_use);
    MPI_Type_size(*type, &bytes);
    CHECK(*type == same_handle && bytes == 2 * sizeof(int));
    FOR(i, 2 * *len) ((int *)right)[i] += ((int *)left)[i];
}

static void a_reduction_keeps_its_datatype(void) {
    int in[] = {1, rank}, out[2];
    MPI_Op op;
    MPI_Op_create(free_and_add, 1, &op);
    MPI_Type_contiguous(2, MPI_INT, &in_use);
    MPI_Type_commit(&in_use);
    same_handle = in_use;
    MPI_Allreduce(in, out, 1, in_use, op, WORLD);
    CHECK(out[0] == 2 && out[1] == 1);
    if (in_use != MPI_DATATYPE_NULL) MPI_Type_free(&in_use);
    FAILS(MPI_Type_size(same_handle, out), MPI_ERR_TYPE);
    MPI_Op_free(&op);
}

static void datatypes(void) {
    handle_errors(MPI_ERRORS_RETURN);
    errors_name_datatypes_and_operations();
    arrays_are_checked();
    packing_stays_inside_its_buffer();
    external32_converts_each_field();
    unusual_sizes_have_their_operations();
    a_reduction_keeps_its_datatype();
}
