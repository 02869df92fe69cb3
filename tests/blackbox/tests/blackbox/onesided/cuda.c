// Stands in for libcuda.so. GPU memory is host memory, and a stream is a thread that runs late, so
// that whoever does not wait for it sees wrong data. It stands still while the file `note-stall`
// exists. A call aborts if it has no context, or could spoil a graph's capture.
#include <assert.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RELAXED = 2, NOT_READY = 600, DEPTH = 4096 };
struct work { enum { COPY, ADD, WRITE, END } kind; void *to; uint64_t from, len; };
struct stream {
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t filled;
  _Atomic size_t queued, done;
  struct work work[DEPTH];
};
static _Thread_local int contexts, mode;

static int checked(void) {
  assert(contexts > 0 && mode == RELAXED);
  return 0;
}

static void *run(void *argument) {
  for (struct stream *s = argument;; s->done++) {
    pthread_mutex_lock(&s->lock);
    while (s->done == s->queued) pthread_cond_wait(&s->filled, &s->lock);
    pthread_mutex_unlock(&s->lock);
    while (access("note-stall", F_OK) == 0) usleep(1000);
    struct work w = s->work[s->done % DEPTH];
    switch (w.kind) {
      case COPY: usleep(50), memcpy(w.to, (void *)w.from, w.len); break;
      case ADD: __atomic_fetch_add((uint64_t *)w.to, w.from, __ATOMIC_RELEASE); break;
      case WRITE: __atomic_store_n((uint32_t *)w.to, w.from, __ATOMIC_RELEASE); break;
      case END: return NULL;
    }
  }
}

static int queue(struct stream *s, struct work work) {
  pthread_mutex_lock(&s->lock);
  assert(s->queued - s->done < DEPTH);
  s->work[s->queued % DEPTH] = work;
  s->queued++;
  pthread_cond_signal(&s->filled);
  pthread_mutex_unlock(&s->lock);
  return checked();
}

int cuDriverGetVersion(int *version) { return *version = getenv("OLD_DRIVER") ? 11080 : 12000, 0; }
int cuPointerGetAttribute(int *device, int attribute, void *address) { return *device = 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &contexts, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxCreate_v3(void **context) { return *context = malloc(1 << 20), contexts++, checked(); }
int cuCtxDestroy_v2(void *context) { return free(context), 0; }
int cuCtxPushCurrent_v2(void *context) { return contexts++, 0; }
int cuCtxPopCurrent_v2(void **context) { return contexts--, 0; }
int cuCtxGetStreamPriorityRange(int *least, int *greatest) { return *least = *greatest = checked(); }
int cuMemHostAlloc(void **memory, size_t size, unsigned flags) { return *memory = valloc(size), checked(); }
int cuMemFreeHost(void *memory) { return free(memory), checked(); }
int cuModuleLoadData(void **module, void *image) { return *module = image, checked(); }
int cuModuleGetFunction(void **kernel, char *module, char *name) { return !(*kernel = strstr(module, name)); }
int cuModuleUnload(void *module) { return checked(); }
int cuStreamQuery(struct stream *s) { return s->done == s->queued ? checked() : NOT_READY; }

int cuThreadExchangeStreamCaptureMode(int *other) {
  int old = mode;
  return mode = *other, *other = old, 0;
}

int cuStreamCreateWithPriority(struct stream **s, unsigned flags, int priority) {
  assert(flags == 1);  // a blocking stream would wait for the user's default stream
  *s = calloc(1, sizeof **s);
  return checked() + pthread_create(&(*s)->thread, NULL, run, *s);
}

int cuStreamSynchronize(struct stream *s) {
  while (cuStreamQuery(s) == NOT_READY) usleep(50);
  return 0;
}

int cuStreamDestroy_v2(struct stream *s) {
  queue(s, (struct work){END});
  pthread_join(s->thread, NULL);
  return free(s), 0;
}

int cuMemcpyAsync(void *to, uint64_t from, size_t len, struct stream *s) {
  return queue(s, (struct work){COPY, to, from, len});
}

int cuStreamWriteValue32_v2(struct stream *s, void *to, uint32_t value, unsigned flags) {
  return queue(s, (struct work){WRITE, to, value});
}

int cuLaunchKernel(void *kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared,
                   struct stream *s, uint64_t **arguments, void **extra) {
  return queue(s, (struct work){ADD, (void *)*arguments[0], *arguments[1]});
}
