// How a thread rounds, and whether it flushes subnormals.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#else
#include <cfenv>
#endif

namespace opspec {

#ifdef __x86_64__
// <cfenv> also saves the x87 unit, which no kernel uses, and that takes microseconds a call.
using FloatMode = unsigned;
inline FloatMode float_mode() { return _mm_getcsr(); }
inline void set_float_mode(FloatMode mode) { _mm_setcsr(mode); }
inline void set_default_float_mode() { _mm_setcsr(_MM_MASK_MASK); }
#else
using FloatMode = std::fenv_t;
inline FloatMode float_mode() {
  FloatMode mode;
  std::fegetenv(&mode);
  return mode;
}
inline void set_float_mode(const FloatMode& mode) { std::fesetenv(&mode); }
inline void set_default_float_mode() { std::fesetenv(FE_DFL_ENV); }
#endif

// Gives this thread IEEE's default mode while it lives. XLA's threads flush subnormals, under which
// a comparison can pick the wrong maximum, and one framework's results would differ from another's.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { set_default_float_mode(); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { set_float_mode(callers_); }

 private:
  const FloatMode callers_ = float_mode();
};

}  // namespace opspec
