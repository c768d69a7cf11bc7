/* Completing, cancelling, freeing and restarting requests. */
#include "../check.h"

static int is_cancelled(const MPI_Status *status) {
    int flag;
    MPI_Test_cancelled(status, &flag);
    return flag;
}

static void is_empty(MPI_Status *status) {
    CHECK(status->MPI_SOURCE == MPI_ANY_SOURCE && status->MPI_TAG == MPI_ANY_TAG);
    CHECK(count_of(status, MPI_BYTE) == 0 && !is_cancelled(status));
    memset(status, 1, sizeof *status);
}

TEST(null_and_inactive_requests_are_passed_over) {
    MPI_Request requests[2] = {MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    int flag, index, count, indices[2];
    MPI_Recv_init(&flag, 1, MPI_INT, prev, 0, WORLD, requests + 1);
    FOR(i, 2) {
        MPI_Wait(requests + i, statuses);
        is_empty(statuses);
        MPI_Test(requests + i, &flag, statuses);
        CHECK(flag);
        is_empty(statuses);
        MPI_Request_get_status(requests[i], &flag, statuses);
        CHECK(flag);
        is_empty(statuses);
    }
    MPI_Waitany(2, requests, &index, statuses);
    EQ(index, MPI_UNDEFINED);
    MPI_Testany(2, requests, &index, &flag, statuses);
    CHECK(flag && index == MPI_UNDEFINED);
    MPI_Waitsome(2, requests, &count, indices, statuses);
    EQ(count, MPI_UNDEFINED);
    MPI_Testsome(2, requests, &count, indices, statuses);
    EQ(count, MPI_UNDEFINED);
    MPI_Waitall(2, requests, statuses);
    FOR(i, 2) is_empty(statuses + i);
    MPI_Waitall(0, NULL, MPI_STATUSES_IGNORE);
    MPI_Request_free(requests + 1);
    CHECK(requests[1] == MPI_REQUEST_NULL);
}

TEST(any_and_some_complete_only_what_is_over) {
    MPI_Request requests[6];
    MPI_Status statuses[6];
    int in[6], flag, index, count, indices[6];
    FOR(i, 6) MPI_Irecv(in + i, 1, MPI_INT, 0, i, MPI_COMM_SELF, requests + i);
    MPI_Testany(6, requests, &index, &flag, statuses);
    CHECK(!flag && index == MPI_UNDEFINED);
    MPI_Testsome(6, requests, &count, indices, statuses);
    EQ(count, 0);

    MPI_Send(&rank, 1, MPI_INT, 0, 3, MPI_COMM_SELF);
    MPI_Waitany(6, requests, &index, statuses);
    CHECK(index == 3 && statuses->MPI_TAG == 3 && statuses->MPI_SOURCE == 0);
    MPI_Send(&rank, 1, MPI_INT, 0, 2, MPI_COMM_SELF);
    do MPI_Testany(6, requests, &index, &flag, statuses);
    while (!flag);
    CHECK(index == 2 && requests[2] == MPI_REQUEST_NULL);

    FOR(i, 2) MPI_Send(&rank, 1, MPI_INT, 0, 4 + i, MPI_COMM_SELF);
    do MPI_Request_get_status(requests[5], &flag, statuses);
    while (!flag);
    MPI_Testall(6, requests, &flag, statuses);
    CHECK(!flag && requests[5] != MPI_REQUEST_NULL);
    MPI_Waitsome(6, requests, &count, indices, statuses);
    CHECK(count == 2 && indices[0] + indices[1] == 9 && statuses[1].MPI_TAG == indices[1]);

    FOR(i, 2) MPI_Send(&rank, 1, MPI_INT, 0, i, MPI_COMM_SELF);
    do MPI_Testall(6, requests, &flag, statuses);
    while (!flag);
    FOR(i, 6) CHECK(in[i] == rank && requests[i] == MPI_REQUEST_NULL);
}

TEST(a_receive_is_cancelled_or_delivered_never_both) {
    MPI_Request request;
    MPI_Status status;
    int got = -1, flag;
    MPI_Irecv(&got, 1, MPI_INT, prev, 0, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(is_cancelled(&status) && got == -1);
    MPI_Barrier(WORLD);

    MPI_Irecv(&got, 1, MPI_INT, prev, 0, WORLD, &request);
    MPI_Send(&rank, 1, MPI_INT, next, 0, WORLD);
    do MPI_Request_get_status(request, &flag, IGNORE);
    while (!flag);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(!is_cancelled(&status) && got == prev);
}

TEST(a_freed_request_still_moves_its_data) {
    static int in[20], out[20];
    MPI_Request request;
    FOR(i, 20) {
        MPI_Irecv(in + i, 1, MPI_INT, prev, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    FOR(i, 20) {
        out[i] = i + 1;
        (i & 1 ? MPI_Issend : MPI_Isend)(out + i, 1, MPI_INT, next, 0, WORLD, &request);
        MPI_Request_free(&request);
        CHECK(request == MPI_REQUEST_NULL);
    }
    FOR(i, 20) {
        while (!in[i]) MPI_Iprobe(prev, 1, WORLD, &(int){0}, IGNORE);
        EQ(in[i], i + 1);
    }
}

TEST(persistent_requests_start_again_and_again) {
    int (*const init[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init, MPI_Bsend_init};
    char attached[4 * (4 + MPI_BSEND_OVERHEAD)];
    MPI_Request requests[8];
    MPI_Status statuses[8];
    int in[4], out;
    MPI_Buffer_attach(attached, sizeof attached);
    FOR(i, 4) MPI_Recv_init(in + i, 1, MPI_INT, prev, i, WORLD, requests + i);
    FOR(i, 4) init[i](&out, 1, MPI_INT, next, i, WORLD, requests + 4 + i);
    MPI_Start(requests);
    MPI_Cancel(requests);
    MPI_Wait(requests, statuses);
    CHECK(is_cancelled(statuses));
    FOR(round, 3) {
        out = 10 * rank + round;
        MPI_Startall(4, requests);
        MPI_Barrier(WORLD);
        FOR(i, 4) MPI_Start(requests + 4 + i);
        MPI_Waitall(8, requests, statuses);
        FOR(i, 4) CHECK(in[i] == 10 * prev + round && !is_cancelled(statuses + i));
    }
    FOR(i, 8) MPI_Request_free(requests + i);
    MPI_Buffer_detach(&(void *){NULL}, &out);
}
