/* Collectives that fail on some rank, for `tagwire run --keep-going`. Each rank that gets to the end
 * prints "survived". VICTIMS has a bit for each rank that dies.
 * Usage: failures list
 *        failures single|multiple VICTIMS local|before|elsewhere|unmet|sendrecv
 *        failures single|multiple VICTIMS inside COLLECTIVE COUNT */
#define _DEFAULT_SOURCE
#include "collectives.h"
#include <signal.h>
#include <sys/time.h>

int rank, size, next, prev;

/* An all-to-all changes its algorithm between 64 and 65 ints, and the last needs a rendezvous. */
static const int counts[] = {2, 65, 20000};
static int serial, victims;

#define EACH_COLLECTIVE(it) for (const struct collective *it = collectives; it->name; it++)

static int has(int ranks, int who) { return ranks >> who & 1; }

/* Whether this rank's result needs one of `ranks`. */
static int needs(const struct collective *it, int root, int ranks) {
    return it->flow == ALL_TO_ALL || (it->flow == FROM_ROOT ? has(ranks, root) : rank == root);
}

static void check_names_one_of(int code, int ranks) {
    char text[MPI_MAX_ERROR_STRING];
    int len, who = -1;
    MPI_Error_string(code, text, &len);
    const char *name = strstr(text, "rank ");
    if (name && sscanf(name, "rank %d", &who) == 1 && has(ranks, who)) return;
    fprintf(stderr, "rank %d: this names the wrong rank: %s\n", rank, text);
    _exit(1);
}

static void check_death(int code, int is_certain) {
    if (code == MPI_SUCCESS && !is_certain) return;
    check_names_one_of(code, victims);
    EQ(code, MPI_ERR_PROC_ABORTED);
}

/* A death could fail the calls that set a test up, so a victim first hears from every rank. */
static void die_once_all_are_here(void) {
    FOR(who, size) if (has(victims, who)) MPI_Send(NULL, 0, MPI_INT, who, 1, WORLD);
    if (!has(victims, rank)) return;
    FOR(who, size) MPI_Recv(NULL, 0, MPI_INT, who, 1, WORLD, IGNORE);
    raise(SIGKILL);
}

/* Returns once every survivor has called it, and uses no collective. */
static void meet_survivors(void) {
    FOR(who, size) if (!has(victims, who)) EQ(MPI_Send(NULL, 0, MPI_INT, who, 2, WORLD), MPI_SUCCESS);
    FOR(who, size) if (!has(victims, who)) EQ(MPI_Recv(NULL, 0, MPI_INT, who, 2, WORLD, IGNORE), MPI_SUCCESS);
}

/* One rank's flaw spoils that call at most: the next works, and sees nothing of it. */
static void local(void) {
    EACH_COLLECTIVE(it) FOR(length, LEN(counts)) FOR(culprit, size) {
        for (enum flaw flaw = TOO_SHORT; flaw <= NO_MEMORY; flaw++) {
            /* Refusing small allocations would stop more than the collective. */
            if (flaw == NO_MEMORY && length < LEN(counts) - 1) continue;
            if (it->is_members_only) continue;
            int root = (culprit + length + flaw) % size;
            struct call call = {WORLD, counts[length], root, ++serial, rank == culprit ? flaw : NO_FLAW};
            int code = it->run(&call);
            if (code != MPI_SUCCESS && rank != culprit && flaw != TOO_SHORT)
                check_names_one_of(code, 1 << culprit);
            if (flaw == NULL_BUFFER && it != collectives && rank == culprit) CHECK(code != MPI_SUCCESS);
            call.serial = ++serial, call.flaw = NO_FLAW;
            EQ(it->run(&call), MPI_SUCCESS);
        }
    }
    /* The culprit of the last call leaves without making the next, which the others enter. */
    int code = MPI_Gatherv(rank ? &rank : NULL, 1, MPI_INT, NULL, NULL, NULL, MPI_INT, 0, WORLD);
    if (code == MPI_SUCCESS) check_names_one_of(MPI_Barrier(WORLD), 1);
    EQ(MPI_Finalize(), MPI_SUCCESS);
}

/* Every collective is the first after the deaths on a communicator of its own, and runs twice. */
static void before(void) {
    static MPI_Comm comms[1000];
    MPI_Comm survivors;
    int used = 0, total;
    MPI_Comm_split(WORLD, has(victims, rank), 0, &survivors);
    EACH_COLLECTIVE(it) FOR(i, LEN(counts) * (it->flow == ALL_TO_ALL ? 1 : size)) {
        CHECK(used < LEN(comms));
        EQ(MPI_Comm_dup(WORLD, comms + used++), MPI_SUCCESS);
    }
    die_once_all_are_here();
    used = 0;
    EACH_COLLECTIVE(it) FOR(length, LEN(counts)) FOR(root, it->flow == ALL_TO_ALL ? 1 : size) {
        FOR(again, 2) {
            struct call call = {comms[used], counts[length], root, ++serial, NO_FLAW};
            check_death(it->run(&call), needs(it, root, victims));
        }
        if (used++ % 2) EQ(MPI_Comm_free(comms + used - 1), MPI_SUCCESS);
    }
    EQ(MPI_Allreduce(&(int){1}, &total, 1, MPI_INT, MPI_SUM, survivors), MPI_SUCCESS);
    EQ(total, size - __builtin_popcount(victims));
}

/* The victims die before any rank has had a message from them. */
static void unmet(void) {
    if (has(victims, rank)) raise(SIGKILL);
    check_death(MPI_Allreduce(MPI_IN_PLACE, &serial, 1, MPI_INT, MPI_SUM, WORLD), 1);
}

