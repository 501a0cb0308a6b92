// Fails each driver call that an operator makes, in turn. The operator must say so and leave the
// thread's device as it was, and the next call must work.
//
// Each trial is a new process, so that opening the driver and loading the kernels fail too.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "mutate.h"
#include "run.h"
#include "stand_in.h"

enum { RECOVERED = 0, NOTHING_FAILED = 3, MOST_DRIVER_CALLS = 40 };

static int fail_once(const sketch *call, const gpu_target *gpu, int spared) {
  stand_in_fail("any", spared);
  const ja_status failed = launch_call(call, gpu);
  if (!stand_in_has_failed()) return NOTHING_FAILED;
  require(failed.code == JA_DRIVER_ERROR && strstr(failed.message, "out of memory"), call,
          "the driver's error was not passed on", failed.message);
  require(stand_in_is_restored(), call, "the thread has another device", failed.message);
  const ja_status next = launch_call(call, gpu);
  require(next.code == JA_OK, call, "the next call failed", next.message);
  return RECOVERED;
}

static int in_new_process(const sketch *call, const gpu_target *gpu, int spared) {
  const pid_t child = fork();
  if (child == 0) _exit(fail_once(call, gpu, spared));
  int status = 0;
  if (child < 0 || waitpid(child, &status, 0) != child || !WIFEXITED(status)) exit(1);
  return WEXITSTATUS(status);
}

int main(void) {
  sketch *calls = draw_calls(1, MOST_CPU_WORK);
  size_t recoveries = 0, untried = 0;
  for (const sketch *call = calls; call < calls + OPERATOR_COUNT; ++call) {
    for (const gpu_target *gpu = GPU_TARGETS; gpu < GPU_TARGETS + GPU_TARGET_COUNT; ++gpu) {
      int spared = 0;
      while (spared < MOST_DRIVER_CALLS && in_new_process(call, gpu, spared) == RECOVERED) ++spared;
      recoveries += (size_t)spared;
      if (spared == 0) {
        printf("%s made no driver call on target %td\n", call->op->name, gpu - GPU_TARGETS);
        ++untried;
      }
    }
  }
  printf("recovered from %zu driver errors\n", recoveries);
  free(calls);
  return untried > 0;
}
