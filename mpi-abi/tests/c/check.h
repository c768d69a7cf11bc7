/* What all the C tests share. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define LEN(array) ((int)(sizeof(array) / sizeof(array)[0]))
#define FOR(i, n) for (int i = 0; i < (n); i++)

/* This rank in MPI_COMM_WORLD, and its neighbours round the ring. */
extern int rank, size, next, prev;

#define EQ(got, wanted) check_equal((long long)(got), (long long)(wanted), #got, __FILE__, __LINE__)
#define CHECK(condition) EQ(!!(condition), 1)
#define FAILS(call, wanted) EQ(class_of(call), wanted)

static inline void check_equal(long long got, long long wanted, const char *what, const char *file,
                               int line) {
    if (got == wanted) return;
    fprintf(stderr, "%s:%d: rank %d: %s is %lld, not %lld\n", file, line, rank, what, got, wanted);
    _exit(1);
}

static inline int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}

static inline int count_of(const MPI_Status *status, MPI_Datatype datatype) {
    int count;
    MPI_Get_count(status, datatype, &count);
    return count;
}

/* The level that a command line's "single" or "multiple" stands for. */
static inline int thread_level(const char *name) {
    return strcmp(name, "multiple") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
}

static inline void *call_function(void *function) {
    (*(void (**)(void))function)();
    return NULL;
}

/* Runs `work` on a thread with a stack of 32 KiB, or with the least that the system allows. */
static inline void on_small_stack(void (*work)(void)) {
    long least = sysconf(_SC_THREAD_STACK_MIN);
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    EQ(pthread_attr_setstacksize(&attributes, least > 32 << 10 ? least : 32 << 10), 0);
    EQ(pthread_create(&thread, &attributes, call_function, &work), 0);
    EQ(pthread_join(thread, NULL), 0);
    pthread_attr_destroy(&attributes);
}

/* Joins the job, with a watchdog. */
static inline void start(int threads) {
    int provided;
    alarm(600);
    MPI_Init_thread(NULL, NULL, threads, &provided);
    CHECK(provided >= threads);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size;
    prev = (rank + size - 1) % size;
}

static inline void handle_errors(MPI_Errhandler handler) {
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
}

/* The ints that rank `who` sends, and a check that they have arrived. */
static inline int *pattern(int who, int count) {
    int *data = malloc(count * sizeof *data + 1);
    FOR(i, count) data[i] = who * 1000003 + i;
    return data;
}

static inline int is_pattern(const int *data, int who, int count) {
    FOR(i, count) if (data[i] != who * 1000003 + i) return 0;
    return 1;
}

/* A test of the portable suite. They register themselves, and run in the order of their names. */
void add_test(const char *name, void (*run)(void));
#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); }           \
    static void name(void)

/* A line of the transcript, which must be the same on every library and for any number of ranks. */
#define SHOW(...) ((void)(rank == 0 && printf(__VA_ARGS__) && puts("")))

#endif
