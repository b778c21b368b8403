#pragma once

#include <cstddef>

namespace gemma {

// Zeros that take no memory until they are written: the system supplies each of their pages at first use.
void clear_lazily(char* begin, size_t bytes);

}  // namespace gemma
