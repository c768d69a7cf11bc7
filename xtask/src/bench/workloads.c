/* The benchmark's workloads for any MPI, on two ranks.
 *
 * Each rank connects to the Unix socket named by its one argument and says
 * "RANK PID LIBRARY". For each line "KIND SIZE ITERATIONS" that it then reads, it runs that
 * workload and answers with the seconds that it took. In between it sleeps in read(2), so other
 * contestants have the cores to themselves.
 *
 * cli/src/perf/workloads.rs is the same program for Tagwire's Rust interface. Change both or
 * neither. */

#define _POSIX_C_SOURCE 200809L

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 64, LINE = 64, ALIGN = 4096, DEEP_LEN = 8, DATA = 0, SIGNAL = 1, FIRST_DEEP = 2 };

static int rank, peer;
/* Counts runs, so that no run's data can pass for another's. */
static uint64_t run;

static void require(int condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "rank %d: %s\n", rank, failure);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Heap memory that only grows, so that samples after the first take no page faults. */
struct buffer {
    void *bytes;
    size_t len;
};
static struct buffer outgoing, incoming, requests;

static void *reserve(struct buffer *buffer, size_t len) {
    if (buffer->bytes && len <= buffer->len) return buffer->bytes;
    free(buffer->bytes);
    require(posix_memalign(&buffer->bytes, ALIGN, len + 1) == 0, "out of memory");
    buffer->len = len;
    return memset(buffer->bytes, 0, len);
}

/* What `sender` puts in the eight bytes at `offset` of its buffer in this run. */
static uint64_t pattern(int sender, size_t offset) {
    uint64_t seed = 2 * run + (uint64_t)sender;
    return ((seed << 32) + offset / 8 + 1) * 0x9e3779b97f4a7c15u + seed;
}

static uint8_t *filled(size_t len) {
    uint8_t *bytes = reserve(&outgoing, len + 8);
    for (size_t at = 0; at < len; at += 8) {
        uint64_t word = pattern(rank, at);
        memcpy(bytes + at, &word, 8);
    }
    return bytes;
}

static void verify(const uint8_t *bytes, size_t len) {
    size_t at = 0;
    for (; at + 8 <= len; at += 8) {
        uint64_t word = pattern(peer, at);
        require(memcmp(bytes + at, &word, 8) == 0, "received wrong data");
    }
    uint64_t word = pattern(peer, at);
    require(memcmp(bytes + at, &word, len - at) == 0, "received wrong data");
}

static void send_bytes(const uint8_t *bytes, size_t len, int tag) {
    MPI_Send(bytes, (int)len, MPI_BYTE, peer, tag, MPI_COMM_WORLD);
}

