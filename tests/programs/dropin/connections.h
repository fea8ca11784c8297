/* Both ends of a librdmacm connection in one process. */
#include "support.h"

#include <rdma/rdma_verbs.h>

static inline struct sockaddr_storage address(const char *ip, __be16 port)
{
    struct rdma_addrinfo *info, hints = {.ai_flags = RAI_NUMERICHOST};
    struct sockaddr_storage found = {0};
    EQUAL(rdma_getaddrinfo(ip, NULL, &hints, &info), 0);
    memcpy(&found, info->ai_dst_addr, info->ai_dst_len);
    rdma_freeaddrinfo(info);
    ((struct sockaddr_in *)&found)->sin_port = port;
    return found;
}

static inline int bind_to(struct rdma_cm_id *id, const char *ip, __be16 port)
{
    struct sockaddr_storage local = address(ip, port);
    return rdma_bind_addr(id, (struct sockaddr *)&local);
}

/* The channel's next event, which the caller acknowledges. */
static inline struct rdma_cm_event *next_event(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
    struct rdma_cm_event *event;
    CHECK(readable(channel->fd, PATIENCE_MS));
    EQUAL(rdma_get_cm_event(channel, &event), 0);
    EQUAL(event->event, kind);
    return event;
}

static inline void expect(struct rdma_cm_id *id, enum rdma_cm_event_type kind)
{
    struct rdma_cm_event *event = next_event(id->channel, kind);
    CHECK(event->id == id);
    EQUAL(rdma_ack_cm_event(event), 0);
}

static inline struct rdma_cm_id *new_id(void)
{
    struct rdma_cm_id *id;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    CHECK(channel);
    EQUAL(rdma_create_id(channel, &id, channel, RDMA_PS_TCP), 0);
    return id;
}

static inline void destroy_with_channel(struct rdma_cm_id *id)
{
    struct rdma_event_channel *channel = id->channel;
    rdma_destroy_qp(id);
    EQUAL(rdma_destroy_id(id), 0);
    rdma_destroy_event_channel(channel);
}

static inline struct rdma_cm_id *listen_on(const char *ip)
{
    struct rdma_cm_id *id = new_id();
    EQUAL(bind_to(id, ip, 0), 0);
    EQUAL(rdma_listen(id, 0), 0);
    CHECK(rdma_get_src_port(id));
    return id;
}

static inline struct rdma_cm_id *resolve(const char *ip, __be16 port)
{
    struct rdma_cm_id *id = new_id();
    struct sockaddr_storage peer = address(ip, port);
    EQUAL(rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, PATIENCE_MS), 0);
    expect(id, RDMA_CM_EVENT_ADDR_RESOLVED);
    EQUAL(rdma_resolve_route(id, PATIENCE_MS), 0);
    expect(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
    return id;
}

static inline void create_qp(struct rdma_cm_id *id)
{
    EQUAL(rdma_create_qp(id, NULL, &(struct ibv_qp_init_attr){.cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC}), 0);
}

/* The listener's next request, moved to a channel of its own. */
static inline struct rdma_cm_id *take_request(struct rdma_cm_id *listener)
{
    struct rdma_cm_event *event = next_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *id = event->id;
    CHECK(event->listen_id == listener && id->context == listener->context && id->verbs && id->port_num == 1);
    EQUAL(rdma_migrate_id(id, rdma_create_event_channel()), 0);
    EQUAL(rdma_ack_cm_event(event), 0);
    return id;
}

static inline struct end end_of(struct rdma_cm_id *id, struct ibv_cq *cq)
{
    struct end end = {.qp = id->qp, .cq = cq, .buffer = calloc(1, BUFFER)};
    CHECK(end.mr = rdma_reg_msgs(id, end.buffer, BUFFER));
    return end;
}

static inline void send_checked(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
    struct end ends[] = {end_of(from, from->send_cq), end_of(to, to->recv_cq)};
    exchange(&ends[0], &ends[1], 5000, from->qp->qp_num);
    for (size_t i = 0; i < LENGTH(ends); i++) {
        EQUAL(rdma_dereg_mr(ends[i].mr), 0);
        free(ends[i].buffer);
    }
}

/* Connects, sends each way and disconnects. Returns the context that the listener's side got. */
static inline struct ibv_context *converse(struct rdma_cm_id *listener, const char *ip)
{
    struct rdma_cm_id *client = resolve(ip, rdma_get_src_port(listener));
    create_qp(client);
    EQUAL(rdma_connect(client, NULL), 0);
    struct rdma_cm_id *server = take_request(listener);
    CHECK(rdma_get_dst_port(server) == rdma_get_src_port(client));
    create_qp(server);
    EQUAL(rdma_accept(server, NULL), 0);
    expect(client, RDMA_CM_EVENT_ESTABLISHED);
    expect(server, RDMA_CM_EVENT_ESTABLISHED);
    send_checked(client, server);
    send_checked(server, client);
    EQUAL(rdma_disconnect(client), 0);
    expect(server, RDMA_CM_EVENT_DISCONNECTED);
    EQUAL(rdma_disconnect(server), 0);
    expect(client, RDMA_CM_EVENT_DISCONNECTED);
    struct ibv_context *context = server->verbs;
    destroy_with_channel(client);
    destroy_with_channel(server);
    return context;
}
