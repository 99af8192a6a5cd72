// A stand-in for CUDA devices in a CPU build of PyTorch: guard, streams, events, allocators and generators. There are
// two, or as many as CUDA_VISIBLE_DEVICES lists.
//
// Work is done at once, but counts as finished only when something has waited for it. Vector clocks follow those waits,
// so tests can ask for the races that a real GPU would have had.
#include "device.h"

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <csignal>
#include <deque>
#include <map>
#include <set>

#include "engines/engines.h"
#include "launch.h"
#include "runtime/arena.h"
#include "runtime/fork_safe.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

// Its header needs Python's.
namespace torch::utils {
C10_IMPORT void set_requires_device_init(at::DeviceType device_type, bool value);
}

namespace torch_npu::simulated_gpu {
namespace {

using c10::DeviceIndex;
using c10::kCUDA;
using c10::Stream;

constexpr DeviceIndex kMostGpus = 8;
constexpr int64_t kPoolSize = 32;
constexpr size_t kCapacity = size_t{80} << 30U;

DeviceIndex gpu_count() {
  static const DeviceIndex count = [] {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    const std::string_view ids = visible != nullptr ? visible : "0,1";
    return static_cast<DeviceIndex>(ids.empty() ? 0 : std::min<int64_t>(std::ranges::count(ids, ',') + 1, kMostGpus));
  }();
  return count;
}

thread_local DeviceIndex current_gpu = 0;
thread_local std::array<c10::StreamId, kMostGpus> current_streams{};

DeviceIndex checked(DeviceIndex gpu) {
  TORCH_CHECK(gpu >= -1 && gpu < gpu_count(), "CUDA error: invalid device ordinal");
  return gpu < 0 ? current_gpu : gpu;
}

Stream stream_on(DeviceIndex gpu, c10::StreamId id) { return Stream(Stream::UNSAFE, {kCUDA, checked(gpu)}, id); }
Stream current_stream(DeviceIndex gpu) { return stream_on(gpu, current_streams.at(checked(gpu))); }

// Protection

const int protection_key = pkey_alloc(0, PKEY_DISABLE_ACCESS);  // negative without the hardware
std::atomic<int> running_launches = 0;
thread_local int launch_depth = 0;
thread_local bool is_host_thread = false;  // one that has called CUDA, as the workers of a CPU kernel do not
struct sigaction outer_handler;

// The rights are restored from the signal's frame, where they are component 9 of the XSAVE area.
bool admit([[maybe_unused]] void* context) {
#ifdef __x86_64__
  constexpr size_t kHeader = 512;
  std::array<unsigned, 4> leaf{};
  __cpuid_count(0xD, 9, leaf[0], leaf[1], leaf[2], leaf[3]);
  auto* area = reinterpret_cast<std::byte*>(static_cast<ucontext_t*>(context)->uc_mcontext.fpregs);
  *reinterpret_cast<uint64_t*>(area + kHeader) |= 1U << 9U;
  *reinterpret_cast<uint32_t*>(area + leaf[1]) &= ~(3U << (2U * protection_key));
  return true;
#else
  return false;
#endif
}

// Rights belong to a thread, and the pools of CPU kernels offer no way to run code on all of theirs.
void on_fault(int /*signal*/, siginfo_t* info, void* context) {
  if (info->si_code == SEGV_PKUERR) {
    if (running_launches > 0 && !is_host_thread && admit(context)) {
      return;
    }
    std::fputs("Simulated GPU: the host touched device memory. Only a kernel, inside a Launch, may.\n", stderr);
  }
  // The outer handler, such as Python's, may hand the signal back.
  const struct sigaction outer = std::exchange(outer_handler, {});
  sigaction(SIGSEGV, &outer, nullptr);
  if (info->si_code <= 0) {
    raise(SIGSEGV);  // a real fault repeats by itself
  }
}

void catch_faults() {
  struct sigaction handler{};
  sigaction(SIGSEGV, nullptr, &handler);
  if (handler.sa_sigaction != &on_fault) {
    outer_handler = std::exchange(handler, {});
    handler.sa_sigaction = &on_fault;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGSEGV, &handler, nullptr);
  }
}

// Order

using StreamKey = std::pair<DeviceIndex, c10::StreamId>;
using Clock = std::map<StreamKey, uint64_t>;

StreamKey key_of(Stream stream) { return {stream.device_index(), stream.id()}; }

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, time] : from) {
    into[stream] = std::max(into[stream], time);
  }
}