static void recv_bytes(uint8_t *bytes, size_t len, int tag) {
    MPI_Recv(bytes, (int)len, MPI_BYTE, peer, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

/* One byte from rank `from` to the other. */
static void signal_from(int from) {
    uint8_t byte = 0;
    if (rank == from) send_bytes(&byte, 1, SIGNAL);
    else recv_bytes(&byte, 1, SIGNAL);
}

/* Reads the clock once both ranks are ready. */
static double start(void) {
    signal_from(0);
    signal_from(1);
    return now();
}

static double lat(size_t len, long iterations) {
    uint8_t *out = filled(len), *in = reserve(&incoming, len);
    double began = start();
    for (long i = 0; i < iterations; i++) {
        if (rank == 0) send_bytes(out, len, DATA);
        recv_bytes(in, len, DATA);
        if (rank == 1) send_bytes(out, len, DATA);
    }
    double seconds = now() - began;
    verify(in, len);
    return seconds;
}

static double touch(size_t len, long iterations) {
    uint8_t *out = reserve(&outgoing, len), *in = reserve(&incoming, len), wrong = 0;
    double began = start();
    for (long i = 0; i < iterations; i++) {
        uint8_t stamp = (uint8_t)(run + (uint64_t)i);
        if (rank == 0) send_bytes(memset(out, stamp, len), len, DATA);
        recv_bytes(in, len, DATA);
        for (size_t at = 0; at < len; at += LINE) wrong |= in[at] ^ stamp;
        if (rank == 1) send_bytes(memset(out, stamp, len), len, DATA);
    }
    double seconds = now() - began;
    require(!wrong, "received wrong data");
    return seconds;
}

/* The messages of a window lie `stride` bytes apart. */
static double stream(size_t len, size_t stride, long iterations) {
    size_t span = stride * (WINDOW - 1) + len;
    uint8_t *bytes = rank == 0 ? filled(span) : reserve(&incoming, span);
    MPI_Request *window = reserve(&requests, WINDOW * sizeof *window);
    double began = start();
    for (long i = 0; i < iterations; i++) {
        for (size_t slot = 0; slot < WINDOW; slot++) {
            uint8_t *at = bytes + slot * stride;
            if (rank == 0) MPI_Isend(at, (int)len, MPI_BYTE, 1, DATA, MPI_COMM_WORLD, &window[slot]);
            else MPI_Irecv(at, (int)len, MPI_BYTE, 0, DATA, MPI_COMM_WORLD, &window[slot]);
        }
        MPI_Waitall(WINDOW, window, MPI_STATUSES_IGNORE);
        signal_from(1);
    }
    double seconds = now() - began;
    if (rank == 1) verify(bytes, span);
    return seconds;
}

/* Rank 0 receives, and times the messages but not the posting. */
static double deep(size_t depth, long iterations) {
    size_t span = depth * DEEP_LEN;
    uint8_t *bytes = rank == 1 ? filled(span) : reserve(&incoming, span);
    MPI_Request *posted = reserve(&requests, depth * sizeof *posted);
    double seconds = 0;
    start();
    for (long i = 0; i < iterations; i++) {
        if (rank == 1) {
            signal_from(0);
            for (size_t slot = depth; slot-- > 0;)
                send_bytes(bytes + slot * DEEP_LEN, DEEP_LEN, FIRST_DEEP + (int)slot);
            continue;
        }
        for (size_t slot = 0; slot < depth; slot++)
            MPI_Irecv(bytes + slot * DEEP_LEN, DEEP_LEN, MPI_BYTE, 1, FIRST_DEEP + (int)slot,
                      MPI_COMM_WORLD, &posted[slot]);
        double began = now();
        signal_from(0);
        MPI_Waitall((int)depth, posted, MPI_STATUSES_IGNORE);
        seconds += now() - began;
    }
    if (rank == 0) verify(bytes, span);
    return seconds;
}

static double run_once(const char *kind, size_t size, long iterations) {
    run++;
    if (strcmp(kind, "lat") == 0) return lat(size, iterations);
    if (strcmp(kind, "touch") == 0) return touch(size, iterations);
    if (strcmp(kind, "deep") == 0) return deep(size, iterations);
    if (strcmp(kind, "rate") == 0) return stream(size, size, iterations);
    require(strcmp(kind, "bw") == 0, "unknown workload");
    /* One buffer for the whole window, as in osu_bw: 64 large ones would measure main memory. */
    return stream(size, 0, iterations);
}

static double sample(const char *kind, size_t size, long iterations) {
    if (iterations >= 4) run_once(kind, size, iterations / 4); /* warms the caches */
    double seconds = run_once(kind, size, iterations);
    /* A library may hold back the last message until it is called again. */
    signal_from(0);
    signal_from(1);
    return seconds;
}

int main(int argc, char **argv) {
    int size, len;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    peer = 1 - rank;
    require(size == 2 && argc == 2, "usage: mpiexec -n 2 workloads SOCKET");

    struct sockaddr_un address = {.sun_family = AF_UNIX};
    require(strlen(argv[1]) < sizeof address.sun_path, "the socket's path is too long");
    strcpy(address.sun_path, argv[1]);
    int driver = socket(AF_UNIX, SOCK_STREAM, 0);
    require(connect(driver, (struct sockaddr *)&address, sizeof address) == 0, "cannot connect");
    FILE *orders = fdopen(driver, "r");
    require(orders != NULL, "out of memory");

    static char library[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(library, &len);
    dprintf(driver, "%d %ld %.*s\n", rank, (long)getpid(), (int)strcspn(library, ",\n"), library);

    char kind[16];
    size_t bytes;
    long iterations;
    while (fscanf(orders, "%15s %zu %ld", kind, &bytes, &iterations) == 3)
        dprintf(driver, "%.9f\n", sample(kind, bytes, iterations));
    MPI_Finalize();
    return 0;
}
