/* An executable as C's constants. Every value of every program has a slot, and -1 stands for an omitted one. */

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef NAMED(tensor) Tensor;
typedef NAMED(port) Port;
typedef NAMED(status) Status;

typedef enum { REGION, TEXT_CODES, LABELS, MEASURE, RUN_SEED, BRANCH, LOOP } Action;

typedef struct { int count; const int *slots; } Slots;
typedef struct { const char *text; int64_t code; } Word;
typedef struct Program Program;

typedef struct {
    Action action;
    Slots inputs, outputs;
    const char *node;
    /* Of a region. `failures` has a message for each section. */
    const int64_t *tape;
    const int *output_types;
    const char *const *guards, *const *failures;
    /* In the order of their bytes for TEXT_CODES, and of their codes for LABELS. */
    const Word *words;
    int64_t n_words;
    const Program *bodies[2];
    /* Of a loop. A turn's states pass through the `spare` slots. */
    int n_states;
    const int *spare;
    const Tensor *empty_stacks;
} Step;

struct Program {
    Slots inputs, outputs, constant_slots;
    const Tensor *constants;
    int n_steps;
    const Step *steps;
};

/* `slot` is -1 if no output needs the input. Sizes with the same number in `symbols` must be equal; 0 is none. */
typedef struct { Port port; int slot; int symbols[CONSTANT(MAX_RANK)]; const char *shape; } Input;

extern const unsigned char onnxloom_weights[] __attribute__((visibility("hidden")));
