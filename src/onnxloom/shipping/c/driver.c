/* The host in C: it binds buffers, turns text into codes and back, and calls the native code. */

#define TRY(call) do { Status status_ = (call); if (status_) return status_; } while (0)
#define OK CONSTANT(OK)
#define CACHE_LINE 64
#define MOST_CHUNKS 128
#define REGISTER(state, name) (state)[ABI_FRAME + ABI_##name]

/* It only grows, so that a steady stream of runs allocates nothing. Sizes have 64 bits, even where pointers have 32. */
typedef struct { void *block; char *start; uint64_t size; } Buffer;

/* Results take turns in two sets of buffers, so that one run's may be the next one's inputs. */
typedef struct NAMED(context) {
    Tensor values[N_SLOTS];
    char is_wanted[N_SLOTS];
    Buffer buffers[N_SLOTS], results[2][CONSTANT(N_OUTPUTS) + 1];
    int parity;
    /* A run's heap is the rest of its arena, and then chunks. The next run has an arena that holds them all. */
    Buffer arena, chunks[MOST_CHUNKS];
    int n_chunks;
    uint64_t heap_bytes;
    Worker *workers[CONSTANT(MAX_THREADS)];
    Buffer worker_arenas[CONSTANT(MAX_THREADS)];
    int n_workers;
    /* Whether the last failure leaves the general program a chance. */
    int may_be_guess;
    uint64_t seed;
    const char *missing;
    char message[512];
    int64_t tapes[N_TAPE_WORDS + 1];
} Context;

__attribute__((format(printf, 3, 4))) static Status fail(Context *context, Status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_message(context->message, sizeof context->message, format, arguments);
    va_end(arguments);
    return status;
}

static Status reserve(Context *context, Buffer *buffer, uint64_t size) {
    if (buffer->block && size <= buffer->size) return OK;
    size += size / 8;
    free(buffer->block);
    char *block = size < SIZE_MAX - CACHE_LINE ? malloc(size + CACHE_LINE) : NULL;
    *buffer = (Buffer){block, block ? block + CACHE_LINE - (uintptr_t)block % CACHE_LINE : NULL, size};
    return block ? OK : fail(context, CONSTANT(NO_MEMORY), "There is no memory for %lld bytes.", (long long)size);
}

static int64_t count_of(const Tensor *x) {
    int64_t count = 1;
    for (int axis = 0; axis < x->rank; axis++) count *= x->shape[axis];
    return count;
}

static uint64_t bytes_of(const Tensor *x) { return count_of(x) * ITEM_BYTES[x->type]; }

/* Makes the slot's value a tensor of this type and shape, in the slot's own memory. */
static Status allocate(Context *context, int slot, int type, int rank, const int64_t *shape) {
    Tensor *x = &context->values[slot];
    x->type = type;
    x->rank = rank;
    if (rank) memmove(x->shape, shape, rank * sizeof *shape);
    TRY(reserve(context, &context->buffers[slot], bytes_of(x)));
    x->data = context->buffers[slot].start;
    return OK;
}

static Status copy_to(Context *context, int slot, const Tensor *x) {
    TRY(allocate(context, slot, x->type, x->rank, x->shape));
    if (count_of(x)) memcpy(context->buffers[slot].start, x->data, bytes_of(x));
    return OK;
}

static void swap_buffers(Buffer *a, Buffer *b) {
    Buffer held = *a;
    *a = *b;
    *b = held;
}

static const Tensor *input_of(Context *context, const HostStep *step, int position) {
    return &context->values[step->inputs.slots[position]];
}

static const int64_t *tape_of(Context *context, const HostStep *step) { return context->tapes + step->tape_start; }

static Status refuse_sizes(Context *context, const HostStep *step, int64_t guard) {
    context->may_be_guess = guard < 0 || step->guards[guard].may_be_guess;
    return fail(context, CONSTANT(BAD_INPUT), "The model cannot run on these sizes: it needs %s. It takes %s.",
                guard < 0 ? "smaller ones" : step->guards[guard].text, SHAPES);
}

