/* What `js/host.js` asks of a WebAssembly module. An instance holds one context. */

#include <stddef.h>

#define FOR_JS(name) __attribute__((export_name(#name)))

_Static_assert(sizeof(Tensor) == 144 && offsetof(Tensor, shape) == 8 && offsetof(Tensor, data) == 136,
               "host.js has this layout");

static Context *only_context;
static Tensor inputs[CONSTANT(N_INPUTS) + 1], outputs[CONSTANT(N_OUTPUTS)];
static Buffer feeds[CONSTANT(N_INPUTS) + 1];
static int wanted[CONSTANT(N_OUTPUTS)];

FOR_JS(identity) uint64_t web_identity(void) { return IDENTITY; }

FOR_JS(weights) const void *web_weights(void) { return onnxloom_weights; }

FOR_JS(open) int web_open(void) { return (only_context = NAMED(open)()) != NULL; }

/* Gives the input, with room for its data; or NULL if there is no memory. */
FOR_JS(input) Tensor *web_input(int position, double n_bytes) {
    if (reserve(only_context, &feeds[position], n_bytes) != OK) return NULL;
    inputs[position].data = feeds[position].start;
    return &inputs[position];
}

FOR_JS(want) void web_want(int position, int is_wanted) { wanted[position] = is_wanted; }

FOR_JS(run) Status web_run(void) { return NAMED(run_selected)(only_context, inputs, outputs, wanted); }

FOR_JS(output) const Tensor *web_output(int position) { return &outputs[position]; }

FOR_JS(message) const char *web_message(void) { return NAMED(message)(only_context); }
