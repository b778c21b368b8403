// Arm with NEON dot products: Graviton 2, Ampere Altra and later.
#pragma once

#include "arm.h"

namespace gemma::isa {

template <class Format>
using Tile = DotTile<Format>;

}  // namespace gemma::isa