/* Binds the inputs and the early outputs, in an arena that is large enough. */
static Status prepare(Context *context, const HostStep *step, const int64_t *givens) {
    const int64_t *tape = tape_of(context, step);
    uint64_t size = (ABI_FRAME + tape[ABI_N_REGISTERS]) * sizeof(int64_t);
    int64_t *state, *port;
    if (size < context->heap_bytes) size = context->heap_bytes;
    context->heap_bytes = 0;
    do {
        TRY(reserve(context, &context->arena, size));
        state = (int64_t *)context->arena.start;
        state[ABI_TAPE] = (uintptr_t)tape;
        state[ABI_FUNCTIONS] = (uintptr_t)FUNCTIONS;
        state[ABI_GIVENS] = (uintptr_t)givens;
        port = &REGISTER(state, FIRST_PORT);
        for (int i = 0; i < step->inputs.count; i++) {
            const Tensor *x = input_of(context, step, i);
            *port++ = (uintptr_t)x->data;
            for (int axis = 0; axis < x->rank; axis++) *port++ = x->shape[axis];
        }
        if (ENTRY(PREPARE)(state) != ABI_DONE) return refuse_sizes(context, step, state[ABI_GUARD]);
    } while ((size = REGISTER(state, ARENA_BYTES)) > context->arena.size);
    state[ABI_HEAP_END] = (uintptr_t)context->arena.start + context->arena.size;
    state[ABI_STATUS] = ABI_DONE;
    state[ABI_WANTED] = INT64_MIN;
    for (int i = 0; i < step->outputs.count; i++)
        if (context->is_wanted[step->outputs.slots[i]])
            state[ABI_WANTED] |= (int64_t)1 << (i < ABI_OUTPUT_BITS ? i : ABI_OUTPUT_BITS - 1);
    for (int i = 0; i < tape[ABI_N_OUTPUTS]; i++) {
        int rank = tape[ABI_TAPE_HEADER + (step->inputs.count + i) * ABI_PORT_WORDS + ABI_RANK];
        TRY(allocate(context, step->outputs.slots[i], step->output_types[i], rank, port + 1));
        *port = (uintptr_t)context->values[step->outputs.slots[i]].data;
        port += 1 + rank;
    }
    return OK;
}

static Status extend_heap(Context *context, int64_t *state) {
    if (context->n_chunks == MOST_CHUNKS) return fail(context, CONSTANT(NO_MEMORY), "There is no memory for the run.");
    if (!context->n_chunks) context->heap_bytes = context->arena.size;
    /* A fraction of what there is already, so that a run comes back only a few times. */
    uint64_t size = state[ABI_NEEDED_BYTES];
    if (size < context->heap_bytes / 4) size = context->heap_bytes / 4;
    Buffer *chunk = &context->chunks[context->n_chunks++];
    TRY(reserve(context, chunk, size));
    context->heap_bytes += chunk->size;
    state[ABI_HEAP] = (uintptr_t)chunk->start;
    state[ABI_HEAP_END] = (uintptr_t)chunk->start + chunk->size;
    return OK;
}

static void free_chunks(Context *context) {
    for (int i = 0; i < context->n_chunks; i++) {
        free(context->chunks[i].block);
        context->chunks[i] = (Buffer){0};
    }
    context->n_chunks = 0;
}

