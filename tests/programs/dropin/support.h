/* What the tests of the C interface share. Each program runs the case that its argument names. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: not true: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
            exit(1); \
        } \
    } while (0)

#define EQUAL(actual, expected) \
    do { \
        long long got_ = (long long)(actual), wanted_ = (long long)(expected); \
        if (got_ != wanted_) { \
            fprintf(stderr, "%s:%d: %s is %lld, not %lld (errno %d)\n", __FILE__, __LINE__, #actual, got_, wanted_, \
                    errno); \
            exit(1); \
        } \
    } while (0)

/* The call returns `result` and sets errno. */
#define FAILS(call, result, error) \
    do { \
        errno = 0; \
        EQUAL(call, result); \
        EQUAL(errno, error); \
    } while (0)

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC)
#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_ACCESS)

enum { GID_INDEX = 1, BUFFER = 16384, DEPTH = 64, PATIENCE_MS = 60000 };

struct test_case {
    const char *name;
    void (*run)(void);
};

#define CASE(function) {#function, function}

/* Defines `main`, which runs the case named, or every one. */
#define CASES(...) \
    int main(int argc, char **argv) \
    { \
        static const struct test_case cases[] = {__VA_ARGS__}; \
        int ran = 0; \
        for (size_t i = 0; i < LENGTH(cases); i++) \
            if (argc < 2 || !strcmp(argv[1], cases[i].name)) \
                cases[i].run(), ran++; \
        CHECK(ran); \
        return 0; \
    }

static inline double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static inline int readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static inline void fill(unsigned char *bytes, size_t length, unsigned seed)
{
    for (size_t i = 0; i < length; i++)
        bytes[i] = (i + seed) % 251 + 1;
}

static inline struct ibv_context *open_device(void)
{
    struct ibv_device **list = ibv_get_device_list(NULL);
    CHECK(list && list[0]);
    struct ibv_context *context = ibv_open_device(list[0]);
    CHECK(context);
    ibv_free_device_list(list);
    return context;
}

/* One end of a reliable connection, with a buffer that allows everything. */
struct end {
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq_ex *cq_ex;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    unsigned char *buffer;
};

static inline struct end create_end(struct ibv_context *context)
{
    struct end end = {.pd = ibv_alloc_pd(context), .channel = ibv_create_comp_channel(context)};
    CHECK(end.pd && end.channel);
    struct ibv_cq_init_attr_ex cq = {
        .cqe = 4 * DEPTH,
        .cq_context = end.pd,
        .channel = end.channel,
        .wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
    };
    CHECK(end.cq_ex = ibv_create_cq_ex(context, &cq));
    end.cq = ibv_cq_ex_to_cq(end.cq_ex);
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = end.cq,
        .recv_cq = end.cq,
        .cap = {DEPTH, DEPTH, 4, 4, 64},
        .qp_type = IBV_QPT_RC,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .pd = end.pd,
        .send_ops_flags = (IBV_QP_EX_WITH_TSO - 1) | IBV_QP_EX_WITH_ATOMIC_WRITE,
    };
    CHECK(end.qp = ibv_create_qp_ex(context, &qp));
    CHECK(end.buffer = calloc(1, BUFFER));
    CHECK(end.mr = ibv_reg_mr(end.pd, end.buffer, BUFFER, ALL_ACCESS));
    return end;
}

static inline void destroy_end(struct end *end)
{
    EQUAL(ibv_destroy_qp(end->qp), 0);
    EQUAL(ibv_dereg_mr(end->mr), 0);
    EQUAL(ibv_destroy_cq(end->cq), 0);
    EQUAL(ibv_destroy_comp_channel(end->channel), 0);
    EQUAL(ibv_dealloc_pd(end->pd), 0);
    free(end->buffer);
}

/* Takes `qp` to RTS, towards a queue pair of the same device. */
static inline void connect_qp(struct ibv_qp *qp, uint32_t peer)
{
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT,
        .port_num = 1,
        .qp_access_flags = REMOTE_ACCESS,
        .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 12,
        .timeout = 20,
        .retry_cnt = 7,
        .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}},
    };
    EQUAL(ibv_query_gid(qp->context, 1, GID_INDEX, &attr.ah_attr.grh.dgid), 0);
    int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    int to_rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                 IBV_QP_MIN_RNR_TIMER;
    int to_rts = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
    int masks[] = {to_init, to_rtr, to_rts};
    for (size_t i = 0; i < LENGTH(masks); i++, attr.qp_state++)
        EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[i]), 0);
}

static inline void connect_pair(struct ibv_context *context, struct end *a, struct end *b)
{
    *a = create_end(context);
    *b = create_end(context);
    connect_qp(a->qp, b->qp->qp_num);
    connect_qp(b->qp, a->qp->qp_num);
}

static inline struct ibv_sge entry(struct end *end, size_t offset, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)end->buffer + offset, length, end->mr->lkey};
}

static inline struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    for (double start = seconds(); (count = ibv_poll_cq(cq, 1, &wc)) == 0; usleep(100))
        CHECK(seconds() - start < PATIENCE_MS / 1000);
    EQUAL(count, 1);
    return wc;
}

static inline struct ibv_wc succeeded(struct ibv_cq *cq, enum ibv_wc_opcode opcode)
{
    struct ibv_wc wc = next_completion(cq);
    EQUAL(wc.status, IBV_WC_SUCCESS);
    EQUAL(wc.opcode, opcode);
    return wc;
}

static inline void post_receive(struct end *end)
{
    struct ibv_sge sge = entry(end, 0, BUFFER);
    struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1}, *bad;
    EQUAL(ibv_post_recv(end->qp, &wr, &bad), 0);
}

/* Posts one signaled request for the start of the buffer. */
static inline void post(struct end *end, enum ibv_wr_opcode opcode, uint32_t length, struct ibv_mr *remote)
{
    struct ibv_sge sge = entry(end, 0, length);
    struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED}, *bad;
    if (remote) {
        wr.wr.rdma.remote_addr = (uintptr_t)remote->addr;
        wr.wr.rdma.rkey = remote->rkey;
    }
    EQUAL(ibv_post_send(end->qp, &wr, &bad), 0);
}

/* Sends a message and compares what arrives. */
static inline void exchange(struct end *from, struct end *to, uint32_t length, unsigned seed)
{
    fill(from->buffer, length, seed);
    post_receive(to);
    post(from, IBV_WR_SEND, length, NULL);
    EQUAL(succeeded(to->cq, IBV_WC_RECV).byte_len, length);
    succeeded(from->cq, IBV_WC_SEND);
    CHECK(!memcmp(from->buffer, to->buffer, length));
}

static inline void expect_exit(pid_t child)
{
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, 0);
}
