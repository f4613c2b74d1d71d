/* A model's executables as C's constants. Every array that the host holds during a run has a slot. */

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ENTRY(name) ((int64_t (*)(int64_t *))FUNCTIONS[ENTRY_##name].address)

typedef NAMED(tensor) Tensor;
typedef NAMED(port) Port;
typedef NAMED(status) Status;

typedef enum { REGION, TEXT_CODES, LABELS, RUN_SEED } Action;

typedef struct { int count; const int *slots; } Slots;
typedef struct { const char *text; int64_t code; } Word;
typedef struct { const char *text; int may_be_guess; } Requirement;
/* Registers, as in `executable/format.py`. */
typedef struct { int base, offset, rank, sizes_end; } LateOutput;

typedef struct {
    Action action;
    Slots inputs, outputs;
    /* Of a region. Its tape starts at this word of a context's tapes. `failures` has a message for each section. */
    int tape_start;
    const int *output_types;
    const LateOutput *late;
    const Requirement *guards;
    const char *const *failures;
    /* In the order of their bytes for TEXT_CODES, and of their codes for LABELS. */
    const Word *words;
    int64_t n_words;
} HostStep;

/* `slot` is -1 if no output needs the input. Sizes with the same number in `symbols` must be equal; 0 is none. */
typedef struct { int slot; int symbols[CONSTANT(MAX_RANK)]; const char *shape; } Input;

/* If the first of a model's makes guesses, the general one follows. */
typedef struct {
    const Input *inputs;
    Slots outputs, constant_slots;
    const Tensor *constants;
    int n_steps;
    const HostStep *steps;
} HostProgram;

extern const unsigned char onnxloom_weights[] __attribute__((visibility("hidden")));
