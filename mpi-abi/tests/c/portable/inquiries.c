/* Asking about operations, and about what MPI_T has. */
#include "../check.h"

static void keep_right(void *left, void *right, int *len, MPI_Datatype *type) {
    (void)left, (void)right, (void)len, (void)type;
}

TEST(inquiries_about_operations) {
    MPI_Datatype pair;
    MPI_Op op;
    int commutes, x = 1, y = 2;
    FOR(i, 2) {
        MPI_Op_create(keep_right, i, &op);
        MPI_Op_commutative(op, &commutes);
        EQ(commutes, i);
        MPI_Op_free(&op);
    }
    MPI_Op_commutative(MPI_MAXLOC, &commutes);
    CHECK(commutes);
    MPI_Type_get_value_index(MPI_DOUBLE, MPI_INT, &pair);
    CHECK(pair == MPI_DOUBLE_INT);
    MPI_Type_get_value_index(MPI_INT, MPI_INT, &pair);
    CHECK(pair == MPI_2INT);
    MPI_Type_get_value_index(MPI_INT, MPI_FLOAT, &pair);
    CHECK(pair == MPI_DATATYPE_NULL);
    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Op_commutative(MPI_OP_NULL, &commutes), MPI_ERR_OP);
    FAILS(MPI_Allreduce(&x, &y, 1, MPI_INT, MPI_REPLACE, WORLD), MPI_ERR_OP);
    FAILS(MPI_Allreduce(&x, &y, 1, MPI_INT, MPI_NO_OP, WORLD), MPI_ERR_OP);
}

/* A category gives as many valid indices as it has room for, and writes no more. */
static void check_members(int (*get)(int, int, int[]), int category, int count, int limit) {
    int *indices = malloc((count + 1) * sizeof *indices);
    FOR(room, 2) {
        int len = room ? count : count / 2;
        indices[len] = -7;
        EQ(get(category, len, indices), MPI_SUCCESS);
        FOR(i, len) CHECK(indices[i] >= 0 && indices[i] < limit);
        EQ(indices[len], -7);
    }
    free(indices);
}

TEST(inquiries_about_categories_and_events) {
    char name[256];
    int categories, cvars, pvars, events, sources, index, stamp, n[4];
    MPI_Query_thread(n);
    MPI_T_init_thread(*n, n);
    MPI_T_category_get_num(&categories), MPI_T_cvar_get_num(&cvars), MPI_T_pvar_get_num(&pvars);
    MPI_T_event_get_num(&events), MPI_T_source_get_num(&sources);
    MPI_T_category_changed(&stamp);
    CHECK(categories > 0);
    FOR(i, categories) {
        int len = sizeof name;
        EQ(MPI_T_category_get_info(i, name, &len, NULL, NULL, n, n + 1, n + 2), MPI_SUCCESS);
        EQ(MPI_T_category_get_num_events(i, n + 3), MPI_SUCCESS);
        EQ(MPI_T_category_get_index(name, &index), MPI_SUCCESS);
        CHECK(index == i && len == (int)strlen(name) + 1);
        check_members(MPI_T_category_get_cvars, i, n[0], cvars);
        check_members(MPI_T_category_get_pvars, i, n[1], pvars);
        check_members(MPI_T_category_get_categories, i, n[2], categories);
        check_members(MPI_T_category_get_events, i, n[3], events);
    }
    MPI_T_category_changed(n);
    EQ(*n, stamp);
    EQ(MPI_T_category_get_cvars(categories, 1, n), MPI_T_ERR_INVALID_INDEX);
    EQ(MPI_T_category_get_index("no such category", &index), MPI_T_ERR_INVALID_NAME);
    EQ(MPI_T_event_get_index("no such event", &index), MPI_T_ERR_INVALID_NAME);
    EQ(MPI_T_source_get_timestamp(sources, &(MPI_Count){0}), MPI_T_ERR_INVALID_INDEX);
    MPI_T_finalize();
}
