/* Runs the tables above, as `executable/load.py` and `launch.py` run an executable in Python. */

#define TRY(call) do { Status status_ = (call); if (status_) return status_; } while (0)
#define OK CONSTANT(OK)
#define CACHE_LINE 64

/* It only grows, so that a steady stream of runs allocates nothing. */
typedef struct { void *block; char *start; size_t size; } Buffer;

/* Results take turns in two sets of buffers, so that one run's may be the next one's inputs. */
typedef struct NAMED(context) {
    Tensor values[N_SLOTS];
    Buffer buffers[N_SLOTS], results[2][CONSTANT(N_OUTPUTS) + 1], arena;
    int parity;
    uint64_t seed;
    const char *missing;
    char message[512];
} Context;

__attribute__((format(printf, 3, 4))) static Status fail(Context *context, Status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->message, sizeof context->message, format, arguments);
    va_end(arguments);
    return status;
}

/* The first `kept` bytes survive. */
static Status reserve(Context *context, Buffer *buffer, size_t size, size_t kept) {
    if (buffer->block && size <= buffer->size) return OK;
    size += size / (kept ? 1 : 8);
    void *block = malloc(size + CACHE_LINE);
    if (!block) return fail(context, CONSTANT(NO_MEMORY), "There is no memory for %.0f bytes.", (double)size);
    char *start = (char *)block + CACHE_LINE - (uintptr_t)block % CACHE_LINE;
    if (kept) memcpy(start, buffer->start, kept);
    free(buffer->block);
    *buffer = (Buffer){block, start, size};
    return OK;
}

static int64_t count_of(const Tensor *x) {
    int64_t count = 1;
    for (int axis = 0; axis < x->rank; axis++) count *= x->shape[axis];
    return count;
}

static size_t bytes_of(const Tensor *x) { return count_of(x) * ITEM_BYTES[x->type]; }

/* Makes the slot's value a tensor of this type and shape, in the slot's own memory. */
static Status allocate(Context *context, int slot, int type, int rank, const int64_t *shape) {
    Tensor *x = &context->values[slot];
    x->type = type, x->rank = rank;
    if (rank) memmove(x->shape, shape, rank * sizeof *shape);
    TRY(reserve(context, &context->buffers[slot], bytes_of(x), 0));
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
    *a = *b, *b = held;
}

static const Tensor *input_of(Context *context, const Step *step, int position) {
    return step->inputs.slots[position] < 0 ? NULL : &context->values[step->inputs.slots[position]];
}

static Status run_region(Context *context, const Step *step) {
    const int64_t givens[] = {1, (int64_t)(uintptr_t)onnxloom_weights}, *tape = step->tape;
    size_t state_bytes = (ABI_FRAME + tape[ABI_N_REGISTERS]) * sizeof(int64_t), size = state_bytes;
    int64_t *state, *port;
    do {
        TRY(reserve(context, &context->arena, size, 0));
        state = (int64_t *)context->arena.start, port = state + ABI_FRAME + ABI_FIRST_PORT;
        state[ABI_TAPE] = (uintptr_t)tape, state[ABI_FUNCTIONS] = (uintptr_t)FUNCTIONS;
        state[ABI_GIVENS] = (uintptr_t)givens, state[ABI_WANTED] = -1;
        for (int i = 0; i < step->inputs.count; i++) {
            const Tensor *x = input_of(context, step, i);
            if (x->rank != tape[ABI_TAPE_HEADER + i * ABI_PORT_WORDS + ABI_RANK])
                return fail(context, CONSTANT(RUN_FAILED), "A value is not of the rank that the code was made for.");
            *port++ = (uintptr_t)x->data;
            for (int axis = 0; axis < x->rank; axis++) *port++ = x->shape[axis];
        }
        if (((int64_t (*)(int64_t *))FUNCTIONS[ENTRY_PREPARE])(state) != ABI_DONE)
            return fail(context, CONSTANT(BAD_INPUT), "The model cannot run on these sizes: it needs %s. It takes %s.",
                        state[ABI_GUARD] < 0 ? "smaller ones" : step->guards[state[ABI_GUARD]], SHAPES);
    } while ((size = state[ABI_FRAME + ABI_ARENA_BYTES]) > context->arena.size);
    for (int i = 0; i < step->outputs.count; i++) {
        int rank = tape[ABI_TAPE_HEADER + (step->inputs.count + i) * ABI_PORT_WORDS + ABI_RANK];
        TRY(allocate(context, step->outputs.slots[i], step->output_types[i], rank, port + 1));
        *port = (uintptr_t)context->values[step->outputs.slots[i]].data, port += 1 + rank;
    }
    int64_t status;
    while ((status = ((int64_t (*)(int64_t *))FUNCTIONS[ENTRY_RUN])(state)) == ABI_PAUSED) {}
    return status == ABI_DONE ? OK : fail(context, CONSTANT(RUN_FAILED), "%s", step->failures[state[ABI_GUARD]]);
}