bool has_seen(const Clock& clock, const Clock& work) {
  return std::ranges::all_of(work, [&](const auto& entry) {
    const auto known = clock.find(entry.first);
    return known != clock.end() && known->second >= entry.second;
  });
}

struct Block {
  size_t bytes;
  Stream stream;
  Clock writes = {};
  Clock uses = {};
  std::set<StreamKey> holders = {};
};

struct Gpu {
  Arena arena{kCapacity};
  size_t capacity = kCapacity;
  size_t used = 0;
  c10::CachingDeviceAllocator::DeviceStats stats;
};

struct Machine {
  std::array<std::unique_ptr<Gpu>, kMostGpus> gpus;
  std::map<const std::byte*, Block> blocks;
  std::map<const std::byte*, size_t> pinned;
  std::map<StreamKey, Clock> streams;
  Clock host;
  std::deque<std::string> launches;
  std::deque<std::string> races;
  std::deque<std::string> assertions;

  Gpu& gpu(DeviceIndex index) {
    auto& slot = gpus.at(checked(index));
    return *(slot = slot ? std::move(slot) : std::make_unique<Gpu>());
  }

  Clock& clock_of(Stream stream) {
    Clock& clock = streams[key_of(stream)];
    merge(clock, host);
    return clock;
  }

  Block* block_at(const void* address) {
    const auto* byte = static_cast<const std::byte*>(address);
    const auto next = blocks.upper_bound(byte);
    return next != blocks.begin() && byte < std::prev(next)->first + std::prev(next)->second.bytes
               ? &std::prev(next)->second
               : nullptr;
  }

  // The first question about unfinished work gets a no, and by the next it has finished.
  bool poll(const Clock& work) {
    const bool finished = has_seen(host, work);
    merge(host, work);
    return finished;
  }
};

void keep_recent(std::deque<std::string>& log, std::string entry) {
  if (log.size() == 1000) {
    log.pop_front();
  }
  log.push_back(std::move(entry));
}

// It exists before any other lock of the package, so it is taken last across a fork, as it is elsewhere.
std::mutex& machine_mutex = fork_safe_mutex<Machine>();

// The machine, locked for as long as this lives.
struct Locked {
  Machine* operator->() const {
    static auto* const machine = new Machine();
    return machine;
  }

  std::scoped_lock<std::mutex> lock{machine_mutex};
};