/* Workers take blocks of rows if there are several, and otherwise tasks of each large kernel. */
static void call_team(Context *context, const HostStep *step, int64_t *state) {
    int64_t rows = REGISTER(state, ALL_ROWS), block = REGISTER(state, BLOCK_ROWS);
    if (rows <= block) state[ABI_TEAM] = 1 + context->n_workers;
    for (int i = 0; i < context->n_workers; i++) {
        Buffer *arena = &context->worker_arenas[i];
        if (rows <= block) {
            offer(context->workers[i], ENTRY_ASSIST, state);
        } else if ((i + 1) * block < rows && reserve(context, arena, REGISTER(state, ARENA_BYTES)) == OK) {
            /* Not the words that a worker may be changing by now. */
            size_t frame_bytes = tape_of(context, step)[ABI_N_REGISTERS] * sizeof *state;
            memcpy(arena->start, state, ABI_NEXT_ROW * sizeof *state);
            memcpy(arena->start + ABI_FRAME * sizeof *state, state + ABI_FRAME, frame_bytes);
            offer(context->workers[i], ENTRY_RUN, (int64_t *)arena->start);
        }
    }
}

static Status finish(Context *context, const HostStep *step, int64_t *state) {
    int has_team = 0;
    int64_t result = ABI_PAUSED;
    Status status = OK;
    while (status == OK && (result == ABI_PAUSED || result == ABI_NEEDS_MEMORY)) {
        if (!has_team && context->n_workers && REGISTER(state, WORK) > ABI_LEAST_PARALLEL_WORK) {
            call_team(context, step, state);
            has_team = 1;
        }
        result = ENTRY(RUN)(state);
        if (result == ABI_NEEDS_MEMORY) status = extend_heap(context, state);
    }
    if (result != ABI_DONE) __atomic_store_n(&state[ABI_IS_OVER], 1, __ATOMIC_RELEASE);
    for (int i = 0; has_team && i < context->n_workers; i++) ENTRY(WITHDRAW)(context->workers[i]->box);
    if (result == ABI_BAD_SIZES) return refuse_sizes(context, step, state[ABI_GUARD]);
    if (state[ABI_STATUS] == ABI_BAD_INDEX)
        return fail(context, CONSTANT(RUN_FAILED), "%s", step->failures[state[ABI_GUARD]]);
    return status;
}

static Status run_region(Context *context, const HostStep *step) {
    const int64_t givens[] = {1 + context->n_workers, (int64_t)(uintptr_t)onnxloom_weights};
    free_chunks(context);
    TRY(prepare(context, step, givens));
    int64_t *state = (int64_t *)context->arena.start, *frame = state + ABI_FRAME;
    TRY(finish(context, step, state));
    int n_early = tape_of(context, step)[ABI_N_OUTPUTS];
    for (int i = n_early; i < step->outputs.count; i++) {
        const LateOutput *late = &step->late[i - n_early];
        uintptr_t address = frame[late->base] + frame[late->offset];
        Tensor x = {step->output_types[i], frame[late->rank], {0}, (void *)address};
        memcpy(x.shape, frame + late->sizes_end - x.rank, x.rank * sizeof *x.shape);
        if (context->is_wanted[step->outputs.slots[i]]) TRY(copy_to(context, step->outputs.slots[i], &x));
    }
    return OK;
}

static int compare_words(const void *text, const void *word) { return strcmp(text, ((const Word *)word)->text); }

static Status run_text(Context *context, const HostStep *step) {
    for (int i = 0; i < step->inputs.count; i++) {
        const Tensor *x = input_of(context, step, i);
        int slot = step->outputs.slots[i], type = step->action == LABELS ? CONSTANT(STRING) : CONSTANT(INT64);
        TRY(allocate(context, slot, type, x->rank, x->shape));
        void *made = context->buffers[slot].start;
        for (int64_t at = 0, count = count_of(x); at < count; at++) {
            if (step->action == LABELS) {
                ((const char **)made)[at] = step->words[((const int64_t *)x->data)[at]].text;
                continue;
            }
            const char *text = ((const char *const *)x->data)[at];
            const Word *word = bsearch(text, step->words, step->n_words, sizeof(Word), compare_words);
            ((int64_t *)made)[at] = word ? word->code : -1;
        }
    }
    return OK;
}