static void die(int number) { (void)number, raise(SIGKILL); }

/* The victims die in the middle of a call, which a late rank holds up. A survivor makes no
 * collective after its first error, but waits for a message from each of the others. */
static void inside(const struct collective *it, int count) {
    enum { FATAL_CALL = 2 };
    int root = count % size, late = (count + victims) % size, code = MPI_SUCCESS, calls = 0;
    while (has(victims, late)) late = (late + 1) % size;
    for (; calls < FATAL_CALL + 4 && code == MPI_SUCCESS; calls++) {
        if (calls == FATAL_CALL && rank == late) usleep(20000);
        if (calls == FATAL_CALL && has(victims, rank)) {
            signal(SIGALRM, die);
            setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 5000}, NULL);
        }
        code = it->run(&(struct call){WORLD, count, root, calls, NO_FLAW});
        if (calls == FATAL_CALL && has(victims, rank)) raise(SIGKILL);
    }
    if (has(victims, rank)) raise(SIGKILL);
    check_death(code, needs(it, root, victims));
    meet_survivors();
}

/* One survivor hears of the deaths in a receive, and leaves while the others are in collectives. */
static void elsewhere(void) {
    MPI_Comm freed, kept;
    int own;
    MPI_Comm_split(WORLD, has(victims, rank), 0, &freed);
    MPI_Comm_dup(freed, &kept);
    MPI_Comm_rank(kept, &own);
    die_once_all_are_here();
    if (own == 0) {
        check_death(MPI_Recv(NULL, 0, MPI_INT, __builtin_ctz(victims), 0, WORLD, IGNORE), 1);
        EQ(MPI_Comm_free(&freed), MPI_SUCCESS);
    } else {
        check_death(MPI_Barrier(freed), 1);
        check_death(MPI_Barrier(kept), 1);
    }
}

/* A send-receive whose send fails reports no message, so it must leave the one that it matched. */
static void sendrecv(void) {
    int victim = __builtin_ctz(victims), got[2];
    MPI_Request request;
    die_once_all_are_here();
    check_death(MPI_Recv(NULL, 0, MPI_INT, victim, 0, WORLD, IGNORE), 1);
    FOR(form, 4) {
        int code, found;
        MPI_Send(&form, 1, MPI_INT, rank, 0, WORLD);
        MPI_Probe(rank, 0, WORLD, IGNORE);
        got[0] = got[1] = -1;
        if (form == 0) code = MPI_Sendrecv(&rank, 1, MPI_INT, victim, 0, got, 1, MPI_INT, rank, 0, WORLD, IGNORE);
        else if (form == 1) code = MPI_Sendrecv(&rank, 1, MPI_INT, victim, 0, got, 1, MPI_SHORT_INT, rank, 0, WORLD, IGNORE);
        else if (form == 2) code = MPI_Sendrecv_replace(got, 1, MPI_INT, victim, 0, rank, 0, WORLD, IGNORE);
        else {
            MPI_Isendrecv(&rank, 1, MPI_INT, victim, 0, got, 1, MPI_INT, rank, 0, WORLD, &request);
            code = MPI_Wait(&request, IGNORE);
        }
        check_death(code, 1);
        MPI_Iprobe(rank, 0, WORLD, &found, IGNORE);
        CHECK(found);
        MPI_Recv(&found, 1, MPI_INT, rank, 0, WORLD, IGNORE);
        EQ(found, form);
    }
}

/* The rank after a victim hears of the death in the first round of MPI_Finalize's barrier. It must
 * still wait for the rank before the victim, whose late message matches a freed receive. */
static void finalize_with_a_late_survivor(void) {
    int victim = __builtin_ctz(victims), late = (victim + size - 1) % size, early = (victim + 1) % size;
    int applies = late != early && !has(victims, late) && !has(victims, early), got = -1;
    MPI_Request request;
    if (applies && rank == early) {
        MPI_Irecv(&got, 1, MPI_INT, late, 3, WORLD, &request);
        MPI_Request_free(&request);
    }
    if (applies && rank == late) {
        usleep(50000);
        EQ(MPI_Send(&rank, 1, MPI_INT, early, 3, WORLD), MPI_SUCCESS);
    }
    EQ(MPI_Finalize(), MPI_ERR_PROC_ABORTED);
    if (applies && rank == early) EQ(got, late);
}

int main(int argc, char **argv) {
    if (argc == 2 && !strcmp(argv[1], "list")) {
        EACH_COLLECTIVE(it) puts(it->name);
        return 0;
    }
    CHECK(argc >= 4);
    start(thread_level(argv[1]));
    alarm(120);
    handle_errors(MPI_ERRORS_RETURN);
    if (!strcmp(argv[3], "local")) return local(), puts("survived"), 0;

    victims = atoi(argv[2]);
    if (!strcmp(argv[3], "before")) before();
    if (!strcmp(argv[3], "sendrecv")) sendrecv();
    if (!strcmp(argv[3], "unmet")) unmet();
    if (!strcmp(argv[3], "elsewhere")) elsewhere();
    EACH_COLLECTIVE(it) if (argc == 6 && !strcmp(argv[4], it->name)) inside(it, atoi(argv[5]));
    if (!strcmp(argv[3], "unmet")) finalize_with_a_late_survivor();
    else EQ(MPI_Finalize(), MPI_ERR_PROC_ABORTED);
    puts("survived");
    return 0;
}
