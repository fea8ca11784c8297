/* Many processes write to each other at once, and compare every byte.
 *
 *   crowd FILE all|one TOTAL FIRST COUNT
 *
 * Forks the ranks from FIRST to FIRST + COUNT - 1 of TOTAL. Each opens the first device and uses
 * GID 1. With `all` every rank writes to every other; with `one`, to rank 0. The ranks meet in
 * FILE, which must be new, so some of them can be on another test host.
 */
#include <err.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_RANKS = 64, ROUNDS = 2, ACK_TIMEOUT = 18, LIFETIME_SECONDS = 110 };

static struct {
    atomic_int arrivals;
    struct {
        union ibv_gid gid;
        uint64_t inbox;
        uint32_t rkey, qpn[MAX_RANKS];
    } ranks[MAX_RANKS];
} *meeting;

static int rank, total;
static bool to_all;

#define MUST(condition) ((condition) ? (void)0 : err(1, "rank %d, line %d: not %s", rank, __LINE__, #condition))

static void barrier(void)
{
    static int passed;
    meeting->arrivals++;
    for (passed++; meeting->arrivals < passed * total;)
        usleep(5000);
}

static bool writes(int from, int to)
{
    return from != to && (to_all || to == 0);
}

static uint32_t pattern(int from, int round, size_t at)
{
    return (uint32_t)(at + 1) * 2654435761u + from * 65537 + round;
}

static void connect_to(struct ibv_qp *qp, int peer, enum ibv_mtu mtu)
{
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = mtu,
        .dest_qp_num = meeting->ranks[peer].qpn[rank], .timeout = ACK_TIMEOUT, .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1,
                    .grh = {.dgid = meeting->ranks[peer].gid, .sgid_index = 1, .hop_limit = 1}},
    };
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]) == 0);
}

static void complete(struct ibv_cq *cq, int count)
{
    for (struct ibv_wc wc; count > 0;) {
        int polled = ibv_poll_cq(cq, 1, &wc);
        MUST(polled >= 0);
        if (!polled)
            usleep(2000);
        else if (wc.status != IBV_WC_SUCCESS)
            errx(1, "rank %d to %d: %s", rank, (int)wc.wr_id, ibv_wc_status_str(wc.status));
        count -= polled;
    }
}

static void take_part(void)
{
    /* More than a small ring holds, or than one sender may have in flight. */
    size_t len = to_all ? 144 << 10 : 2 << 20, words = len / 4;
    uint32_t *memory = calloc(total, len), *outbox = memory + rank * words;
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context;
    struct ibv_port_attr port;
    struct ibv_pd *pd;
    struct ibv_cq *cq;
    struct ibv_mr *region;
    struct ibv_qp *qps[MAX_RANKS];
    MUST(memory && devices && devices[0] && (context = ibv_open_device(devices[0])));
    MUST(ibv_query_port(context, 1, &port) == 0 && ibv_query_gid(context, 1, 1, &meeting->ranks[rank].gid) == 0);
    MUST((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, total, NULL, NULL, 0)));
    MUST(region = ibv_reg_mr(pd, memory, total * len, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    meeting->ranks[rank].inbox = (uintptr_t)memory;
    meeting->ranks[rank].rkey = region->rkey;
    for (int peer = 0; peer < total; peer++) {
        struct ibv_qp_init_attr init = {
            .send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = {1, 1, 1, 1, 0}, .sq_sig_all = 1};
        MUST(qps[peer] = ibv_create_qp(pd, &init));
        meeting->ranks[rank].qpn[peer] = qps[peer]->qp_num;
    }
    barrier();
    for (int peer = 0; peer < total; peer++)
        connect_to(qps[peer], peer, port.active_mtu);

    for (int round = 0; round < ROUNDS; round++) {
        int posted = 0;
        for (size_t at = 0; at < words; at++)
            outbox[at] = pattern(rank, round, at);
        barrier();
        for (int peer = 0; peer < total; peer++) {
            struct ibv_sge sge = {(uintptr_t)outbox, len, region->lkey};
            struct ibv_send_wr *bad, wr = {
                .wr_id = peer, .opcode = IBV_WR_RDMA_WRITE, .sg_list = &sge, .num_sge = 1,
                .wr.rdma = {meeting->ranks[peer].inbox + rank * len, meeting->ranks[peer].rkey}};
            if (writes(rank, peer) && ++posted)
                MUST(ibv_post_send(qps[peer], &wr, &bad) == 0);
        }
        complete(cq, posted);
        barrier();
        for (int peer = 0; peer < total; peer++)
            for (size_t at = 0; writes(peer, rank) && at < words; at++)
                MUST(memory[peer * words + at] == pattern(peer, round, at));
    }
}

int main(int argc, char **argv)
{
    MUST(argc == 6 && (total = atoi(argv[3])) <= MAX_RANKS);
    int first = atoi(argv[4]), count = atoi(argv[5]), file = open(argv[1], O_RDWR | O_CREAT, 0666);
    to_all = strcmp(argv[2], "all") == 0;
    MUST(file >= 0 && ftruncate(file, sizeof *meeting) == 0);
    MUST((meeting = mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) != MAP_FAILED);
    for (rank = first; rank < first + count; rank++)
        if (fork() == 0) {
            alarm(LIFETIME_SECONDS);
            take_part();
            return 0;
        }
    for (int left = count, status; left > 0; left--)
        MUST(wait(&status) > 0 && status == 0);
    printf("%d ranks matched\n", count);
    return 0;
}
