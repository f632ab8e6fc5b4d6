// Lets the loader pick, for the processor at hand, one of several compilations of a function.
#pragma once

#include <cstdint>

// Arm needs no clones, since NEON is its baseline, and ThreadSanitizer cannot start with them.
#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(__SANITIZE_THREAD__)
#define RESHARD_SIMD_CLONES
#elif __GNUC__ >= 12
// This level also has AVX-512 for bytes and words, which older compilers cannot name for a clone.
#define RESHARD_SIMD_CLONES [[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define RESHARD_SIMD_CLONES [[gnu::target_clones("avx512f", "avx2", "default")]]
#endif
