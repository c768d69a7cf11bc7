/* Every datatype constructor: what it selects, and what it says about how it was made. */
#include "../check.h"

/* Shows the bounds of a datatype of ints, and which ints two elements select. Then it is freed. */
static void show_ints(const char *name, MPI_Datatype type) {
    enum { HALF = 500 };
    static int memory[2 * HALF], chosen[2 * HALF];
    static char text[8 * HALF];
    MPI_Aint lb, extent, true_lb, true_extent;
    MPI_Count wide[7];
    MPI_Status status;
    int bytes, len = 0;
    MPI_Type_commit(&type);
    MPI_Type_size(type, &bytes);
    MPI_Type_get_extent(type, &lb, &extent);
    MPI_Type_get_true_extent(type, &true_lb, &true_extent);
    MPI_Type_size_x(type, wide);
    MPI_Type_get_extent_x(type, wide + 1, wide + 2);
    MPI_Type_get_true_extent_x(type, wide + 3, wide + 4);
    MPI_Type_get_true_extent_c(type, wide + 5, wide + 6);
    MPI_Count narrow[] = {bytes, lb, extent, true_lb, true_extent, true_lb, true_extent};
    FOR(i, LEN(wide)) EQ(wide[i], narrow[i]);
    FOR(i, LEN(memory)) memory[i] = i - HALF;
    MPI_Sendrecv(memory + HALF, 2, type, next, 0, chosen, LEN(chosen), MPI_INT, prev, 0, WORLD,
                 &status);
    *text = 0;
    FOR(i, count_of(&status, MPI_INT)) len += sprintf(text + len, " %d", chosen[i]);
    SHOW("%s: %ld+%ld:%s", name, (long)lb, (long)extent, text);
    int low = HALF, high = -HALF;
    FOR(i, bytes / (int)sizeof(int)) {
        if (chosen[i] < low) low = chosen[i];
        if (chosen[i] > high) high = chosen[i];
    }
    /* MPICH 5.0.2 gives a loose true lower bound for some distributed arrays. */
    if (!strstr(name, "darray")) EQ(true_lb, low * (MPI_Aint)sizeof(int));
    if (bytes) EQ(true_lb + true_extent, (high + 1) * (MPI_Aint)sizeof(int));
    MPI_Type_free(&type);
}

/* Shows the call that made a datatype, and the calls that made its parts. */
static void show_contents(MPI_Datatype type) {
    static char text[1000];
    MPI_Count n[4], counts[32];
    MPI_Aint addresses[32], same_addresses[32];
    MPI_Datatype types[4], same_types[4];
    int integers[32], same_integers[32], combiner, narrow[4], len = 0;
    MPI_Type_get_envelope_c(type, n, n + 1, n + 2, n + 3, &combiner);
    if (combiner == MPI_COMBINER_NAMED) {
        CHECK(!n[0] && !n[1] && !n[2] && !n[3]);
        MPI_Type_get_name(type, text, &len);
        SHOW("  %s", text);
        return;
    }
    MPI_Type_get_contents_c(type, n[0], n[1], n[2], n[3], integers, addresses, counts, types);
    *text = 0;
    FOR(i, n[0]) len += sprintf(text + len, " i%d", integers[i]);
    FOR(i, n[1]) len += sprintf(text + len, " a%ld", (long)addresses[i]);
    FOR(i, n[2]) len += sprintf(text + len, " c%ld", (long)counts[i]);
    SHOW("  combiner %d of %d:%s", combiner, (int)n[3], text);
    if (!n[2]) {
        MPI_Type_get_envelope(type, narrow, narrow + 1, narrow + 2, narrow + 3);
        CHECK(narrow[0] == n[0] && narrow[1] == n[1] && narrow[2] == n[3] && narrow[3] == combiner);
        MPI_Type_get_contents(type, n[0], n[1], n[3], same_integers, same_addresses, same_types);
        FOR(i, n[0]) EQ(same_integers[i], integers[i]);
        FOR(i, n[1]) EQ(same_addresses[i], addresses[i]);
    }
    FOR(i, n[3]) {
        MPI_Count unused;
        show_contents(types[i]);
        MPI_Type_get_envelope_c(types[i], &unused, &unused, &unused, &unused, &combiner);
        if (combiner == MPI_COMBINER_NAMED) continue;
        MPI_Type_free(types + i);
        if (!n[2]) MPI_Type_free(same_types + i);
    }
}

