// x86-64 with AVX-512 and VNNI: Cascade Lake, Zen 4 and later.
#pragma once

#include "vnni.h"

namespace gemma::isa {

template <class Format>
using Tile = VnniTile<Format>;

}  // namespace gemma::isa
