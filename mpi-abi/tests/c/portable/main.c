/* The portable suite: only what the standard promises, on any number of ranks.
 * Usage: portable single|multiple [TEST]
 * With SMALL_STACK set, every call is made from a thread with a small stack. */
#include "../check.h"

int rank, size, next, prev;

static struct test {
    const char *name;
    void (*run)(void);
} tests[128];
static int count;

void add_test(const char *name, void (*run)(void)) {
    CHECK(count < LEN(tests));
    tests[count++] = (struct test){name, run};
}

static int by_name(const void *one, const void *other) {
    return strcmp(((const struct test *)one)->name, ((const struct test *)other)->name);
}

static int at_finalize(MPI_Comm comm, int key, void *value, void *state) {
    int finalized;
    (void)key, (void)state;
    MPI_Finalized(&finalized);
    CHECK(comm == MPI_COMM_SELF && !finalized);
    MPI_Barrier(WORLD);
    SHOW("at finalize: %s", (const char *)value);
    return MPI_SUCCESS;
}

static const char *threads, *only;

static void run_suite(void) {
    static char library[MPI_MAX_LIBRARY_VERSION_STRING];
    int flag, key;
    MPI_Initialized(&flag);
    CHECK(!flag);
    MPI_Get_library_version(library, &flag);
    start(thread_level(threads));
    SHOW("%.*s", (int)strcspn(library, "\n"), library);

    qsort(tests, count, sizeof *tests, by_name);
    FOR(i, count) {
        if (only && strcmp(only, tests[i].name)) continue;
        handle_errors(MPI_ERRORS_ARE_FATAL);
        tests[i].run();
        MPI_Barrier(WORLD);
        SHOW("ok %s", tests[i].name);
    }

    FOR(i, 2) {
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, at_finalize, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, i ? "newer" : "older");
        MPI_Comm_free_keyval(&key);
    }
    EQ(MPI_Finalize(), MPI_SUCCESS);
    MPI_Finalized(&flag);
    CHECK(flag);
    MPI_Initialized(&flag);
    CHECK(flag);
}

int main(int argc, char **argv) {
    CHECK(argc > 1);
    threads = argv[1], only = argv[2];
    if (getenv("SMALL_STACK")) on_small_stack(run_suite);
    else run_suite();
    return 0;
}

TEST(the_environment_describes_itself) {
    char text[MPI_MAX_ERROR_STRING];
    int major, minor, len, *memory;
    MPI_Get_version(&major, &minor);
    SHOW("MPI %d.%d", major, minor);
    MPI_Abi_get_version(&major, &minor);
    SHOW("ABI %d.%d", major, minor);
    MPI_Get_processor_name(text, &len);
    SHOW("%s %d", text, len);
    MPI_Error_string(MPI_ERR_TRUNCATE, text, &len);
    CHECK(len > 0 && len == (int)strlen(text));
    double before = MPI_Wtime();
    CHECK(MPI_Wtime() >= before && MPI_Wtick() > 0);
    MPI_Alloc_mem(4000, MPI_INFO_NULL, &memory);
    memory[999] = 1;
    MPI_Free_mem(memory);
    EQ(MPI_Pcontrol(1), MPI_SUCCESS);
}
