// x86-64 with AVX2, FMA and F16C.
#pragma once

#include "ymm.h"

namespace gemma::isa {

template <class Format>
using Tile = std::conditional_t<Format::kBits == 8, FlipTile<Format>, ByteTile<Format>>;

}  // namespace gemma::isa
