#include "runtime/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <array>
#include <cstring>

#include "runtime/device.h"
#include "runtime/engine.h"

namespace torch_npu {
namespace {

// Philox yields four words a step, and the chip counts its offset in words.
constexpr uint64_t kOffsetStep = 4;

class NpuGenerator final : public c10::GeneratorImpl {
 public:
  explicit NpuGenerator(c10::DeviceIndex index)
      : GeneratorImpl({kNpu, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  static c10::DeviceType device_type() { return kNpu; }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t get_offset() const override { return state_.offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4, but got ", offset);
    state_.offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  // A seed alone loads too.
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    const auto size = static_cast<size_t>(bytes.numel());
    TORCH_CHECK(size == sizeof(State) || size == sizeof(State::seed),
                "RNG state is wrong size: expected 16 or 8 bytes, but got ", size);
    State state{};
    std::memcpy(&state, bytes.data(), size);
    set_offset(state.offset);
    state_.seed = state.seed;
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  NpuGenerator* clone_impl() const override {
    auto* copy = new NpuGenerator(device_.index());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

// Returns the seed and the offset that it had.
std::pair<uint64_t, uint64_t> advance(const at::Generator& generator) {
  auto* impl = at::check_generator<NpuGenerator>(generator);
  const std::scoped_lock lock(impl->mutex_);
  const uint64_t offset = impl->get_offset();
  impl->set_offset(offset + kOffsetStep);
  return {impl->current_seed(), offset};
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* all = new std::array<at::Generator, kMaxDevices>();
    for (c10::DeviceIndex i = 0; i < kMaxDevices; ++i) {
      all->at(i) = new_generator(i);
      all->at(i).seed();
    }
    return all;
  }();
  return generators->at(index);
}

at::Generator new_generator(c10::DeviceIndex index) { return at::make_generator<NpuGenerator>(index); }

at::Generator next_engine_generator(const at::Generator& generator) {
  const auto [seed, offset] = advance(generator);
  return engine().generator(generator.device().index(), seed, offset);
}

at::Generator next_host_generator(const at::Generator& generator) {
  const auto [seed, offset] = advance(generator);
  return cpu_generator(seed, offset);
}

// Seeding a Mersenne twister keeps 32 bits, so two of some 65,000 operators would draw the same samples.
// Its whole state is filled from Philox instead.
at::Generator cpu_generator(uint64_t seed, uint64_t offset) {
  at::Philox4_32 philox(seed, /*subsequence=*/offset);
  auto generator = at::make_generator<at::CPUGeneratorImpl>(seed);
  auto* impl = generator.get<at::CPUGeneratorImpl>();
  at::mt19937 twister = impl->engine();
  at::mt19937_data_pod data = twister.data();
  for (uint32_t& word : data.state_) {
    word = philox();
  }
  twister.set_data(data);
  impl->set_engine(twister);
  return generator;
}

}  // namespace torch_npu
