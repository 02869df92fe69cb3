/* LTTng reads this file several times, with different meanings for its macros. */
#undef LTTNG_UST_TRACEPOINT_PROVIDER
#define LTTNG_UST_TRACEPOINT_PROVIDER nccl_ofi_plugin
#undef LTTNG_UST_TRACEPOINT_INCLUDE
#define LTTNG_UST_TRACEPOINT_INCLUDE "provider.h"

#ifndef OFI_RECORD
#define OFI_RECORD
#include <stdint.h>

/* `Record` in the tracer's lttng.rs. */
struct record {
    const char *peer;
    uint64_t comm;
    uint64_t request;
    int32_t dev;
    int32_t rail;
    uint32_t size;
    uint32_t seq;
};
#endif

#if !defined(OFI_PROVIDER_H) || defined(LTTNG_UST_TRACEPOINT_HEADER_MULTI_READ)
#define OFI_PROVIDER_H
#include <lttng/tracepoint.h>

LTTNG_UST_TRACEPOINT_EVENT_CLASS(nccl_ofi_plugin, event,
    LTTNG_UST_TP_ARGS(const struct record *, record),
    LTTNG_UST_TP_FIELDS(
        lttng_ust_field_integer(int32_t, dev, record->dev)
        lttng_ust_field_integer(int32_t, rail_id, record->rail)
        lttng_ust_field_integer(uint32_t, size, record->size)
        lttng_ust_field_integer_hex(uint64_t, comm, record->comm)
        lttng_ust_field_integer(uint32_t, msg_seq_num, record->seq)
        lttng_ust_field_integer_hex(uint64_t, request, record->request)
        lttng_ust_field_string(peer, record->peer)))

#define OFI_EVENT(name) \
    LTTNG_UST_TRACEPOINT_EVENT_INSTANCE(nccl_ofi_plugin, event, nccl_ofi_plugin, name, \
        LTTNG_UST_TP_ARGS(const struct record *, record))
#include "events.def"
#undef OFI_EVENT

LTTNG_UST_TRACEPOINT_EVENT(nccl_ofi_plugin, Sample,
    LTTNG_UST_TP_ARGS(const char *, title, uint64_t, value),
    LTTNG_UST_TP_FIELDS(
        lttng_ust_field_string(title, title)
        lttng_ust_field_integer(uint64_t, value, value)))

#endif

#include <lttng/tracepoint-event.h>
