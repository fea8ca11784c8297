/* Moves data with every operation, at sizes around each MTU boundary, and compares every byte,
 * including those around and between the buffers, which must not change.
 *
 *   every_byte [-t ACK_TIMEOUT] [-r] [SERVER_ADDRESS]      -r: RC only
 *
 * The two sides take turns as initiator, on the first device. Each uses the GID of the address at
 * its end of their TCP connection, so SERVER_ADDRESS chooses between IPv4 and IPv6.
 */
#include <arpa/inet.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum {
    TCP_PORT = 18600,
    GRH = 40,
    SLACK = 128, /* room for the offsets and gaps, and guard bytes after them */
    LONGEST = 67 * 4096 + 3,
    INLINE = 64,
    GUARD = 0xa5,
    QKEY = 0x11111111,
    FIRST_PSN = 0xffffc0, /* wraps early on */
};

static const int REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

struct side {
    union ibv_gid gid;
    uint64_t memory;
    uint32_t rkey, qpn, mtu;
};

static struct side me, peer;
static int control, gid_index, ack_timeout = 18;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *qp;
static struct ibv_ah *ah;
static uint32_t lkey, step;
static _Alignas(8) uint8_t memory[LONGEST + SLACK];
static uint8_t expected[LONGEST + SLACK];
static char doing[128] = "setting up";

#define MUST(condition) \
    ((condition) ? (void)0 : errx(1, "%s: line %d: not %s (errno %d)", doing, __LINE__, #condition, errno))

static void exchange(const void *mine, void *theirs, ssize_t len)
{
    MUST(send(control, mine, len, MSG_NOSIGNAL) == len);
    MUST(recv(control, theirs, len, MSG_WAITALL) == len);
}

static void barrier(void)
{
    uint32_t theirs;
    exchange(&step, &theirs, sizeof step);
    MUST(theirs == step);
}

/* IPv4 travels as a mapped address, which is also the form of its GID. */
static void meet(const char *server)
{
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_port = htons(TCP_PORT)};
    socklen_t len = sizeof address;
    int on = 1;
    control = socket(AF_INET6, SOCK_STREAM, 0);
    if (server) {
        char text[64];
        snprintf(text, sizeof text, "%s%s", strchr(server, ':') ? "" : "::ffff:", server);
        MUST(inet_pton(AF_INET6, text, &address.sin6_addr) == 1);
        MUST(connect(control, (struct sockaddr *)&address, len) == 0);
    } else {
        int listener = control;
        setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        MUST(bind(listener, (struct sockaddr *)&address, len) == 0 && listen(listener, 1) == 0);
        MUST((control = accept(listener, NULL, NULL)) >= 0);
        close(listener);
    }
    setsockopt(control, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    MUST(getsockname(control, (struct sockaddr *)&address, &len) == 0);
    memcpy(&me.gid, &address.sin6_addr, sizeof me.gid);
}

static struct ibv_context *context;
static struct ibv_mr *region;

static void open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_port_attr port;
    union ibv_gid gid;
    MUST(devices && devices[0] && (context = ibv_open_device(devices[0])));
    MUST(ibv_query_port(context, 1, &port) == 0);
    while (ibv_query_gid(context, 1, gid_index, &gid) || memcmp(&gid, &me.gid, sizeof gid))
        MUST(++gid_index < port.gid_tbl_len);
    MUST((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 8, NULL, NULL, 0)));
    MUST(region = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE | REMOTE));
    lkey = region->lkey;
    me.rkey = region->rkey;
    me.memory = (uintptr_t)memory;
    me.mtu = port.active_mtu;
    exchange(&me, &peer, sizeof me);
}

static void connect_qp(enum ibv_qp_type type, enum ibv_mtu mtu)
{
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = {4, 4, 3, 3, INLINE}};
    MUST(qp = ibv_create_qp(pd, &init));
    me.qpn = qp->qp_num;
    exchange(&me, &peer, sizeof me);

    bool rc = type == IBV_QPT_RC, ud = type == IBV_QPT_UD;
    struct ibv_qp_attr attr = {
        .port_num = 1, .qkey = QKEY, .qp_access_flags = rc ? REMOTE : IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = mtu, .dest_qp_num = peer.qpn, .rq_psn = FIRST_PSN, .sq_psn = FIRST_PSN,
        .max_rd_atomic = 1, .max_dest_rd_atomic = 1, .min_rnr_timer = 12,
        .timeout = ack_timeout, .retry_cnt = 7, .rnr_retry = 0,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.dgid = peer.gid, .sgid_index = gid_index, .hop_limit = 64}},
    };
    int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
        (ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
            (rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
        IBV_QP_SQ_PSN | (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0),
    };
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
        MUST(ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state - IBV_QPS_INIT]) == 0);
    if (ud)
        MUST(ah = ibv_create_ah(pd, &attr.ah_attr));
}

