// Puts memory on the NUMA nodes that will read it, for a replica whose threads are on several.
#include "placement.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tasks.h"

namespace gemma {
namespace {

enum Policy { kInterleave = 3, kLocal = 4 };  // Linux's, which only libnuma's header names

// For whole pages. A container may refuse it, which costs only speed.
void set_policy([[maybe_unused]] void* begin, [[maybe_unused]] size_t bytes, [[maybe_unused]] Policy policy) {
#ifdef __linux__
  constexpr int kBits = 64;
  std::vector<uint64_t> mask(nodes().back().id / kBits + 2);
  if (policy == kInterleave) {
    for (const Node& node : nodes()) mask[node.id / kBits] |= uint64_t{1} << node.id % kBits;
  }
  syscall(SYS_mbind, begin, bytes, policy, mask.data(), mask.size() * kBits, 0);
#endif
}

}  // namespace

void clear_lazily(char* begin, size_t bytes) {
  char* const end = begin + bytes;
#ifdef __linux__
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  char* const first = begin + -reinterpret_cast<uintptr_t>(begin) % page;
  char* const last = end - reinterpret_cast<uintptr_t>(end) % page;
  if (first < last && madvise(first, last - first, MADV_DONTNEED) == 0) {
    madvise(first, last - first, MADV_HUGEPAGE);
    // Every node attends to any page, so none should have to serve them all.
    if (nodes().size() > 1) set_policy(first, last - first, kInterleave);
    std::fill(begin, first, 0);
    return std::fill(last, end, 0);
  }
#endif
  std::fill(begin, end, 0);
}

}  // namespace gemma

using namespace gemma;

// Linux's NUMA balancing keeps unmapping pages to see who reads them, but spares those that have a policy.
GEMMA_EXPORT void gemma_keep_in_place(void* begin, int64_t bytes) { set_policy(begin, bytes, kLocal); }

// The system takes a page from the node of the thread that first writes it. So each node copies the panels
// that it will multiply, and no privilege is needed.
GEMMA_EXPORT void gemma_copy_to_nodes(const uint8_t* from, uint8_t* to, int matrices, int panels,
                                      int64_t panel_bytes) {
  const auto kept = keep_threads();
  const auto share = [&](int node) { return panels_of(nodes()[node], panels); };
  const auto count_of = [&](int node) { return matrices * share(node).size(); };
  parallel_for_nodes(count_of, [&](int node, int index) {
    const Range own = share(node);
    const int64_t panel = int64_t{index / own.size()} * panels + own.begin + index % own.size();
    std::memcpy(to + panel * panel_bytes, from + panel * panel_bytes, panel_bytes);
  });
}
