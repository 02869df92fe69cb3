/* Stable Rust cannot define a C-variadic function, so the logger formats here. */
#define _GNU_SOURCE
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

bool nccl_net_host_wants(int level);
void nccl_net_host_emit(int level, unsigned long flags, const char *text);

void nccl_net_host_log(int level, unsigned long flags, const char *file, int line,
                       const char *format, ...) {
    (void)file;
    (void)line;
    if (!nccl_net_host_wants(level)) return;
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) return;
    nccl_net_host_emit(level, flags, text);
    free(text);
}