static struct ibv_wc completion(enum ibv_wc_opcode opcode)
{
    struct ibv_wc wc;
    int count;
    for (time_t limit = time(NULL) + 60; !(count = ibv_poll_cq(cq, 1, &wc)); usleep(20))
        MUST(time(NULL) < limit);
    MUST(count == 1);
    if (wc.status != IBV_WC_SUCCESS)
        errx(1, "%s: %s", doing, ibv_wc_status_str(wc.status));
    MUST(wc.opcode == opcode && wc.wr_id == step && wc.qp_num == qp->qp_num);
    return wc;
}

static void perform(struct ibv_send_wr wr, enum ibv_wc_opcode opcode)
{
    struct ibv_send_wr *bad;
    wr.wr_id = step;
    wr.send_flags |= IBV_SEND_SIGNALED;
    MUST(ibv_post_send(qp, &wr, &bad) == 0);
    completion(opcode);
}

/* Cuts `len` bytes into as many as `pieces` unequal and unaligned entries, with gaps between. */
static int lay_out(struct ibv_sge *list, uint32_t len, int pieces, uint32_t at)
{
    int count = 0;
    for (; len; count++) {
        uint32_t part = count == pieces - 1 ? len : len / (at % 3 + 2) + 1;
        list[count] = (struct ibv_sge){(uintptr_t)memory + at, part, lkey};
        at += part + 7;
        len -= part;
    }
    return count;
}

/* Puts this step's message into an image of `memory`, after `skip` bytes of the list. */
static void paint(uint8_t *image, const struct ibv_sge *list, int count, uint32_t skip)
{
    uint32_t state = step * 2654435761u + 1, position = 0;
    for (int entry = 0; entry < count; entry++)
        for (uint32_t at = 0; at < list[entry].length; at++)
            if (position++ >= skip) {
                state = state * 1664525 + 1013904223;
                image[list[entry].addr - (uintptr_t)memory + at] = state >> 24;
            }
}

static void compare(uint32_t len)
{
    for (uint32_t at = 0; at < len; at++)
        if (memory[at] != expected[at])
            errx(1, "%s: byte %u is %#x, not %#x", doing, at, memory[at], expected[at]);
}

/* An IPv4 header takes the GRH's last 20 bytes, and the first 20 are undefined. */
static void check_grh(uint8_t *grh)
{
    int len = IN6_IS_ADDR_V4MAPPED((struct in6_addr *)&me.gid) ? 4 : 16;
    MUST(len == 4 ? grh[20] == 0x45 : grh[0] >> 4 == 6);
    MUST(!memcmp(grh + GRH - 2 * len, peer.gid.raw + 16 - len, len));
    MUST(!memcmp(grh + GRH - len, me.gid.raw + 16 - len, len));
    memset(grh, GUARD, GRH);
}