struct Event {
  Clock work;
  std::chrono::steady_clock::time_point time;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return gpu_count(); }
  c10::Device getDevice() const override { return {kCUDA, current_gpu}; }
  void setDevice(c10::Device device) const override { current_gpu = checked(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_gpu = device.index(); }

  c10::Device exchangeDevice(c10::Device device) const override {
    is_host_thread = true;
    return {kCUDA, std::exchange(current_gpu, checked(device.index()))};
  }

  Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(c10::Device device) const override { return stream_on(device.index(), 0); }

  Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }

  Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    static std::array<std::array<std::atomic<int64_t>, 2>, kMostGpus> taken{};
    const int64_t pool = high_priority ? 1 : 0;
    return stream_on(device.index(), 1 + pool * kPoolSize + taken.at(checked(device.index())).at(pool)++ % kPoolSize);
  }

  Stream exchangeStream(Stream stream) const override {
    TORCH_CHECK(stream.device_type() == kCUDA, "expected a CUDA stream, but got one on ", stream.device());
    return stream_on(stream.device_index(), std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }

  void* getStreamNativeHandle(Stream stream) const override { return std::bit_cast<void*>(stream.id()); }

  void record(void** event, const Stream& stream, DeviceIndex gpu, c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(gpu == -1 || gpu == stream.device_index(), "Event device index ", int{gpu},
                " does not match recording stream's device index ", int{stream.device_index()});
    check_current(stream.device_index());
    *event = *event != nullptr ? *event : new Event();
    *static_cast<Event*>(*event) = {Locked()->clock_of(stream), std::chrono::steady_clock::now()};
  }

  void block(void* event, const Stream& stream) const override {
    check_current(stream.device_index());
    merge(Locked()->clock_of(stream), work_of(event));
  }

  double elapsedTime(void* start, void* end, DeviceIndex gpu) const override {
    check_current(gpu);
    const auto time = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(time).count();
  }

  void destroyEvent(void* event, DeviceIndex /*gpu*/) const noexcept override { delete static_cast<Event*>(event); }
  bool queryEvent(void* event) const override { return Locked()->poll(work_of(event)); }
  void synchronizeEvent(void* event) const override { queryEvent(event); }
  void synchronizeStream(const Stream& stream) const override { queryStream(stream); }

  bool queryStream(const Stream& stream) const override {
    const Locked machine;
    return machine->poll(machine->clock_of(stream));
  }

  void synchronizeDevice(DeviceIndex gpu) const override {
    check_current(gpu);
    const Locked machine;
    for (const auto& [stream, clock] : machine->streams) {
      if (stream.first == gpu) {
        merge(machine->host, clock);
      }
    }
  }

 private:
  static const Clock& work_of(void* event) { return static_cast<Event*>(event)->work; }

  static void check_current(DeviceIndex gpu) {
    TORCH_CHECK(gpu == current_gpu, "This call for GPU ", int{gpu}, " would start a context on GPU ", int{current_gpu});
  }
};

// Memory

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes > 0 ? try_allocate(bytes) : nullptr;
    if (block == nullptr && bytes > 0) {
      raise_out_of_memory(bytes);
    }
    return {block, block, &release, disguised ? c10::Device(c10::kCPU) : c10::Device(kCUDA, current_gpu)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  bool initialized() override { return true; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    const Launch launch;
    enqueue("cudaMemcpy", stream_on(current_gpu, 0), {{to, true}, {from, false}});
    default_copy_data(to, from, bytes);
  }

  // Like PyTorch's, it ignores memory that is not its own.
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    if (data && data.get_deleter() == &release) {
      Locked()->block_at(data.get())->holders.insert(key_of(stream));
    }
  }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const Locked machine;
    for (const auto& gpu : machine->gpus) {
      if (gpu) {
        gpu->arena.empty_cache();
        update_reserved(*gpu);
      }
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex gpu) override { return Locked()->gpu(gpu).stats; }
  void resetAccumulatedStats(DeviceIndex gpu) override {
    Locked()->gpu(gpu).stats.reserved_bytes[0].reset_accumulated();
  }
  void resetPeakStats(DeviceIndex gpu) override { Locked()->gpu(gpu).stats.reserved_bytes[0].reset_peak(); }

  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex index) override {
    const Locked machine;
    const Gpu& gpu = machine->gpu(index);
    return {gpu.capacity - std::min(gpu.arena.mapped_bytes(), gpu.capacity), gpu.capacity};
  }

 private:
  static void* try_allocate(size_t bytes) {
    const Locked machine;
    Gpu& gpu = machine->gpu(current_gpu);
    void* block = bytes <= gpu.capacity - std::min(gpu.used, gpu.capacity) ? gpu.arena.allocate(bytes) : nullptr;
    if (block == nullptr) {
      return nullptr;
    }
    gpu.used += bytes;
    machine->blocks.emplace(static_cast<std::byte*>(block), Block{bytes, current_stream(current_gpu)});
    if (update_reserved(gpu) || bytes > Arena::kAlignment) {
      protect(block, bytes);
    }
    return block;
  }

  // Whole huge pages, which is how the arena maps them.
  static void protect(void* block, size_t bytes) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(block) / Arena::kPage * Arena::kPage;
    const size_t size = Arena::round_up(reinterpret_cast<uintptr_t>(block) + bytes, Arena::kPage) - first;
    if (protection_key >= 0) {
      pkey_mprotect(std::bit_cast<void*>(first), size, PROT_READ | PROT_WRITE, protection_key);
    }
  }

  static bool update_reserved(Gpu& gpu) {
    auto& reserved = gpu.stats.reserved_bytes[0];
    const int64_t change = static_cast<int64_t>(gpu.arena.mapped_bytes()) - reserved.current;
    change >= 0 ? reserved.increase(change) : reserved.decrease(-change);
    return change != 0;
  }

  // The block's own stream may have it again once its holders have done their present work.
  static void release(void* address) {
    const Locked machine;
    const Block block = std::move(machine->blocks.extract(static_cast<std::byte*>(address)).mapped());
    Clock reuse = machine->clock_of(block.stream);
    for (const StreamKey& holder : block.holders) {
      merge(reuse, machine->streams[holder]);
    }
    if (!has_seen(reuse, block.uses)) {
      keep_recent(machine->races, "free");
    }
    Gpu& gpu = machine->gpu(block.stream.device_index());
    gpu.used -= block.bytes;
    gpu.arena.free(address, block.bytes);
  }
};

