/* What a wheel's loader asks of its library. */

EXPORTED const char *onnxloom_missing_feature(void) { return missing_feature(); }

EXPORTED const void *onnxloom_function(unsigned number) {
    return number < sizeof FUNCTIONS / sizeof *FUNCTIONS ? (const void *)FUNCTIONS[number].address : 0;
}
