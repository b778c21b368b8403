// Which instruction sets this CPU has. Built into the portable library alone, which is safe to run anywhere.
#include <string_view>

#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

GEMMA_EXPORT bool gemma_cpu_runs(const char* name) {
  const std::string_view variant = name;
#if defined(__x86_64__)
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C is older than both
  if (variant == "avx2") return avx2;
  if (variant == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (variant == "neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return variant == "portable";
}
