/* Stands in for libnvidia-ml.so.1: one GPU, with memory and a PCIe throughput but nothing else. */
struct memory_v2 {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **gpu) { *gpu = gpu; return 0; }
int nvmlDeviceGetPcieThroughput(void *gpu, int receive, unsigned *kb) { *kb = 1 + receive; return 0; }
int nvmlDeviceGetPcieReplayCounter(void *gpu, unsigned *count) { return 3; /* not supported */ }

int nvmlDeviceGetMemoryInfo_v2(void *gpu, struct memory_v2 *memory) {
    memory->total = 8000;
    memory->used = 3000;
    return 0;
}
