/* Finds libibverbs at run time, as NCCL does, and is not linked against it: loading LIBRARY. */
#include "support.h"

#include <dlfcn.h>

#define LOAD(name, version) \
    __typeof__(name) *loaded_##name = dlvsym(library, #name, version); \
    CHECK(loaded_##name)

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library);
    LOAD(ibv_get_device_list, "IBVERBS_1.1");
    LOAD(ibv_open_device, "IBVERBS_1.1");
    LOAD(ibv_alloc_pd, "IBVERBS_1.1");
    LOAD(ibv_reg_mr_iova2, "IBVERBS_1.8");
    CHECK(!dlvsym(library, "ibv_alloc_pd", "IBVERBS_1.8"));
    struct ibv_device **list = loaded_ibv_get_device_list(NULL);
    CHECK(list && list[0]);
    struct ibv_pd *pd = loaded_ibv_alloc_pd(loaded_ibv_open_device(list[0]));
    CHECK(pd && loaded_ibv_reg_mr_iova2(pd, &argc, sizeof argc, (uintptr_t)&argc, IBV_ACCESS_LOCAL_WRITE));
    puts(list[0]->name);
    return dlclose(library);
}