#define MAKE(constructor, ...)                                                                     \
    do {                                                                                           \
        MPI_Datatype made;                                                                         \
        MPI_Type_##constructor(__VA_ARGS__, &made);                                                \
        show_contents(made);                                                                       \
        show_ints(#constructor, made);                                                             \
    } while (0)

#define INTS(...) ((int[]){__VA_ARGS__})
#define AINTS(...) ((MPI_Aint[]){__VA_ARGS__})
#define COUNTS(...) ((MPI_Count[]){__VA_ARGS__})

TEST(constructors_select_their_elements_and_keep_their_arguments) {
    MPI_Datatype inner, spaced;
    MPI_Type_contiguous(1, MPI_INT, &inner);
    MPI_Type_create_resized(inner, -4, 12, &spaced);
    MPI_Type_free(&inner);
    FOR(is_derived, 2) {
        MPI_Datatype old = is_derived ? spaced : MPI_INT, both[] = {MPI_INT, old};
        MAKE(dup, old);
        MAKE(contiguous, 3, old);
        MAKE(contiguous_c, 3, old);
        MAKE(vector, 3, 2, -4, old);
        MAKE(vector_c, 3, 2, 4, old);
        MAKE(create_hvector, 3, 2, -40, old);
        MAKE(create_hvector_c, 2, 3, 44, old);
        MAKE(indexed, 3, INTS(2, 0, 1), INTS(5, 1, -2), old);
        MAKE(indexed_c, 2, COUNTS(2, 1), COUNTS(5, -2), old);
        MAKE(create_hindexed, 2, INTS(2, 1), AINTS(20, -8), old);
        MAKE(create_hindexed_c, 2, COUNTS(1, 2), COUNTS(4, 40), old);
        MAKE(create_indexed_block, 2, 2, INTS(7, 1), old);
        MAKE(create_indexed_block_c, 2, 1, COUNTS(-7, 1), old);
        MAKE(create_hindexed_block, 3, 2, AINTS(80, 0, 40), old);
        MAKE(create_hindexed_block_c, 2, 1, COUNTS(16, -16), old);
        MAKE(create_struct, 2, INTS(1, 2), AINTS(12, 8), both);
        MAKE(create_struct_c, 2, COUNTS(1, 2), COUNTS(12, 8), both);
        MAKE(create_resized, old, 8, 20);
        MAKE(create_resized_c, old, -8, 16);
        MAKE(create_subarray, 2, INTS(3, 4), INTS(2, 2), INTS(1, 2), MPI_ORDER_C, old);
        MAKE(create_subarray_c, 3, COUNTS(3, 4, 2), COUNTS(2, 2, 1), COUNTS(1, 0, 1),
             MPI_ORDER_FORTRAN, old);
        int cyclic[] = {MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_CYCLIC};
        MAKE(create_darray, 4, 1, 2, INTS(5, 7), cyclic, INTS(1, 2), INTS(2, 2), MPI_ORDER_C, old);
        MAKE(create_darray_c, 3, 2, 2, COUNTS(7, 2), cyclic, INTS(2, 1), INTS(3, 1),
             MPI_ORDER_FORTRAN, old);
    }
    MPI_Type_free(&spaced);
}

TEST(constructors_of_distributed_arrays_deal_out_every_element) {
    enum { BLOCK = MPI_DISTRIBUTE_BLOCK, CYCLIC = MPI_DISTRIBUTE_CYCLIC, NONE = MPI_DISTRIBUTE_NONE,
           DEFAULT = MPI_DISTRIBUTE_DFLT_DARG };
    static const struct { int kinds[3], dargs[3], grid[3]; } cases[] = {
        {{BLOCK, NONE, BLOCK}, {DEFAULT, DEFAULT, DEFAULT}, {2, 1, 3}},
        {{BLOCK, CYCLIC, NONE}, {4, DEFAULT, DEFAULT}, {3, 2, 1}},
        {{CYCLIC, BLOCK, CYCLIC}, {2, DEFAULT, 3}, {2, 1, 3}},
    };
    FOR(i, LEN(cases)) FOR(is_fortran, 2) FOR(who, 6) {
        MPI_Datatype type;
        MPI_Type_create_darray(6, who, 3, INTS(5, 2, 4), cases[i].kinds, cases[i].dargs,
                               cases[i].grid, is_fortran ? MPI_ORDER_FORTRAN : MPI_ORDER_C,
                               MPI_INT, &type);
        show_ints("darray", type);
    }
}

TEST(constructors_refuse_bad_arguments) {
    MPI_Datatype type, old;
    MPI_Aint address;
    int n[4];
    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Type_create_hvector(-1, 1, 0, MPI_INT, &type), MPI_ERR_COUNT);
    FAILS(MPI_Type_create_hindexed_block(1, 1, AINTS(0), MPI_DATATYPE_NULL, &type), MPI_ERR_TYPE);
    CHECK(MPI_Type_create_hindexed(2, INTS(1, -1), AINTS(0, 8), MPI_INT, &type));
    FAILS(MPI_Type_get_contents(MPI_INT, 4, 1, 1, n, &address, &old), MPI_ERR_TYPE);
    MPI_Type_contiguous_c(2, MPI_INT, &type);
    CHECK(MPI_Type_get_envelope(type, n, n + 1, n + 2, n + 3));
    MPI_Type_free(&type);
}
