// The loop that borrows XLA's threads, on a stand-in for XLA whose helpers start at once, after the
// call has returned, or never. A build with JA_SANITIZE=THREAD reports any race.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "xla/frame.h"
#include "xla/thread_pool.h"

enum { THREADS = 4, TASKS = 37, LOOPS = 2000 };
typedef enum start { AT_ONCE, LATE, NEVER, STARTS } start;

typedef struct helper {
  XLA_FFI_Task *task;
  void *data;
  start starts;
  pthread_t thread;
} helper;

static helper helpers[THREADS];
static int helper_count;

static void *help(void *untyped) {
  const helper *own = untyped;
  own->task(own->data);
  return NULL;
}

static XLA_FFI_Error *count_threads(XLA_FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = THREADS;
  return NULL;
}

static XLA_FFI_Error *schedule(XLA_FFI_ThreadPool_Schedule_Args *args) {
  helper *own = &helpers[helper_count++];
  own->task = args->task, own->data = args->data;
  if (own->starts == AT_ONCE && pthread_create(&own->thread, NULL, help, own) != 0) abort();
  return own->starts == NEVER ? (XLA_FFI_Error *)own : NULL;
}

static void destroy_error(XLA_FFI_Error_Destroy_Args *args) { (void)args; }

// None is atomic, so two threads on one task or with one worker's number would race.
typedef struct tally {
  int of_task[TASKS], of_worker[THREADS];
} tally;

static void count(void *data, int64_t index, int32_t worker) {
  tally *runs = data;
  for (volatile int turn = 0; turn < 1000; ++turn) {  // long enough for a helper to arrive
  }
  ++runs->of_task[index], ++runs->of_worker[worker];
}

int main(void) {
  const XLA_FFI_Api api = {.XLA_FFI_ThreadPool_NumThreads = count_threads,
                           .XLA_FFI_ThreadPool_Schedule = schedule,
                           .XLA_FFI_Error_Destroy = destroy_error};
  XLA_FFI_CallFrame frame = {.api = &api};
  int wrong = 0, shared = 0;
  for (int loop = 0; loop < LOOPS; ++loop) {
    helper_count = 0;
    for (int i = 0, mix = loop; i < THREADS; ++i, mix /= STARTS) helpers[i].starts = mix % STARTS;
    tally runs = {0};
    ja_xla_parallel_for(&frame, count, &runs, TASKS, THREADS);
    for (int i = 0; i < TASKS; ++i) wrong += runs.of_task[i] != 1;
    shared += runs.of_worker[1] > 0;
    for (helper *own = helpers; own < helpers + helper_count; ++own) {
      if (own->starts == AT_ONCE) (void)pthread_join(own->thread, NULL);
      if (own->starts == LATE) help(own);
    }
    wrong += helper_count != THREADS - 1;
  }
  printf("%d loops, %d of them shared, with %d faults\n", LOOPS, shared, wrong);
  return wrong != 0;
}