static int compare_words(const void *text, const void *word) { return strcmp(text, ((const Word *)word)->text); }

static Status run_text(Context *context, const Step *step) {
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

static Status run_program(Context *context, const Program *program);

/* Hands a body the step's inputs from `first` on, as its last. */
static void pass_outer(Context *context, const Step *step, int first, const Program *body) {
    for (int i = first; i < step->inputs.count; i++)
        context->values[body->inputs.slots[body->inputs.count - step->inputs.count + i]] = *input_of(context, step, i);
}

static Status read_number(Context *context, const Step *step, const Tensor *x, int64_t *number) {
    if (count_of(x) != 1 || (x->type != CONSTANT(BOOL) && x->type != CONSTANT(INT64)))
        return fail(context, CONSTANT(RUN_FAILED), "%s failed: a count or condition is not one value.", step->node);
    *number = x->type == CONSTANT(BOOL) ? *(const uint8_t *)x->data : *(const int64_t *)x->data;
    return OK;
}

static Status run_branch(Context *context, const Step *step) {
    int64_t condition;
    TRY(read_number(context, step, input_of(context, step, 0), &condition));
    const Program *body = step->bodies[!condition];
    pass_outer(context, step, 1, body);
    TRY(run_program(context, body));
    for (int i = 0; i < step->outputs.count; i++)
        context->values[step->outputs.slots[i]] = context->values[body->outputs.slots[i]];
    return OK;
}

static Status push(Context *context, const Step *step, int slot, int64_t turn, const Tensor *x) {
    Tensor *stack = &context->values[slot];
    size_t bytes = bytes_of(x);
    if (turn && (stack->rank != x->rank + 1 || memcmp(stack->shape + 1, x->shape, x->rank * sizeof *x->shape)))
        return fail(context, CONSTANT(RUN_FAILED), "%s failed: a scanned output changes shape.", step->node);
    TRY(reserve(context, &context->buffers[slot], bytes * (turn + 1), bytes * turn));
    *stack = (Tensor){x->type, x->rank + 1, {turn + 1}, context->buffers[slot].start};
    memcpy(stack->shape + 1, x->shape, x->rank * sizeof *x->shape);
    if (bytes) memcpy(context->buffers[slot].start + bytes * turn, x->data, bytes);
    return OK;
}

/* A body takes the turn, the condition and the states, and gives the last two, then the elements to stack. */
static Status run_loop(Context *context, const Step *step) {
    static const uint8_t yes = 1;
    const Program *body = step->bodies[0];
    const Tensor *count = input_of(context, step, 0), *condition = input_of(context, step, 1);
    const int *carried = body->inputs.slots + 1, *made = body->outputs.slots, n_states = step->n_states;
    Tensor *values = context->values;
    int64_t limit = INT64_MAX, turn = 0, going = 1;
    if (count) TRY(read_number(context, step, count, &limit));
    if (condition) TRY(read_number(context, step, condition, &going));
    values[carried[0]] = condition ? *condition : (Tensor){CONSTANT(BOOL), 0, {0}, &yes};
    for (int i = 0; i < n_states; i++) values[carried[1 + i]] = *input_of(context, step, 2 + i);
    pass_outer(context, step, 2 + n_states, body);
    for (; going && turn < limit; turn++) {
        TRY(copy_to(context, body->inputs.slots[0], &(Tensor){CONSTANT(INT64), 0, {0}, &turn}));
        TRY(run_program(context, body));
        for (int i = n_states; i < step->outputs.count; i++)
            TRY(push(context, step, step->outputs.slots[i], turn, &values[made[1 + i]]));
        for (int i = 0; i <= n_states; i++) TRY(copy_to(context, step->spare[i], &values[made[i]]));
        for (int i = 0; i <= n_states; i++) {
            swap_buffers(&context->buffers[step->spare[i]], &context->buffers[carried[i]]);
            values[carried[i]] = values[step->spare[i]];
        }
        if (condition || !count) TRY(read_number(context, step, &values[carried[0]], &going));
    }
    for (int i = 0; i < step->outputs.count; i++) {
        if (i < n_states) values[step->outputs.slots[i]] = values[carried[1 + i]];
        else if (!turn && step->empty_stacks) values[step->outputs.slots[i]] = step->empty_stacks[i - n_states];
        else if (!turn) return fail(context, CONSTANT(RUN_FAILED), "%s makes no turn to show its shapes.", step->node);
    }
    return OK;
}

static Status run_step(Context *context, const Step *step) {
    switch (step->action) {
    case REGION: return run_region(context, step);
    case TEXT_CODES: case LABELS: return run_text(context, step);
    case BRANCH: return run_branch(context, step);
    case LOOP: return run_loop(context, step);
    case MEASURE: {
        const int64_t shape[] = {*(const int64_t *)input_of(context, step, 0)->data, 0};
        return allocate(context, step->outputs.slots[0], CONSTANT(INT64), 2, shape);
    }
    default:
        context->seed = context->seed * 6364136223846793005u + 1442695040888963407u;
        return copy_to(context, step->outputs.slots[0], &(Tensor){CONSTANT(INT64), 0, {0}, &context->seed});
    }
}

static Status run_program(Context *context, const Program *program) {
    for (int i = 0; i < program->constant_slots.count; i++)
        context->values[program->constant_slots.slots[i]] = program->constants[i];
    for (int i = 0; i < program->n_steps; i++) TRY(run_step(context, &program->steps[i]));
    return OK;
}

/* `sizes` holds one more than the value of each symbol that has been met. */
static Status take_input(Context *context, const Input *input, const Tensor *x, int64_t *sizes) {
    const Tensor *wanted = &input->port.tensor;
    const char *name = input->port.name;
    const Status bad = CONSTANT(BAD_INPUT);
    int64_t count = 1;
    if (x->type != wanted->type || x->rank != wanted->rank)
        return fail(context, bad, "The input '%s' expects %s, and got type %d and rank %d.", name, input->shape,
                    (int)x->type, x->rank);
    for (int axis = 0; axis < x->rank; axis++) {
        int64_t size = x->shape[axis], *known = &sizes[input->symbols[axis]];
        if (size < 0 || size > MOST_ELEMENTS || __builtin_mul_overflow(count, size, &count) || count > MOST_ELEMENTS)
            return fail(context, bad, "The input '%s' has a size that is negative or too large.", name);
        int64_t expected = !input->symbols[axis] ? wanted->shape[axis] : *known ? *known - 1 : size;
        if (size != expected)
            return fail(context, bad, "The input '%s' expects %s: dimension %d must be %lld, not %lld.", name,
                        input->shape, axis, (long long)expected, (long long)size);
        *known = size + 1;
    }
    if (count && !x->data) return fail(context, bad, "The input '%s' has no data.", name);
    for (int64_t at = 0; x->type == CONSTANT(STRING) && at < count; at++)
        if (!((const char *const *)x->data)[at])
            return fail(context, bad, "String %lld of the input '%s' is NULL.", (long long)at, name);
    context->values[input->slot] = *x;
    return OK;
}

static Status give_output(Context *context, int position, Tensor *output) {
    int slot = MAIN->outputs.slots[position];
    Buffer *own = &context->buffers[slot], *result = &context->results[context->parity][position];
    *output = context->values[slot];
    if (output->data == own->start) {
        swap_buffers(own, result);
        return OK;
    }
    TRY(reserve(context, result, bytes_of(output), 0));
    if (count_of(output)) memcpy(result->start, output->data, bytes_of(output));
    output->data = result->start;
    return OK;
}

Status NAMED(run)(Context *context, const Tensor *inputs, Tensor *outputs) {
    int64_t sizes[N_SYMBOLS + 1] = {0};
    if (!context) return CONSTANT(NO_MEMORY);
    context->message[0] = 0;
    if (context->missing)
        return fail(context, CONSTANT(BAD_PROCESSOR), "The model was compiled for %s, and this processor lacks %s.",
                    TARGET, context->missing);
    if ((CONSTANT(N_INPUTS) && !inputs) || !outputs)
        return fail(context, CONSTANT(BAD_INPUT), "The inputs or the outputs are NULL.");
    for (int i = 0; i < CONSTANT(N_INPUTS); i++)
        if (INPUTS[i].slot >= 0) TRY(take_input(context, &INPUTS[i], &inputs[i], sizes));
    TRY(run_program(context, MAIN));
    for (int i = 0; i < CONSTANT(N_OUTPUTS); i++) TRY(give_output(context, i, &outputs[i]));
    context->parity ^= 1;
    return OK;
}

Context *NAMED(open)(void) {
    Context *context = calloc(1, sizeof *context);
    if (!context) return NULL;
    context->missing = missing_feature();
    context->seed = (uint64_t)time(NULL) << 32 ^ (uint64_t)clock() << 16 ^ (uintptr_t)context;
    return context;
}

void NAMED(close)(Context *context) {
    if (!context) return;
    for (int i = 0; i < N_SLOTS; i++) free(context->buffers[i].block);
    for (int i = 0; i < 2 * CONSTANT(N_OUTPUTS); i++) free(context->results[i % 2][i / 2].block);
    free(context->arena.block);
    free(context);
}

const char *NAMED(message)(const Context *context) { return context ? context->message : "There is no context."; }

const Port *NAMED(input)(int position) {
    return position >= 0 && position < CONSTANT(N_INPUTS) ? &INPUTS[position].port : NULL;
}

const Port *NAMED(output)(int position) {
    return position >= 0 && position < CONSTANT(N_OUTPUTS) ? &OUTPUTS[position] : NULL;
}
