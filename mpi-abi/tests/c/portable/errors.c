/* Bad arguments and failed operations, under MPI_ERRORS_RETURN. */
#include "../check.h"

TEST(bad_arguments_give_their_class) {
    int x = 0, y;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Datatype type = MPI_INT;
    MPI_Comm comm = WORLD;
    MPI_Op op = MPI_SUM;
    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Send(&x, -1, MPI_INT, 0, 0, WORLD), MPI_ERR_COUNT);
    FAILS(MPI_Send_c(&x, -1, MPI_INT, 0, 0, WORLD), MPI_ERR_COUNT);
    FAILS(MPI_Send(&x, 1, MPI_DATATYPE_NULL, 0, 0, WORLD), MPI_ERR_TYPE);
    FAILS(MPI_Send(&x, 1, MPI_INT, size, 0, WORLD), MPI_ERR_RANK);
    FAILS(MPI_Send(&x, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD), MPI_ERR_RANK);
    FAILS(MPI_Send(&x, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD), MPI_ERR_TAG);
    FAILS(MPI_Send(&x, 1, MPI_INT, 0, 0, MPI_COMM_NULL), MPI_ERR_COMM);
    FAILS(MPI_Recv(&x, 1, MPI_INT, -7, 0, WORLD, IGNORE), MPI_ERR_RANK);
    FAILS(MPI_Recv(&x, 1, MPI_INT, 0, -7, WORLD, IGNORE), MPI_ERR_TAG);
    FAILS(MPI_Isend(&x, 1, MPI_INT, 0, 0, WORLD, NULL), MPI_ERR_ARG);
    FAILS(MPI_Irecv(&x, 1, MPI_INT, 0, 0, WORLD, NULL), MPI_ERR_ARG);
    FAILS(MPI_Start(&request), MPI_ERR_REQUEST);
    FAILS(MPI_Request_free(&request), MPI_ERR_REQUEST);
    FAILS(MPI_Waitall(-1, &request, MPI_STATUSES_IGNORE), MPI_ERR_COUNT);
    FAILS(MPI_Bcast(&x, 1, MPI_INT, size, WORLD), MPI_ERR_ROOT);
    FAILS(MPI_Allreduce(&x, &y, 1, MPI_INT, MPI_OP_NULL, WORLD), MPI_ERR_OP);
    FAILS(MPI_Allreduce(&x, &y, 1, MPI_FLOAT, MPI_BAND, WORLD), MPI_ERR_OP);
    FAILS(MPI_Allreduce(&x, &y, 1, MPI_INT, MPI_MAXLOC, WORLD), MPI_ERR_OP);
    FAILS(MPI_Allreduce(&x, &x, 1, MPI_INT, MPI_SUM, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Allreduce(&x, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, WORLD), MPI_ERR_BUFFER);
    FAILS(MPI_Op_free(&op), MPI_ERR_OP);
    FAILS(MPI_Comm_rank(WORLD, NULL), MPI_ERR_ARG);
    FAILS(MPI_Comm_free(&comm), MPI_ERR_COMM);
    FAILS(MPI_Comm_set_attr(WORLD, MPI_TAG_UB, &x), MPI_ERR_KEYVAL);
    FAILS(MPI_Comm_delete_attr(WORLD, MPI_KEYVAL_INVALID), MPI_ERR_KEYVAL);
    FAILS(MPI_Group_translate_ranks(MPI_GROUP_NULL, 1, &x, MPI_GROUP_EMPTY, &y), MPI_ERR_GROUP);
    FAILS(MPI_Type_free(&type), MPI_ERR_TYPE);
    FAILS(MPI_Type_contiguous(-1, MPI_INT, &type), MPI_ERR_COUNT);
    FAILS(MPI_Type_vector(1, -1, 1, MPI_INT, &type), MPI_ERR_COUNT);
    MPI_Type_contiguous(1, MPI_INT, &type);
    FAILS(MPI_Send(&x, 1, type, 0, 0, WORLD), MPI_ERR_TYPE);
    MPI_Type_free(&type);
}

TEST(truncation_is_raised_on_the_communicator_of_the_receive) {
    int *out = pattern(rank, 100000), in[3] = {0, 0, -1};
    MPI_Request requests[3];
    MPI_Status statuses[3];
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Isend(out, 100000, MPI_INT, next, 5, WORLD, requests);
    FAILS(MPI_Recv(in, 2, MPI_INT, prev, 5, WORLD, statuses), MPI_ERR_TRUNCATE);
    CHECK(statuses->MPI_SOURCE == prev && statuses->MPI_TAG == 5 && in[2] == -1);
    EQ(MPI_Wait(requests, IGNORE), MPI_SUCCESS);

    handle_errors(MPI_ERRORS_RETURN);
    FOR(i, 2) MPI_Irecv(in + i, 1, MPI_INT, prev, i, WORLD, requests + i);
    FOR(i, 2) MPI_Send(out, 1 + i, MPI_INT, next, i, WORLD);
    FOR(i, 2) statuses[i].MPI_ERROR = 77;
    FAILS(MPI_Waitall(2, requests, statuses), MPI_ERR_IN_STATUS);
    FAILS(statuses[0].MPI_ERROR, MPI_SUCCESS);
    FAILS(statuses[1].MPI_ERROR, MPI_ERR_TRUNCATE);
    CHECK(is_pattern(in, prev, 1) && in[2] == -1);
    free(out);
}
