/* fork, system() and a child's exit leave the parent's device working, and a child can open its own. */
#include "support.h"

static struct end a, b;

static void children_come_and_go(void)
{
    EQUAL(ibv_fork_init(), 0);
    connect_pair(open_device(), &a, &b);
    exchange(&a, &b, 5000, 1);
    EQUAL(system("ibv_devices | grep -q softrnic0"), 0);
    exchange(&a, &b, 5000, 2);
    pid_t child = fork();
    if (!child) {
        /* As a child does whose exit handlers tidy up. */
        struct ibv_context *context = a.qp->context;
        destroy_end(&a);
        exit(ibv_close_device(context));
    }
    expect_exit(child);
    exchange(&a, &b, 5000, 3);
}

static atomic_int stop;

static void *keep_busy(void *unused)
{
    for (unsigned round = 0; !stop; round++) {
        exchange(&a, &b, 3000, round);
        EQUAL(ibv_close_device(open_device()), 0);
    }
    return unused;
}

static void a_child_of_a_busy_parent_opens_its_own(void)
{
    connect_pair(open_device(), &a, &b);
    pthread_t thread;
    pthread_create(&thread, NULL, keep_busy, NULL);
    for (int round = 0; round < 10; round++) {
        pid_t child = fork();
        if (!child) {
            connect_pair(open_device(), &a, &b);
            exchange(&a, &b, 3000, round);
            exit(0);
        }
        expect_exit(child);
    }
    stop = 1;
    pthread_join(thread, NULL);
}

static void parent_and_child_talk(void)
{
    a = create_end(open_device());
    int numbers[2];
    uint32_t peer;
    EQUAL(pipe(numbers), 0);
    fill(a.buffer, BUFFER, 9);
    pid_t child = fork();
    if (!child) {
        b = create_end(open_device());
        connect_qp(b.qp, a.qp->qp_num);
        post_receive(&b);
        EQUAL(write(numbers[1], &b.qp->qp_num, sizeof peer), sizeof peer);
        succeeded(b.cq, IBV_WC_RECV);
        exit(memcmp(a.buffer, b.buffer, BUFFER) != 0);
    }
    EQUAL(read(numbers[0], &peer, sizeof peer), sizeof peer);
    connect_qp(a.qp, peer);
    post(&a, IBV_WR_SEND, BUFFER, NULL);
    succeeded(a.cq, IBV_WC_SEND);
    expect_exit(child);
}

CASES(CASE(children_come_and_go), CASE(a_child_of_a_busy_parent_opens_its_own), CASE(parent_and_child_talk))