static Status run_step(Context *context, const HostStep *step) {
    if (step->action == REGION) return run_region(context, step);
    if (step->action == LABELS && !context->is_wanted[step->outputs.slots[0]]) return OK;
    if (step->action != RUN_SEED) return run_text(context, step);
    context->seed = context->seed * 6364136223846793005u + 1442695040888963407u;
    return copy_to(context, step->outputs.slots[0], &(Tensor){CONSTANT(INT64), 0, {0}, &context->seed});
}

/* `sizes` holds one more than the value of each symbol that has been met. */
static Status take_input(Context *context, const Port *port, const Input *input, const Tensor *x, int64_t *sizes) {
    const Tensor *wanted = &port->tensor;
    const char *name = port->name;
    const Status bad = CONSTANT(BAD_INPUT);
    int64_t count = 1;
    if (x->type != wanted->type || x->rank != wanted->rank)
        return fail(context, bad, "The input '%s' expects %s, and got type %d and rank %d.", name, input->shape,
                    (int)x->type, x->rank);
    for (int axis = 0; axis < x->rank; axis++) {
        int64_t size = x->shape[axis], *known = &sizes[input->symbols[axis]];
        if (size < 0 || size > MOST_ELEMENTS || __builtin_mul_overflow(count, size, &count) || count > MOST_ELEMENTS)
            return fail(context, bad, "The input '%s' has a size that is negative or too large.", name);
        int64_t expected = wanted->shape[axis];
        if (input->symbols[axis]) expected = *known ? *known - 1 : size;
        if (size != expected) {
            context->may_be_guess = 1;
            return fail(context, bad, "The input '%s' expects %s: dimension %d must be %lld, not %lld.", name,
                        input->shape, axis, (long long)expected, (long long)size);
        }
        *known = size + 1;
    }
    if (count && !x->data) return fail(context, bad, "The input '%s' has no data.", name);
    for (int64_t at = 0; x->type == CONSTANT(STRING) && at < count; at++)
        if (!((const char *const *)x->data)[at])
            return fail(context, bad, "String %lld of the input '%s' is NULL.", (long long)at, name);
    context->values[input->slot] = *x;
    return OK;
}

static Status give_output(Context *context, int position, int slot, Tensor *output) {
    Buffer *own = &context->buffers[slot], *result = &context->results[context->parity][position];
    *output = context->values[slot];
    if (output->data == own->start) {
        swap_buffers(own, result);
        return OK;
    }
    TRY(reserve(context, result, bytes_of(output)));
    if (count_of(output)) memcpy(result->start, output->data, bytes_of(output));
    output->data = result->start;
    return OK;
}

static void mark_wanted(Context *context, const HostProgram *program, const int *wanted) {
    memset(context->is_wanted, 0, sizeof context->is_wanted);
    for (int i = 0; i < CONSTANT(N_OUTPUTS); i++)
        if (!wanted || wanted[i]) context->is_wanted[program->outputs.slots[i]] = 1;
    for (const HostStep *step = program->steps; step < program->steps + program->n_steps; step++)
        if (step->action == LABELS && context->is_wanted[step->outputs.slots[0]])
            context->is_wanted[step->inputs.slots[0]] = 1;
}

static Status run_program(Context *context, const HostProgram *program, const Tensor *inputs, Tensor *outputs,
                          const int *wanted) {
    int64_t sizes[N_SYMBOLS + 1] = {0};
    for (int i = 0; i < CONSTANT(N_INPUTS); i++)
        if (program->inputs[i].slot >= 0) TRY(take_input(context, &INPUTS[i], &program->inputs[i], &inputs[i], sizes));
    for (int i = 0; i < program->constant_slots.count; i++)
        context->values[program->constant_slots.slots[i]] = program->constants[i];
    mark_wanted(context, program, wanted);
    for (int i = 0; i < program->n_steps; i++) TRY(run_step(context, &program->steps[i]));
    for (int i = 0; i < CONSTANT(N_OUTPUTS); i++)
        if (!wanted || wanted[i]) TRY(give_output(context, i, program->outputs.slots[i], &outputs[i]));
    context->parity ^= 1;
    return OK;
}

