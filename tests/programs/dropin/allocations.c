/* Posting and polling do not allocate. This program's malloc counts the main thread's calls. */
#include "support.h"

extern void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);

static __thread long allocations;

void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    allocations++;
    return __libc_realloc(block, size);
}

static void the_data_path_does_not_allocate(void)
{
    struct end a, b;
    connect_pair(open_device(), &a, &b);
    CHECK(allocations > 10);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    for (int round = 0; round < 4 * DEPTH; round++) {
        /* By now each slot of each queue has been used. */
        if (round == 2 * DEPTH)
            allocations = 0;
        exchange(&a, &b, 3000, round);
        ibv_wr_start(qp);
        qp->wr_flags = IBV_SEND_SIGNALED;
        ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.buffer);
        ibv_wr_set_inline_data(qp, &round, sizeof round);
        EQUAL(ibv_wr_complete(qp), 0);
        succeeded(a.cq, IBV_WC_RDMA_WRITE);
    }
    EQUAL(allocations, 0);
}

CASES(CASE(the_data_path_does_not_allocate))
