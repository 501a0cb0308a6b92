// An axis of length 0 hides the others from a limit on their product, while a sum over it still has
// results to write. Drawn calls seldom have both an empty axis and a huge one, so here all do.
#include <stdio.h>
#include <stdlib.h>

#include "mutate.h"
#include "run.h"

enum { CALLS_PER_OPERATOR = 12 };

// Around the limits, and where a cast to 32 bits gives 0 or -1.
static const int64_t HUGE_LENGTHS[] = {(1 << 29) - 1, INT32_MAX, INT64_C(1) << 32,
                                       (INT64_C(1) << 42) - 1};

// Gives the count of calls that launched a kernel.
static int try_huge_lengths(sketch call) {
  int launched = 0;
  for (int64_t *length = call.lengths; length < call.lengths + LETTERS; ++length) {
    const int64_t drawn = *length;
    for (size_t i = 0; drawn > 0 && i < sizeof HUGE_LENGTHS / sizeof HUGE_LENGTHS[0]; ++i) {
      *length = HUGE_LENGTHS[i];
      launched += check_on_gpus(&call);
    }
    *length = drawn;
  }
  return launched;
}

// One or two axes are empty.
static int try_empty_axes(const sketch *call) {
  int launched = 0;
  for (int first = 0; first < LETTERS; ++first) {
    for (int second = first; second < LETTERS; ++second) {
      if (call->lengths[first] == 0 || call->lengths[second] == 0) continue;
      sketch emptied = *call;
      emptied.lengths[first] = emptied.lengths[second] = 0;
      launched += try_huge_lengths(emptied);
    }
  }
  return launched;
}

int main(void) {
  sketch *calls = draw_calls(CALLS_PER_OPERATOR, MOST_CPU_WORK);
  int launched = 0;
  for (size_t i = 0; i < CALLS_PER_OPERATOR * OPERATOR_COUNT; ++i) {
    launched += try_empty_axes(&calls[i]);
    for (int field = 0; field < MAX_FIELDS; ++field) {
      calls[i].fields[field][ONES] = (1 << JA_MAX_RANK) - 1;
    }
    launched += try_empty_axes(&calls[i]);
  }
  free(calls);
  printf("%d calls launched a kernel\n", launched);
  return launched == 0;
}
