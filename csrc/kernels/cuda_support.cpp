// The only file that is compiled differently with and without CUDA.
#include "kernels/cuda_support.h"

#ifndef NPU_CUDA
#include <stdexcept>

#include "kernels/activation.h"
#include "kernels/cache.h"
#include "kernels/gpu.h"
#include "kernels/moe.h"
#include "kernels/optimizer_steps.h"
#include "kernels/quantize.h"
#include "kernels/rms_norm.h"
#include "kernels/roi_align.h"
#include "kernels/rotary.h"
#include "kernels/upsample.h"
#endif

namespace torch_npu::kernels {

#ifdef NPU_CUDA

bool has_cuda_kernels() { return true; }

#else

bool has_cuda_kernels() { return false; }

template <class Task>
void cuda::run(const Task& /*task*/, Gpu& /*gpu*/) {
  throw std::runtime_error("torch_npu was built without its CUDA kernels");
}

template void cuda::run(const Activate&, Gpu&);
template void cuda::run(const AddRmsNorm&, Gpu&);
template void cuda::run(const CombineRows&, Gpu&);
template void cuda::run(const CombineRowsBackward&, Gpu&);
template void cuda::run(const GatherRows&, Gpu&);
template void cuda::run(const Gated&, Gpu&);
template void cuda::run(const GatedBackward&, Gpu&);
template void cuda::run(const OptimizerStep<AdadeltaRule>&, Gpu&);
template void cuda::run(const OptimizerStep<AdamRule>&, Gpu&);
template void cuda::run(const OptimizerStep<RmsPropRule>&, Gpu&);
template void cuda::run(const OptimizerStep<SgdRule>&, Gpu&);
template void cuda::run(const Quantize&, Gpu&);
template void cuda::run(const RmsNorm&, Gpu&);
template void cuda::run(const RmsNormBackward&, Gpu&);
template void cuda::run(const RoiAlignBackwardByPixel&, Gpu&);
template void cuda::run(const RoiAlignByBox&, Gpu&);
template void cuda::run(const Rotary&, Gpu&);
template void cuda::run(const RotaryTableGradient&, Gpu&);
template void cuda::run(const ScatterRows&, Gpu&);
template void cuda::run(const SpreadRows&, Gpu&);
template void cuda::run(const StableRanks&, Gpu&);
template void cuda::run(const SurveyIndices&, Gpu&);
template void cuda::run(const SurveyedRotary&, Gpu&);
template void cuda::run(const UpsampleBySteps&, Gpu&);

#endif

}  // namespace torch_npu::kernels