static void transfer(enum ibv_wr_opcode opcode, uint32_t len, bool initiator)
{
    bool ud = qp->qp_type == IBV_QPT_UD, is_read = opcode == IBV_WR_RDMA_READ;
    bool is_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
    bool immediate = opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    /* Nothing acknowledges a UC Write, so an empty Send after it says that it has arrived. */
    bool trailer = opcode == IBV_WR_RDMA_WRITE && qp->qp_type == IBV_QPT_UC;
    bool receives = !initiator && (is_send || immediate || trailer);
    uint32_t grh = ud && !initiator ? GRH : 0, target_at = 16 + ++step % 11;
    snprintf(doing, sizeof doing, "step %u, QP type %d, opcode %d, %u bytes, %s", step, qp->qp_type, opcode, len,
             initiator ? "initiator" : "target");

    struct ibv_sge list[3];
    int pieces = initiator ? 1 + step / 2 % 3 : is_send && !ud ? 1 + step / 7 % 3 : 1;
    int count = lay_out(list, grh + len, pieces, initiator ? 16 + step % 13 : target_at);
    memset(memory, GUARD, len + SLACK);
    memset(expected, GUARD, len + SLACK);
    paint(expected, list, count, grh);
    if (initiator != is_read)
        paint(memory, list, count, 0);
    if (receives) {
        struct ibv_recv_wr wr = {.wr_id = step, .sg_list = list, .num_sge = is_send ? count : 0}, *bad;
        MUST(ibv_post_recv(qp, &wr, &bad) == 0);
    }
    barrier();

    if (initiator) {
        struct ibv_send_wr wr = {.opcode = opcode, .sg_list = list, .num_sge = count, .imm_data = htonl(~step)};
        if (ud) {
            wr.wr.ud.ah = ah, wr.wr.ud.remote_qpn = peer.qpn, wr.wr.ud.remote_qkey = QKEY;
        } else {
            wr.wr.rdma.remote_addr = peer.memory + target_at, wr.wr.rdma.rkey = peer.rkey;
        }
        if (!is_read && len <= INLINE && len % 2)
            wr.send_flags = IBV_SEND_INLINE;
        perform(wr, is_send ? IBV_WC_SEND : is_read ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE);
        if (trailer)
            perform((struct ibv_send_wr){.opcode = IBV_WR_SEND}, IBV_WC_SEND);
    } else if (receives) {
        struct ibv_wc wc = completion(is_send || trailer ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
        MUST(wc.byte_len == (trailer ? 0 : grh + len));
        MUST(immediate == !!(wc.wc_flags & IBV_WC_WITH_IMM) && (!immediate || wc.imm_data == htonl(~step)));
        if (ud) {
            MUST(wc.src_qp == peer.qpn && (wc.wc_flags & IBV_WC_GRH));
            check_grh(memory + target_at);
        }
    }
    barrier();
    compare(len + SLACK);
}

/* The word is at offset 16 of the target, and its old value comes to offset 24 of the initiator. */
static void atomic(enum ibv_wr_opcode opcode, uint64_t old, uint64_t operand, uint64_t swap, bool initiator)
{
    bool adds = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    uint64_t new = adds ? old + operand : old == operand ? swap : old;
    snprintf(doing, sizeof doing, "step %u, atomic opcode %d, %s", ++step, opcode, initiator ? "initiator" : "target");
    memset(memory, GUARD, SLACK);
    memset(expected, GUARD, SLACK);
    memcpy(expected + (initiator ? 24 : 16), initiator ? &old : &new, 8);
    if (!initiator)
        memcpy(memory + 16, &old, 8);
    barrier();
    if (initiator) {
        struct ibv_sge result = {(uintptr_t)memory + 24, 8, lkey};
        struct ibv_send_wr wr = {
            .opcode = opcode, .sg_list = &result, .num_sge = 1, .wr.atomic = {peer.memory + 16, operand, swap, peer.rkey}};
        perform(wr, adds ? IBV_WC_FETCH_ADD : IBV_WC_COMP_SWAP);
    }
    barrier();
    compare(SLACK);
}

static void take_turn(uint32_t mtu, bool initiator)
{
    const uint32_t sizes[] = {0, 1, 2, 3, 4, 63, mtu - 4, mtu - 3, mtu - 2, mtu - 1, mtu, mtu + 1, mtu + 2, mtu + 3,
                              mtu + 4, 2 * mtu - 1, 2 * mtu, 2 * mtu + 1, 3 * mtu + 1, 67 * mtu + 3};
    const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE,
                                          IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};
    bool rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD;
    /* Only RC recovers from a burst that overruns the receiver. */
    uint32_t longest = rc ? LONGEST : ud ? mtu : 4 * mtu;
    for (int opcode = 0; opcode < (rc ? 5 : ud ? 2 : 4); opcode++)
        for (size_t size = 0; size < sizeof sizes / sizeof *sizes && sizes[size] <= longest; size++)
            transfer(opcodes[opcode], sizes[size], initiator);
    if (rc) {
        const uint64_t word = 0x0123456789abcdef;
        atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, word, 0x11111111ffffffff, 0, initiator);
        atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, UINT64_MAX, 2, 0, initiator);
        atomic(IBV_WR_ATOMIC_CMP_AND_SWP, word, word, ~word, initiator);
        atomic(IBV_WR_ATOMIC_CMP_AND_SWP, word, word ^ 1ull << 63, ~word, initiator);
    }
}

static void test(const char *name, enum ibv_qp_type type, enum ibv_mtu mtu, bool is_client)
{
    uint32_t first = step;
    connect_qp(type, mtu);
    take_turn(128 << mtu, is_client);
    take_turn(128 << mtu, !is_client);
    MUST(ibv_destroy_qp(qp) == 0);
    printf("%s, MTU %d: %u transfers matched\n", name, 128 << mtu, step - first);
}

int main(int argc, char **argv)
{
    bool rc_only = false;
    for (int option; (option = getopt(argc, argv, "rt:")) != -1;) {
        MUST(option != '?');
        if (option == 't')
            ack_timeout = atoi(optarg);
        rc_only |= option == 'r';
    }
    const char *server = argv[optind];
    meet(server);
    open_device();
    enum ibv_mtu largest = me.mtu < peer.mtu ? me.mtu : peer.mtu;
    for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= largest; mtu++) {
        test("RC", IBV_QPT_RC, mtu, server);
        if (!rc_only)
            test("UC", IBV_QPT_UC, mtu, server);
    }
    if (!rc_only)
        test("UD", IBV_QPT_UD, largest, server);
    MUST(!ah || !ibv_destroy_ah(ah));
    MUST(!ibv_dereg_mr(region) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
    return 0;
}
