// Writes the self-test's results to standard output, for builds that Python cannot load:
//
//   self_test BF16 THREADS NODES
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

extern "C" void gemma_arrange_threads(const int32_t* table, int count, int width);
extern "C" const float* gemma_self_test(bool bf16, int64_t* count);

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[2]), nodes = std::atoi(arguments[3]);
  std::vector<int32_t> seats;
  for (int thread = 0; thread < threads; ++thread) seats.push_back(thread * nodes / threads);
  gemma_arrange_threads(seats.data(), threads, 1);

  int64_t count;
  const float* results = gemma_self_test(std::atoi(arguments[1]), &count);
  std::fwrite(results, sizeof(float), count, stdout);
}
