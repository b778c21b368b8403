// Writes the probe's results to standard output, for builds that Python cannot load.
#include <cstdint>
#include <cstdio>

extern "C" void gemma_set_threads(int count);
extern "C" const float* gemma_probe(int64_t* count);

int main() {
  gemma_set_threads(3);
  int64_t count;
  const float* results = gemma_probe(&count);
  std::fwrite(results, sizeof(float), count, stdout);
}
