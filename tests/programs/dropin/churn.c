/* Threads create, use and destroy objects at random on one context: churn SEED STEPS. */
#include "connections.h"

enum { THREADS = 4 };

static struct ibv_context *context;
static int steps;
static atomic_int stop;

/* Follows each event's pointer while other threads destroy what it names. */
static void *handle_events(void *unused)
{
    while (!stop) {
        struct ibv_async_event event;
        if (!readable(context->async_fd, 20) || ibv_get_async_event(context, &event))
            continue;
        if (event.event_type == IBV_EVENT_SQ_DRAINED || event.event_type == IBV_EVENT_QP_ACCESS_ERR)
            CHECK(event.element.qp->context == context);
        ibv_ack_async_event(&event);
    }
    return unused;
}

static void use_side_objects(struct end *end)
{
    struct ibv_srq *srq = ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}});
    struct ibv_mw *mw = ibv_alloc_mw(end->pd, IBV_MW_TYPE_1);
    struct ibv_mr *mr = ibv_reg_mr(end->pd, end->buffer, 100, ALL_ACCESS);
    CHECK(srq && mw && mr);
    EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, end->buffer + 8, 200, 0), 0);
    struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = {mr, (uintptr_t)mr->addr, 8, REMOTE_ACCESS}};
    EQUAL(ibv_bind_mw(end->qp, mw, &bind), 0);
    succeeded(end->cq, IBV_WC_BIND_MW);
    EQUAL(ibv_resize_cq(end->cq, 8 * DEPTH), 0);
    CHECK(!ibv_dealloc_mw(mw) && !ibv_dereg_mr(mr) && !ibv_destroy_srq(srq));
}

/* Destroys a pair with an event on its way, or with requests under way. */
static void abandon(struct end *a, struct end *b, int how)
{
    struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
    if (how == 0)
        EQUAL(ibv_modify_qp(a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
    else
        post(a, how == 1 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, BUFFER, how == 3 ? a->mr : b->mr);
    destroy_end(b);
    destroy_end(a);
}

static void *work(void *argument)
{
    unsigned seed = (uintptr_t)argument;
    struct end a, b;
    struct ibv_cq *cq;
    struct rdma_cm_id *listener = listen_on("0.0.0.0");
    connect_pair(context, &a, &b);
    for (int step = 0; step < steps; step++) {
        switch (rand_r(&seed) % 6) {
        case 0:
            abandon(&a, &b, rand_r(&seed) % 4);
            connect_pair(context, &a, &b);
            break;
        case 1:
            use_side_objects(&a);
            break;
        case 2:
            EQUAL(ibv_req_notify_cq(b.cq, 0), 0);
            exchange(&a, &b, 1, seed);
            EQUAL(ibv_get_cq_event(b.channel, &cq, &(void *){0}), 0);
            ibv_ack_cq_events(cq, 1);
            break;
        case 3:
            converse(listener, "127.0.0.1");
            break;
        case 4:
            EQUAL(ibv_close_device(open_device()), 0);
            break;
        default:
            exchange(&b, &a, rand_r(&seed) % BUFFER, seed);
        }
    }
    abandon(&a, &b, 0);
    destroy_with_channel(listener);
    return NULL;
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    steps = atoi(argv[2]);
    context = open_device();
    EQUAL(fcntl(context->async_fd, F_SETFL, O_NONBLOCK), 0);
    pthread_t events, workers[THREADS];
    pthread_create(&events, NULL, handle_events, NULL);
    for (uintptr_t i = 0; i < THREADS; i++)
        pthread_create(&workers[i], NULL, work, (void *)(atoi(argv[1]) * THREADS + i));
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i], NULL);
    stop = 1;
    pthread_join(events, NULL);
    return ibv_close_device(context);
}
