/* MPI_THREAD_MULTIPLE. Without it, the same work is done in turn. */
#include "../check.h"
#include <pthread.h>

enum { THREADS = 3 };
static MPI_Comm parents[THREADS];

static int has_threads(void) {
    int level;
    MPI_Query_thread(&level);
    return level == MPI_THREAD_MULTIPLE;
}

static void *work(void *parent) {
    int tag = (MPI_Comm *)parent - parents, sum;
    MPI_Comm own;
    MPI_Comm_dup(parents[tag], &own);
    FOR(round, 10) {
        int n = round % 5 ? round : 30000, *out = pattern(rank + tag, n), *in = pattern(-1, n);
        MPI_Request request;
        MPI_Message message;
        MPI_Isend(out, n, MPI_INT, next, tag, WORLD, &request);
        MPI_Mprobe(prev, tag, WORLD, &message, IGNORE);
        MPI_Mrecv(in, n, MPI_INT, &message, IGNORE);
        MPI_Wait(&request, IGNORE);
        CHECK(is_pattern(in, prev + tag, n));
        free(out), free(in);
    }
    MPI_Allreduce(&tag, &sum, 1, MPI_INT, MPI_SUM, own);
    EQ(sum, tag * size);
    MPI_Comm_free(&own);
    return NULL;
}

TEST(threads_communicate_and_make_communicators_at_once) {
    pthread_t threads[THREADS];
    FOR(i, THREADS) MPI_Comm_dup(WORLD, parents + i);
    FOR(i, THREADS) {
        if (has_threads()) EQ(pthread_create(threads + i, NULL, work, parents + i), 0);
        else work(parents + i);
    }
    if (has_threads()) FOR(i, THREADS) pthread_join(threads[i], NULL);
    FOR(i, THREADS) MPI_Comm_free(parents + i);
}

static void *cancel(void *request) {
    MPI_Cancel(request);
    return NULL;
}

TEST(one_thread_cancels_what_another_waits_for) {
    MPI_Request request, copy;
    MPI_Status status;
    pthread_t thread;
    int flag;
    MPI_Irecv(NULL, 0, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
    copy = request;
    if (has_threads()) EQ(pthread_create(&thread, NULL, cancel, &copy), 0);
    else cancel(&copy);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);
    if (has_threads()) pthread_join(thread, NULL);
}
