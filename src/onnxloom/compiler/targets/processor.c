/* Finds what this processor lacks of the features that are defined as NEEDS_..., by NumPy's names for them. */

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX };

static inline int has_bits(unsigned leaf, unsigned subleaf, int word, unsigned bits) {
    unsigned words[4];
    return __get_cpuid_count(leaf, subleaf, words, words + 1, words + 2, words + 3) && (words[word] & bits) == bits;
}

/* Whether the system saves these registers when it changes threads. */
static inline int saves(unsigned registers) {
    unsigned low, high;
    if (!has_bits(1, 0, ECX, bit_OSXSAVE)) return 0;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & registers) == registers;
}

static const char *missing_feature(void) {
#if defined(NEEDS_AVX2) || defined(NEEDS_AVX512_SKX)
    if (!saves(0x06) || !has_bits(1, 0, ECX, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_POPCNT) ||
        !has_bits(7, 0, EBX, bit_AVX2 | bit_BMI | bit_BMI2) || !has_bits(0x80000001, 0, ECX, bit_LZCNT))
        return "AVX2";
#endif
#ifdef NEEDS_AVX_VNNI
    if (!has_bits(7, 1, EAX, bit_AVXVNNI)) return "AVX-VNNI";
#endif
#ifdef NEEDS_AVX512_SKX
    if (!saves(0xe6) || !has_bits(7, 0, EBX, bit_AVX512F | bit_AVX512DQ | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL))
        return "AVX-512";
#endif
#ifdef NEEDS_AVX512VNNI
    if (!has_bits(7, 0, ECX, bit_AVX512VNNI)) return "AVX-512 VNNI";
#endif
    return 0;
}

#elif defined(__linux__) && defined(NEEDS_ASIMDDP)
#include <sys/auxv.h>

static const char *missing_feature(void) { return getauxval(AT_HWCAP) & 1 << 20 ? 0 : "Arm's dot products"; }

#else
/* Every Arm processor has NEON, and all of Apple's have dot products. */
static const char *missing_feature(void) { return 0; }
#endif
