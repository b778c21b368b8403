// Writes the self-test's results to standard output, for builds that Python cannot load: self_test BF16
// THREADS
#include <cstdint>
#include <cstdio>
#include <cstdlib>

extern "C" void gemma_set_threads(int count);
extern "C" const float* gemma_self_test(bool bf16, int64_t* count);

int main(int, char** arguments) {
  gemma_set_threads(std::atoi(arguments[2]));
  int64_t count;
  const float* results = gemma_self_test(std::atoi(arguments[1]), &count);
  std::fwrite(results, sizeof(float), count, stdout);
}
