/* In the place of `workers.c`, for a system with no threads: no worker can be had, so none is ever given a job. */

typedef struct { int64_t box[1]; } Worker;

static Worker *new_worker(void) { return NULL; }

static void dismiss(Worker *worker) {}

static void offer(Worker *worker, int entry, int64_t *state) {}
