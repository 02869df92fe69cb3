#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "provider.h"

#include <string.h>

#define OFI_EVENT(name) \
    static void fire_##name(const struct record *record) { \
        lttng_ust_tracepoint(nccl_ofi_plugin, name, record); \
    }
#include "events.def"
#undef OFI_EVENT

static void fire_Sample(const char *title, uint64_t value) {
    lttng_ust_tracepoint(nccl_ofi_plugin, Sample, title, value);
}

const void *ofi_find_tracepoint(const char *wanted) {
#define OFI_EVENT(name) \
    if (strcmp(wanted, #name) == 0) return fire_##name;
#include "events.def"
    OFI_EVENT(Sample)
    return NULL;
}
