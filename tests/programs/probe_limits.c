/* Finds limits by trial, as libraries do. With an argument it then gives up on a refused call. */
#include "../../examples/mistakes/common.h"

int main(int argc, char **argv)
{
    static struct end end;
    open_end(&end, IBV_QPT_RC);
    struct ibv_qp_init_attr init = {.send_cq = end.cq, .recv_cq = end.cq, .qp_type = IBV_QPT_RC};
    for (init.cap.max_inline_data = 1024; !ibv_create_qp(end.pd, &init);)
        init.cap.max_inline_data /= 2;
    int entries = 1 << 30;
    while (!ibv_create_cq(end.pd->context, entries, NULL, NULL, 0))
        entries /= 2;
    bool has_windows = ibv_alloc_mw(end.pd, IBV_MW_TYPE_2);
    printf("inline %u, cqe %d, windows %d\n", init.cap.max_inline_data, entries, has_windows);
    fflush(stdout);
    if (argc == 1)
        return 0;
    init.cap.max_send_sge = atoi(argv[1]);
    if (!ibv_create_qp(end.pd, &init))
        abort();
}
