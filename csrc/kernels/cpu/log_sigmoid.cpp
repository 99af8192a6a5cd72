// Both directions use e = exp(-|x|), which cannot overflow.
#include "kernels/log_sigmoid.h"

#include "kernels/cpu/math.h"
#include "kernels/cpu/skeleton.h"

namespace torch_npu::kernels {

template <>
void run<kIsa>(const LogSigmoid& task) {
  with_element_type(task.dtype, [&]<class T>(T) {
    const auto forward = [](Vec x) { return smaller(x, Vec{}) - log1p_unit(exp_nonpositive(-abs(x))); };
    parallel_map(task.count, static_cast<T*>(task.y), forward, static_cast<const T*>(task.x));
  });
}

template <>
void run<kIsa>(const LogSigmoidBackward& task) {
  with_element_type(task.dtype, [&]<class T>(T) {
    const auto backward = [](Vec dy, Vec x) {
      const Vec e = exp_nonpositive(-abs(x));
      return dy * ((x < 0.0F ? splat(1.0F) : e) / (1.0F + e));
    };
    parallel_map(task.count, static_cast<T*>(task.dx), backward, static_cast<const T*>(task.dy),
                 static_cast<const T*>(task.x));
  });
}

}  // namespace torch_npu::kernels
