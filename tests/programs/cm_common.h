/* What the connection manager's test programs share. */
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "line %d: %s: %m\n", __LINE__, #condition); \
            exit(1); \
        } \
    } while (0)

static inline struct sockaddr_storage address_of(const char *host)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST}, *found;
    struct sockaddr_storage address = {0};
    CHECK(getaddrinfo(host, "7471", &hints, &found) == 0);
    memcpy(&address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return address;
}

static inline void listen_on(struct rdma_event_channel *channel, const char *host)
{
    struct sockaddr_storage address = address_of(host);
    struct rdma_cm_id *listener;
    CHECK(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) == 0);
    CHECK(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0);
    CHECK(rdma_listen(listener, 0) == 0);
}

static inline struct rdma_cm_id *start_resolving(struct rdma_event_channel *channel, const char *host)
{
    struct sockaddr_storage address = address_of(host);
    struct rdma_cm_id *id;
    CHECK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 30000) == 0);
    return id;
}

/* The queue pair gets the default protection domain, and completion queues of its own. */
static inline void add_queue_pair(struct rdma_cm_id *id)
{
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC, .sq_sig_all = 1, .cap = {1, 1, 1, 1, 8}};
    CHECK(rdma_create_qp(id, NULL, &init) == 0);
}