// As with PyTorch's, a block's context is not its address.
class HostAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = new c10::DataPtr(c10::GetDefaultCPUAllocator()->allocate(bytes));
    Locked()->pinned[static_cast<std::byte*>(block->get())] = bytes;
    return {block->get(), block, &release, c10::kCPU};
  }

  static bool contains(const void* address) {
    const Locked machine;
    const auto next = machine->pinned.upper_bound(static_cast<const std::byte*>(address));
    return next != machine->pinned.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool record_event(void* address, void* /*context*/, Stream /*stream*/) override { return contains(address); }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

 private:
  static void release(void* context) {
    const std::unique_ptr<c10::DataPtr> block(static_cast<c10::DataPtr*>(context));
    Locked()->pinned.erase(static_cast<std::byte*>(block->get()));
  }
};

// Generators and hooks

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(DeviceIndex gpu) : GeneratorImpl({kCUDA, gpu}, c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  static c10::DeviceType device_type() { return kCUDA; }
  void set_current_seed(uint64_t seed) override { std::tie(seed_, offset_) = std::pair(seed, 0); }
  uint64_t current_seed() const override { return seed_; }
  uint64_t seed() override { return seed_ = c10::detail::getNonDeterministicRandom(); }
  void set_offset(uint64_t offset) override { offset_ = offset; }
  uint64_t get_offset() const override { return offset_; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { TORCH_CHECK_NOT_IMPLEMENTED(false, "get_state"); }
  void set_state(const c10::TensorImpl& /*state*/) override { TORCH_CHECK_NOT_IMPLEMENTED(false, "set_state"); }

 private:
  Generator* clone_impl() const override { TORCH_CHECK_NOT_IMPLEMENTED(false, "clone"); }

  uint64_t seed_ = c10::default_rng_seed_val;
  uint64_t offset_ = 0;
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override { TORCH_CHECK(hasCUDA(), "No CUDA GPUs are available"); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return gpu_count() > 0; }
  bool hasPrimaryContext(DeviceIndex /*gpu*/) const override { return true; }
  DeviceIndex deviceCount() const override { return gpu_count(); }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  bool isPinnedPtr(const void* address) const override { return HostAllocator::contains(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return at::getHostAllocator(kCUDA); }
  at::Generator getNewGenerator(DeviceIndex gpu) const override { return at::make_generator<Generator>(checked(gpu)); }

  const at::Generator& getDefaultGenerator(DeviceIndex /*gpu*/) const override {
    static const auto* const generator = new at::Generator(getNewGenerator(0));
    return *generator;
  }
};

// PyTorch has made its hooks by now, for a build without CUDA, and never looks for others. Ours take their place.
[[maybe_unused]] const bool installed = [] {
  TORCH_CHECK(!at::detail::getCUDAHooks().isBuilt(), "NPU_CUDA=simulated needs the CPU build of PyTorch");
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  c10::impl::registerDeviceGuard(kCUDA, new Guard());
  c10::SetAllocator(kCUDA, new DeviceAllocator());
  at::setHostAllocator(kCUDA, new HostAllocator());
  torch::utils::set_requires_device_init(kCUDA, false);
  return true;
}();

template <std::deque<std::string> Machine::* kLog>
std::vector<std::string> take() {
  const Locked machine;
  const std::deque<std::string> log = std::exchange(machine.operator->()->*kLog, {});
  return {log.begin(), log.end()};
}

// The logs hold what has happened since they were last taken. A launch reads "aten::add 1 0": operator, GPU, stream.
TORCH_LIBRARY(simulated_gpu, m) {
  m.def("take_launches", &take<&Machine::launches>);
  m.def("take_races", &take<&Machine::races>);
  m.def("take_assertions", &take<&Machine::assertions>);
  m.def("protects_memory", [] { return protection_key >= 0; });
  m.def("current", [] { return std::vector<int64_t>{current_gpu, current_streams.at(current_gpu)}; });
  m.def("leave_room", [](int64_t index, std::optional<int64_t> bytes) {
    const Locked machine;
    Gpu& gpu = machine->gpu(static_cast<DeviceIndex>(index));
    gpu.capacity = bytes ? gpu.used + *bytes : kCapacity;
  });
}

}  // namespace

Launch::Launch() {
  ++running_launches;
  if (launch_depth++ == 0 && protection_key >= 0) {
    catch_faults();
    pkey_set(protection_key, 0);
  }
}

Launch::~Launch() {
  --running_launches;
  if (--launch_depth == 0 && protection_key >= 0) {
    pkey_set(protection_key, PKEY_DISABLE_ACCESS);
  }
}

bool is_device_memory(const void* address) { return Locked()->block_at(address) != nullptr; }

void raise_out_of_memory(size_t bytes) {
  C10_THROW_ERROR(OutOfMemoryError, c10::str("CUDA out of memory. Tried to allocate ",
                                             bytes >= size_t{1} << 60U ? "more than 1EB memory"
                                                                       : c10::CachingAllocator::format_size(bytes),
                                             ". GPU ", int{current_gpu}, " is simulated."));
}

void enqueue(const std::string& name, Stream stream, c10::ArrayRef<Use> uses) {
  const Locked machine;
  keep_recent(machine->launches,
              name + " " + std::to_string(stream.device_index()) + " " + std::to_string(stream.id()));
  Clock& clock = machine->clock_of(stream);
  const uint64_t now = ++clock[key_of(stream)];
  for (const Use& use : uses) {
    if (Block* block = machine->block_at(use.address)) {
      if (!has_seen(clock, use.written ? block->uses : block->writes)) {
        keep_recent(machine->races, name);
      }
      block->uses[key_of(stream)] = now;
      if (use.written) {
        block->writes[key_of(stream)] = now;
      }
    }
  }
}

void fail_device_assertion(const std::string& name) {
  keep_recent(Locked()->assertions, name);
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, 710,
                              "CUDA error: device-side assert triggered in " + name);
}

at::Generator draw_from(const at::Generator& generator) {
  auto* impl = at::check_generator<Generator>(generator.defined() ? generator
                                                                  : at::detail::getCUDAHooks().getDefaultGenerator());
  const std::scoped_lock lock(impl->mutex_);
  impl->set_offset(impl->get_offset() + 4);
  return cpu_generator(impl->current_seed(), impl->get_offset());
}

}  // namespace torch_npu::simulated_gpu
