// Functions that libm would round differently on different machines, from additions and products alone.
#pragma once

#include <cmath>
#include <utility>

namespace gemma {

// Cosine and sine, within 1e-12 for angles of up to millions.
inline std::pair<double, double> cos_sin(double angle) {
  const double quarters = std::floor(angle * 0.6366197723675814 + 0.5);
  const double r =
      angle - quarters * 1.5707963109016418 - quarters * 1.5893254773528196e-08;  // pi / 2, in two
  double cos = 1, sin = 1;
  _Pragma("GCC unroll 8")
  for (int n = 14; n > 0; n -= 2) {
    cos = 1 - cos * (r * r) * (1.0 / (n * (n - 1)));
    sin = 1 - sin * (r * r) * (1.0 / (n * (n + 1)));
  }
  sin *= r;
  const long turn = static_cast<long>(quarters);
  if (turn & 1) cos = -std::exchange(sin, cos);
  return turn & 2 ? std::pair(-cos, -sin) : std::pair(cos, sin);
}

// Of a positive number, within 1e-15.
inline double logarithm(double x) {
  int exponent;
  const double mantissa = 2 * std::frexp(x, &exponent), s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 33; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series + (exponent - 1) * 0.6931471805599453;
}

}  // namespace gemma
