/* A model that onnxloom has compiled for $target.
 *
 * A context holds the memory of one run at a time. Give each thread its own; the library has no other state.
 *
$ports
 */
#ifndef ${PREFIX}_H
#define ${PREFIX}_H

#include <stdint.h>

#ifndef ${PREFIX}_API
#define ${PREFIX}_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define ${PREFIX}_N_INPUTS $n_inputs
#define ${PREFIX}_N_OUTPUTS $n_outputs
#define ${PREFIX}_N_COLUMNS $n_columns
#define ${PREFIX}_MAX_RANK $max_rank
#define ${PREFIX}_MAX_THREADS 256

typedef enum {
    ${PREFIX}_OK,
    ${PREFIX}_BAD_INPUT,     /* An input has the wrong type or shape. */
    ${PREFIX}_RUN_FAILED,    /* A node cannot take the values that reached it. */
    ${PREFIX}_NO_MEMORY,
    ${PREFIX}_BAD_PROCESSOR  /* This processor lacks what the library needs. */
} ${prefix}_status;

/* ONNX's numbers. A BOOL is a byte of 0 or 1, a 16-bit float is its bits, and a STRING is a `const char *` to UTF-8. */
typedef enum {
$types
} ${prefix}_type;

/* Its elements follow one another in C's order. */
typedef struct {
    ${prefix}_type type;
    int rank;
    int64_t shape[${PREFIX}_MAX_RANK];
    const void *data;
} ${prefix}_tensor;

/* A size that varies is -1. `classes` names the columns of a classifier's probabilities, if the model lists them. */
typedef struct {
    const char *name;
    ${prefix}_tensor tensor;
    int n_classes;
    const char *const *classes;
} ${prefix}_port;

/* A named column of the table that the model scores. It is element `index` of the `width` in a row of its `input`.
 * One with categories is fed as the place of its value among `texts` or `numbers`. One of text has `gap` for a gap. */
typedef struct {
    const char *name;
    int input, index, width;
    ${prefix}_type type;
    int n_categories;
    const char *const *texts;
    const double *numbers;
    const char *gap;
    int gapless, finite;
} ${prefix}_column;

typedef struct ${prefix}_context ${prefix}_context;

/* These give NULL past the last. */
${PREFIX}_API const ${prefix}_port *${prefix}_input(int position);
${PREFIX}_API const ${prefix}_port *${prefix}_output(int position);
${PREFIX}_API const ${prefix}_column *${prefix}_column_at(int position);

/* These put a table's own value into a row of `data`, which is that of the column's input. A category becomes its code,
 * or NaN if it is unknown. NULL and NaN are gaps. Text is not copied, so it must last until the run.
 * They give BAD_INPUT for text in the place of a number or the reverse, for a number that the type cannot hold, for
 * a gap in a column that is `gapless`, and for an infinity in one that is `finite`. */
${PREFIX}_API ${prefix}_status ${prefix}_set_number(const ${prefix}_column *column, void *data, int64_t row, double value);
${PREFIX}_API ${prefix}_status ${prefix}_set_text(const ${prefix}_column *column, void *data, int64_t row, const char *value);

/* Gives NULL if there is no memory. */
${PREFIX}_API ${prefix}_context *${prefix}_open(void);

/* Fills `outputs`. Their data is the context's, and lasts until its next run has ended: it may be fed to that run. */
${PREFIX}_API ${prefix}_status ${prefix}_run(
    ${prefix}_context *context, const ${prefix}_tensor *inputs, ${prefix}_tensor *outputs);

/* As the above, for the outputs whose entry in `wanted` is not 0. It leaves out the others, and the work that they need. */
${PREFIX}_API ${prefix}_status ${prefix}_run_selected(
    ${prefix}_context *context, const ${prefix}_tensor *inputs, ${prefix}_tensor *outputs, const int *wanted);

/* Lets the context's runs use this many threads, the caller's included, and gives how many it got. It starts with 1. */
${PREFIX}_API int ${prefix}_set_threads(${prefix}_context *context, int count);

/* Why the last run failed. */
${PREFIX}_API const char *${prefix}_message(const ${prefix}_context *context);

/* Frees all that the context holds. */
${PREFIX}_API void ${prefix}_close(${prefix}_context *context);

#ifdef __cplusplus
}
#endif
#endif