Status NAMED(run_selected)(Context *context, const Tensor *inputs, Tensor *outputs, const int *wanted) {
    if (!context) return CONSTANT(NO_MEMORY);
    if (context->missing)
        return fail(context, CONSTANT(BAD_PROCESSOR), "The model was compiled for %s, and this processor lacks %s.",
                    TARGET, context->missing);
    if ((CONSTANT(N_INPUTS) && !inputs) || !outputs)
        return fail(context, CONSTANT(BAD_INPUT), "The inputs or the outputs are NULL.");
    for (const HostProgram *program = PROGRAMS;; program++) {
        context->may_be_guess = 0;
        Status status = run_program(context, program, inputs, outputs, wanted);
        if (status == OK) context->message[0] = 0;
        if (status == CONSTANT(NO_MEMORY)) {
            /* The next run must not ask for all that this one took. */
            free_chunks(context);
            context->heap_bytes = 0;
        }
        if (status == OK || !context->may_be_guess || program == PROGRAMS + N_PROGRAMS - 1) return status;
    }
}

Status NAMED(run)(Context *context, const Tensor *inputs, Tensor *outputs) {
    return NAMED(run_selected)(context, inputs, outputs, NULL);
}

int NAMED(set_threads)(Context *context, int count) {
    if (!context) return 0;
    while (context->n_workers && context->n_workers >= count) dismiss(context->workers[--context->n_workers]);
    while (!context->missing && context->n_workers + 1 < count && context->n_workers + 1 < CONSTANT(MAX_THREADS)) {
        if (!(context->workers[context->n_workers] = new_worker())) break;
        context->n_workers++;
    }
    return 1 + context->n_workers;
}

#ifdef __wasm__
__attribute__((import_module("host"), import_name("seed"))) uint64_t fresh_seed(void);
#else
static uint64_t fresh_seed(void) { return (uint64_t)time(NULL) << 32 ^ (uint64_t)clock() << 16; }
#endif

/* Undoes `packed_words`. As int64s, the tapes would be most of the code that a page downloads for a network. */
static void unpack_tapes(int64_t *words) {
    const uint8_t *next = PACKED_TAPES;
    for (int i = 0; i < N_TAPE_WORDS; i++) {
        uint64_t zigzag = 0;
        int shift = 0;
        do {
            zigzag |= (uint64_t)(*next & 0x7f) << shift;
            shift += 7;
        } while (*next++ & 0x80);
        words[i] = (int64_t)((zigzag >> 1) ^ -(zigzag & 1));
    }
}

Context *NAMED(open)(void) {
    Context *context = calloc(1, sizeof *context);
    if (!context) return NULL;
    unpack_tapes(context->tapes);
    context->missing = missing_feature();
    context->seed = fresh_seed() ^ (uintptr_t)context;
    return context;
}

void NAMED(close)(Context *context) {
    if (!context) return;
    NAMED(set_threads)(context, 1);
    for (int i = 0; i < N_SLOTS; i++) free(context->buffers[i].block);
    for (int parity = 0; parity < 2; parity++)
        for (int i = 0; i < CONSTANT(N_OUTPUTS); i++) free(context->results[parity][i].block);
    for (int i = 0; i < CONSTANT(MAX_THREADS); i++) free(context->worker_arenas[i].block);
    free_chunks(context);
    free(context->arena.block);
    free(context);
}

const char *NAMED(message)(const Context *context) { return context ? context->message : "There is no context."; }

const Port *NAMED(input)(int position) {
    return position >= 0 && position < CONSTANT(N_INPUTS) ? &INPUTS[position] : NULL;
}

const Port *NAMED(output)(int position) {
    return position >= 0 && position < CONSTANT(N_OUTPUTS) ? &OUTPUTS[position] : NULL;
}
