/* Puts a table's own values into the rows of an input, by the rules in docs/tables.md. Nothing is parsed or printed. */

#include <float.h>
#include <math.h>

typedef NAMED(column) Column;

/* `end` is one past the type's largest value. */
#define STORE_WHOLE(type, least, end) \
    if (!(value >= (least) && value < (end)) || (type)value != value) return CONSTANT(BAD_INPUT); \
    ((type *)data)[at] = (type)value; \
    return OK

static Status store(const Column *column, void *data, int64_t row, double value) {
    int64_t at = row * column->width + column->index;
    switch (column->type) {
    case CONSTANT(FLOAT32):
        if (isfinite(value) && fabs(value) > FLT_MAX) return CONSTANT(BAD_INPUT);
        ((float *)data)[at] = value;
        return OK;
    case CONSTANT(FLOAT64):
        ((double *)data)[at] = value;
        return OK;
    case CONSTANT(BOOL): STORE_WHOLE(uint8_t, 0, 2);
    case CONSTANT(INT8): STORE_WHOLE(int8_t, -0x1p7, 0x1p7);
    case CONSTANT(UINT8): STORE_WHOLE(uint8_t, 0, 0x1p8);
    case CONSTANT(INT16): STORE_WHOLE(int16_t, -0x1p15, 0x1p15);
    case CONSTANT(UINT16): STORE_WHOLE(uint16_t, 0, 0x1p16);
    case CONSTANT(INT32): STORE_WHOLE(int32_t, -0x1p31, 0x1p31);
    case CONSTANT(UINT32): STORE_WHOLE(uint32_t, 0, 0x1p32);
    case CONSTANT(INT64): STORE_WHOLE(int64_t, -0x1p63, 0x1p63);
    case CONSTANT(UINT64): STORE_WHOLE(uint64_t, 0, 0x1p64);
    default: return CONSTANT(BAD_INPUT);
    }
}

Status NAMED(set_text)(const Column *column, void *data, int64_t row, const char *value) {
    if (!column || !data || row < 0 || (!value && column->gapless)) return CONSTANT(BAD_INPUT);
    if (column->type == CONSTANT(STRING)) {
        ((const char **)data)[row * column->width + column->index] = value ? value : column->gap;
        return OK;
    }
    if (value && !column->texts) return CONSTANT(BAD_INPUT);
    for (int code = 0; value && code < column->n_categories; code++)
        if (!strcmp(column->texts[code], value)) return store(column, data, row, code);
    return store(column, data, row, NAN);
}

Status NAMED(set_number)(const Column *column, void *data, int64_t row, double value) {
    if (isnan(value)) return NAMED(set_text)(column, data, row, NULL);
    if (!column || !data || row < 0 || column->texts || (column->finite && isinf(value))) return CONSTANT(BAD_INPUT);
    if (!column->numbers) return store(column, data, row, value);
    for (int code = 0; code < column->n_categories; code++)
        if (column->numbers[code] == value) return store(column, data, row, code);
    return store(column, data, row, NAN);
}

const Column *NAMED(column_at)(int position) {
    return position >= 0 && position < CONSTANT(N_COLUMNS) ? &COLUMNS[position] : NULL;
}
