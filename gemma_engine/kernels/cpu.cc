// Which instruction sets this CPU has. Built into the portable library alone, which is safe to run anywhere.
#include <string_view>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

static bool has_bf16_dots() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 5;
}
#endif

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

static bool has_amx() {
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16TileInt8) == kBf16TileInt8;
}

// Linux keeps AMX's registers from a process until it asks for them.
static bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#elif defined(__x86_64__)
static bool has_amx() { return false; }
static bool may_use_amx() { return false; }
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

GEMMA_EXPORT bool gemma_cpu_has(const char* name) {
  const std::string_view variant = name;
#if defined(__x86_64__)
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // F16C is older than both
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  const bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (variant == "zen2") return avx2 && __builtin_cpu_is("amdfam17h");
  if (variant == "avx2") return avx2;
  if (variant == "avx512bw") return avx512;
  if (variant == "avx512") return vnni;
  if (variant == "avx512bf16") return vnni && has_bf16_dots();
  if (variant == "amx") return vnni && has_amx();
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // older headers lack HWCAP2_I8MM
  const bool dots = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (variant == "neon") return dots;
  if (variant == "i8mm") return dots && getauxval(AT_HWCAP2) & kI8mm;
#endif
  return variant == "portable";
}

// Of a variant that the CPU has.
GEMMA_EXPORT bool gemma_system_allows([[maybe_unused]] const char* name) {
#if defined(__x86_64__)
  if (std::string_view(name) == "amx") return may_use_amx();
#endif
  return true;
}
