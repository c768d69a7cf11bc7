/* Reading and changing a status, and counting basic elements. */
#include "../check.h"

static int elements_of(const MPI_Status *status, MPI_Datatype datatype) {
    MPI_Count wide[2];
    int count;
    MPI_Get_elements(status, datatype, &count);
    MPI_Get_elements_c(status, datatype, wide);
    MPI_Get_elements_x(status, datatype, wide + 1);
    CHECK(wide[0] == count && wide[1] == count);
    return count;
}

TEST(statuses_count_the_basic_elements_of_a_partial_message) {
    static char out[200], in[400];
    MPI_Datatype inner, outer;
    MPI_Status status;
    MPI_Type_create_struct(2, (int[]){1, 2}, (MPI_Aint[]){0, 8},
                           (MPI_Datatype[]){MPI_SHORT, MPI_DOUBLE}, &inner);
    MPI_Type_create_struct(2, (int[]){3, 2}, (MPI_Aint[]){0, 16}, (MPI_Datatype[]){MPI_INT, inner},
                           &outer);
    MPI_Type_commit(&outer);
    static const int sizes[] = {4, 4, 4, 2, 8, 8, 2, 8, 8};
    int len = 0;
    FOR(count, 2 * LEN(sizes) + 2) {
        MPI_Sendrecv(out, len, MPI_BYTE, next, 0, in, 3, outer, prev, 0, WORLD, &status);
        EQ(elements_of(&status, outer), count);
        EQ(count_of(&status, outer), count % LEN(sizes) ? MPI_UNDEFINED : count / LEN(sizes));
        len += sizes[count % LEN(sizes)];
    }
    MPI_Sendrecv(out, 3, MPI_DOUBLE_INT, next, 0, in, 3, MPI_DOUBLE_INT, prev, 0, WORLD, &status);
    EQ(elements_of(&status, MPI_DOUBLE_INT), 6);
    EQ(elements_of(&status, MPI_INT), 9);
    EQ(elements_of(&status, MPI_C_FLOAT_COMPLEX), MPI_UNDEFINED);
    MPI_Type_free(&inner), MPI_Type_free(&outer);
}

TEST(statuses_give_back_what_was_set) {
    MPI_Status status;
    MPI_Count wide;
    int got;
    MPI_Sendrecv(NULL, 0, MPI_INT, next, 7, NULL, 0, MPI_INT, prev, 7, WORLD, &status);
    MPI_Status_set_error(&status, MPI_ERR_TAG);
    FOR(i, 2) {
        MPI_Status_set_cancelled(&status, !i);
        MPI_Status_set_elements(&status, MPI_SHORT, 6 + i);
        MPI_Test_cancelled(&status, &got);
        EQ(got, !i);
        EQ(elements_of(&status, MPI_SHORT), 6 + i);
        EQ(count_of(&status, MPI_INT), i ? MPI_UNDEFINED : 3);
    }
    FOR(i, 2) {
        (i ? MPI_Status_set_elements_x : MPI_Status_set_elements_c)(&status, MPI_INT,
                                                                    (1LL << 33) + i);
        MPI_Get_elements_c(&status, MPI_INT, &wide);
        MPI_Get_elements(&status, MPI_INT, &got);
        CHECK(wide == (1LL << 33) + i && got == MPI_UNDEFINED);
    }
    MPI_Status_get_source(&status, &got);
    EQ(got, prev);
    MPI_Status_get_tag(&status, &got);
    EQ(got, 7);
    MPI_Status_get_error(&status, &got);
    EQ(got, MPI_ERR_TAG);
}
