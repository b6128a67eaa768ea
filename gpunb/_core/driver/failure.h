#pragma once

#include <stdexcept>
#include <string>

namespace gpunb::pooling {

// Why the pool core could not do what it was asked.
struct Failure : std::runtime_error {
  enum class Cause {
    kLimit,      // the pool's own limit
    kExhausted,  // the driver, or the kernel, has no more memory
    kOther,      // anything else that the driver says; never to be shown as out-of-memory
  };

  Failure(Cause cause, int status, const std::string& message)
      : std::runtime_error(message), cause(cause), status(status) {}

  static Failure over_limit() { return {Cause::kLimit, 0, "the pool's limit was reached"}; }

  Cause cause;
  int status;  // CUDA's error code, or errno on the host
};

}  // namespace gpunb::pooling
