/* One listener and one channel across two devices, whose addresses are the arguments. */
#include "connections.h"

int main(int argc, char **argv)
{
    int count;
    struct ibv_context **devices = rdma_get_devices(&count);
    CHECK(argc == 3 && count == 2 && !devices[2]);
    struct rdma_cm_id *listener = listen_on("0.0.0.0");
    for (int i = 0; i < 2; i++) {
        CHECK(converse(listener, argv[i + 1]) == devices[i]);
        CHECK(listen_on(argv[i + 1])->verbs == devices[i]);
    }
    EQUAL(fcntl(listener->channel->fd, F_SETFL, O_NONBLOCK), 0);
    FAILS(rdma_get_cm_event(listener->channel, &(struct rdma_cm_event *){0}), -1, EAGAIN);
    rdma_free_devices(devices);
    return 0;
}
