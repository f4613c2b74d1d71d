/* Formats with %s, %d and %lld alone. The C library's printf would be a third of a small WebAssembly module. */

/* Writes backwards from `end`, and gives the start. */
static const char *decimal(char *end, long long number) {
    unsigned long long rest = number < 0 ? -(unsigned long long)number : number;
    *--end = 0;
    do *--end = '0' + rest % 10;
    while (rest /= 10);
    if (number < 0) *--end = '-';
    return end;
}

static void write_message(char *message, size_t size, const char *format, va_list arguments) {
    const char *last = message + size - 1;
    for (; *format; format++) {
        char own[24] = {*format};
        const char *piece = own;
        if (*format == '%') {
            format++;
            if (*format == 's') piece = va_arg(arguments, const char *);
            if (*format == 'd') piece = decimal(own + sizeof own, va_arg(arguments, int));
            if (*format == 'l') piece = decimal(own + sizeof own, va_arg(arguments, long long));
            if (*format == 'l') format += strlen("ld");
        }
        while (*piece && message < last) *message++ = *piece++;
    }
    *message = 0;
}
