// Runs the parts of CPU kernels, on as many threads as call it. The first function is the entry.

typedef unsigned long long u64;

enum { MOST_ARGUMENTS = 64, LOOKS_BEFORE_A_NAP = 100000, NAP_MICROSECONDS = 50 };

typedef struct {
  u64 after;  // the number of parts that earlier kernels have
  void *function;
  u64 arguments[MOST_ARGUMENTS];
} Part;

typedef struct {
  const Part *parts;
  u64 count;
  int (*usleep)(unsigned);
  _Atomic u64 begun, ended;
} Queue;

static void call(const Part *);

// A part is taken only when it can begin, so a thread that naps holds nobody up.
void work(Queue *queue) {
  u64 next, looks = 0;
  while ((next = queue->begun) < queue->count) {
    const Part *part = &queue->parts[next];
    if (queue->ended < part->after) {
      if (++looks > LOOKS_BEFORE_A_NAP) queue->usleep(NAP_MICROSECONDS);
    } else if (__sync_bool_compare_and_swap((u64 *)&queue->begun, next, next + 1)) {
      call(part);
      queue->ended++;
      looks = 0;
    }
  }
}

#define FOUR(each, n) each(n), each(n + 1), each(n + 2), each(n + 3)
#define SIXTEEN(each, n) FOUR(each, n), FOUR(each, n + 4), FOUR(each, n + 8), FOUR(each, n + 12)
#define ALL(each) SIXTEEN(each, 0), SIXTEEN(each, 16), SIXTEEN(each, 32), SIXTEEN(each, 48)
#define TYPE(n) u64
#define VALUE(n) part->arguments[n]

// A kernel ignores the arguments past its own.
static void call(const Part *part) { ((void (*)(ALL(TYPE)))part->function)(ALL(VALUE)); }
