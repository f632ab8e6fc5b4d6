// Lets the loader pick, for the processor at hand, one of several compilations of a function.
#pragma once

#include <cstdint>

// Arm needs no clones, since NEON is its baseline, and ThreadSanitizer cannot start with them.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define RESHARD_SIMD_CLONES [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define RESHARD_SIMD_CLONES
#endif
