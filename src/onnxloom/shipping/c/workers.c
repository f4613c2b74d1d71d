/* Threads that take jobs through their mailboxes, and sleep when none has come for a while. */

#ifdef _WIN32
#include <windows.h>
typedef HANDLE Thread;
typedef SRWLOCK Lock;
typedef CONDITION_VARIABLE Alarm;
#define THREAD_RESULT DWORD WINAPI
#define START(w) (InitializeSRWLock(&w->lock), InitializeConditionVariable(&w->alarm), \
                  w->thread = CreateThread(NULL, STACK_BYTES, serve, w, 0, NULL))
#define JOIN(w) (WaitForSingleObject(w->thread, INFINITE), CloseHandle(w->thread))
#define LOCK(w) AcquireSRWLockExclusive(&w->lock)
#define UNLOCK(w) ReleaseSRWLockExclusive(&w->lock)
#define SLEEP(w) SleepConditionVariableSRW(&w->alarm, &w->lock, INFINITE, 0)
#define WAKE(w) WakeConditionVariable(&w->alarm)
#else
#include <pthread.h>
typedef pthread_t Thread;
typedef pthread_mutex_t Lock;
typedef pthread_cond_t Alarm;
#define THREAD_RESULT void *
#define START(w) (w->lock = (Lock)PTHREAD_MUTEX_INITIALIZER, w->alarm = (Alarm)PTHREAD_COND_INITIALIZER, \
                  start_thread(&w->thread, serve, w))
#define JOIN(w) pthread_join(w->thread, NULL)
#define LOCK(w) pthread_mutex_lock(&w->lock)
#define UNLOCK(w) pthread_mutex_unlock(&w->lock)
#define SLEEP(w) pthread_cond_wait(&w->alarm, &w->lock)
#define WAKE(w) pthread_cond_signal(&w->alarm)
#endif

#define STACK_BYTES (1 << 20)

typedef struct {
    int64_t box[16];
    Thread thread;
    Lock lock;
    Alarm alarm;
    int is_called, is_dismissed;
} Worker;

#ifndef _WIN32
static int start_thread(Thread *thread, void *(*function)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes)) return 0;
    int failed = pthread_attr_setstacksize(&attributes, STACK_BYTES) || pthread_create(thread, &attributes, function, argument);
    pthread_attr_destroy(&attributes);
    return !failed;
}
#endif

static THREAD_RESULT serve(void *argument) {
    Worker *worker = argument;
    for (;;) {
        LOCK(worker);
        while (!worker->is_called) SLEEP(worker);
        int is_dismissed = worker->is_dismissed;
        worker->is_called = 0;
        UNLOCK(worker);
        if (is_dismissed) return 0;
        ENTRY(WATCH)(worker->box);
    }
}

static void call_worker(Worker *worker, int is_dismissed) {
    LOCK(worker);
    worker->is_called = 1;
    worker->is_dismissed = is_dismissed;
    WAKE(worker);
    UNLOCK(worker);
}

/* Gives NULL if the system has no room for it. */
static Worker *new_worker(void) {
    Worker *worker = calloc(1, sizeof *worker);
    if (worker && START(worker)) return worker;
    free(worker);
    return NULL;
}

static void dismiss(Worker *worker) {
    call_worker(worker, 1);
    JOIN(worker);
    free(worker);
}

/* It may never come, so the caller must be able to do all the work, and then withdraw the offer. */
static void offer(Worker *worker, int entry, int64_t *state) {
    int64_t (*function)(int64_t *, int64_t, int64_t) = (void *)FUNCTIONS[ENTRY_OFFER].address;
    if (!function(worker->box, FUNCTIONS[entry].word, (uintptr_t)state)) call_worker(worker, 0);
}
