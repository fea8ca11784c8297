/* MPI with every byte checked: point-to-point, allreduce, alltoall and one-sided. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST = 1 << 16 };

static int rank, size, *sent, *received;

static int value(int from, int to, int index)
{
    return from * 1000003 + to * 10007 + index;
}

static void expect(const char *what, int actual, int expected)
{
    if (actual != expected) {
        fprintf(stderr, "rank %d, %s: %d instead of %d\n", rank, what, actual, expected);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* Gives each rank a part of `sent`. */
static void prepare(int count)
{
    for (int i = 0; i < size * count; i++)
        sent[i] = value(rank, i / count, i % count), received[i] = -1;
}

static void expect_parts(const char *what, int count)
{
    for (int i = 0; i < size * count; i++)
        expect(what, received[i], value(i / count, rank, i % count));
}

static void two_sided(int count)
{
    prepare(count);
    for (int step = 0; step < size; step++) {
        int to = (rank + step) % size, from = (rank + size - step) % size;
        MPI_Sendrecv(sent + to * count, count, MPI_INT, to, 0, received + from * count, count, MPI_INT, from, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    expect_parts("sendrecv", count);

    prepare(count);
    MPI_Alltoall(sent, count, MPI_INT, received, count, MPI_INT, MPI_COMM_WORLD);
    expect_parts("alltoall", count);

    MPI_Allreduce(sent, received, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++)
        expect("allreduce", received[i], value(size * (size - 1) / 2, 0, size * i));
}

static void one_sided(int count)
{
    MPI_Win window;
    prepare(count);
    MPI_Win_create(received, sizeof(int) * size * count, sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    for (int to = 0; to < size; to++)
        MPI_Put(sent + to * count, count, MPI_INT, to, rank * count, count, MPI_INT, window);
    MPI_Win_fence(0, window);
    expect_parts("put", count);

    int next = (rank + 1) % size;
    MPI_Get(sent, size * count, MPI_INT, next, 0, size * count, MPI_INT, window);
    MPI_Win_fence(0, window);
    for (int i = 0; i < size * count; i++)
        expect("get", sent[i], value(i / count, next, i % count));

    MPI_Accumulate(&(int){5}, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
    MPI_Win_fence(0, window);
    expect("accumulate", received[0], rank ? value(0, rank, 0) : 5 * size);
    MPI_Win_free(&window);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    sent = malloc(sizeof(int) * size * MOST);
    received = malloc(sizeof(int) * size * MOST);
    for (int count = 1; count <= MOST; count *= 256)
        two_sided(count);
    one_sided(MOST);
    printf("rank %d of %d: data matched\n", rank, size);
    return MPI_Finalize();
}
