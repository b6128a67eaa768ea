// The pool core against a model, over the pretend driver and over the host's real mmap.
// Usage: model_test SCENARIO. Everything is seeded. A broken rule aborts, with its name.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <thread>

#include "pool/pool.h"
#include "pretend_driver.h"

using namespace gpunb::pooling;

#define CHECK(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::abort()))

namespace {

constexpr size_t kCapacity = 512 * kMiB;
constexpr int kUnknownError = 999, kIllegalAddress = 700;

struct Setup {
  const char* name;
  Memory memory;
  Kind kind;
};

constexpr Setup kSetups[] = {
    {"device paged", Memory::kDevice, Kind::kPaged},     {"device binned", Memory::kDevice, Kind::kBinned},
    {"device cuda", Memory::kDevice, Kind::kCuda},       {"device none", Memory::kDevice, Kind::kNone},
    {"pinned binned", Memory::kPinned, Kind::kBinned},   {"pinned none", Memory::kPinned, Kind::kNone},
    {"managed binned", Memory::kManaged, Kind::kBinned}, {"managed none", Memory::kManaged, Kind::kNone},
    {"host paged", Memory::kHost, Kind::kPaged},         {"host binned", Memory::kHost, Kind::kBinned},
    {"host none", Memory::kHost, Kind::kNone},
};

// The stream lasts as long as any copy of `life`.
struct Stream {
  cu::Stream handle = 0;
  StreamAnchor life;
  bool is_anchored = false;

  static Stream create(bool is_anchored) {
    const cu::Stream handle = pretend_create_stream();
    return {handle, StreamAnchor((void*)handle, [](void* s) { pretend_destroy_stream(cu::Stream(s)); }),
            is_anchored};
  }
};

// A pool, and the blocks that it must not hand out again. It is shared by all threads.
class Model {
 public:
  explicit Model(const Setup& setup, size_t limit = Gauges::kNoLimit, bool poison = false)
      : on_host(setup.memory == Memory::kHost),
        setup_(setup),
        pool_(std::make_unique<Pool>(setup.memory, on_host ? nullptr : &Gpu::at(0), setup.kind, poison)) {
    pool_->set_limit(limit);
  }

  // No byte and no handle may be lost.
  ~Model() {
    while (free_one(0)) {
    }
    CHECK(pool_->trim());
    CHECK(pool_->gauges().held == 0);
    pool_.reset();
    CHECK(pretend_bytes_held() == 0);
    CHECK(pretend_objects() == 0);
  }

  Pool& pool() { return *pool_; }

  Address allocate(size_t size, const Stream& stream, size_t alignment = kAlignment) {
    Piece* piece = pool_->try_allocate(size, alignment, stream.handle);
    if (!piece)
      piece = pool_->allocate(size, alignment, stream.handle, stream.is_anchored ? stream.life : nullptr);
    const Address data = piece->data;
    CHECK(data % alignment == 0);
    if (on_host) {
      *(Address*)data = data;
      ((char*)data)[std::max(size, sizeof data + 1) - 1] = 1;
    } else {
      pretend_launch(stream.handle, data, size);
    }
    const std::lock_guard lock(mutex_);
    const auto after = live_.lower_bound(data);
    CHECK(after == live_.end() || data + size <= after->first);
    CHECK(after == live_.begin() || std::prev(after)->first + std::prev(after)->second->requested <= data);
    live_[data] = piece;
    return data;
  }

  bool free_one(size_t choice) {
    std::unique_lock lock(mutex_);
    if (live_.empty()) return false;
    const auto block = live_.extract(std::next(live_.begin(), choice % live_.size()));
    lock.unlock();
    if (on_host) CHECK(*(Address*)block.key() == block.key());
    pool_->free(block.mapped());
    return true;
  }

  // On the host. The block keeps its mark, and overlaps no other.
  void resize_one(size_t choice, double factor) {
    const std::lock_guard lock(mutex_);
    if (live_.empty()) return;
    const auto block = std::next(live_.begin(), choice % live_.size());
    const size_t size = block->second->requested * factor + 2 * sizeof(Address);
    if (!pool_->resize(block->second, size)) return;
    ((char*)block->first)[size - 1] = 1;
    CHECK(std::next(block) == live_.end() || block->first + size <= std::next(block)->first);
  }

  // Only while no other thread is at work.
  void check_figures() {
    const size_t held = pool_->gauges().held;
    CHECK(held <= pool_->gauges().limit || setup_.kind == Kind::kCuda);
    if (!on_host) CHECK(held == pretend_bytes_held() || setup_.kind == Kind::kCuda);
    if (setup_.kind == Kind::kCuda || setup_.kind == Kind::kNone) return;
    size_t laid_out = 0, live = 0;
    for (const Extent& extent : pool_->layout()) {
      Address at = extent.address;
      for (const Extent::Part& part : extent.parts) {
        CHECK(std::exchange(at, at + part.size) == part.address);
        if (part.data) CHECK(live_.count(part.data) && ++live);
      }
      CHECK(at == extent.address + extent.size);
      laid_out += extent.size;
    }
    CHECK(laid_out == held && live == live_.size());
  }

  const bool on_host;

 private:
  const Setup setup_;
  std::unique_ptr<Pool> pool_;
  std::mutex mutex_;
  std::map<Address, Piece*> live_;
};

// One thread's random doings, on streams of every sort.
class User {
 public:
  User(Model& model, unsigned seed, size_t largest) : model_(model), random_(seed), largest_(largest) {
    if (!model.on_host)
      streams_.insert(
          streams_.end(),
          {{cu::kPerThreadStream}, Stream::create(true), Stream::create(true), Stream::create(false)});
  }
  ~User() {
    for (void* graph : graphs_) pretend_destroy_graph(graph);
  }

  void step() {
    const unsigned dice = random_() % 100;
    if (dice < 47) return allocate(streams_[random_() % streams_.size()]);
    if (dice < 90) return void(model_.free_one(random_()));
    if (dice < 91) return attempt([&] { model_.pool().trim(); });
    if (model_.on_host) return attempt([&] { model_.resize_one(random_(), random_() % 16 / 8.0); });
    if (dice < 95) return pretend_finish(streams_[random_() % streams_.size()].handle);
    if (dice < 98) return void(streams_[2 + random_() % 3] = Stream::create(random_() % 2));
    capture(streams_[1 + random_() % 4]);
  }

  std::map<Failure::Cause, int> failures;
  int successes = 0;

 private:
  template <class Work>
  void attempt(Work work) {
    try {
      work();
    } catch (const Failure& failure) {
      ++failures[failure.cause];
      CHECK((failure.cause == Failure::Cause::kExhausted) == (failure.status == cu::kOutOfMemory));
    }
  }

  void allocate(const Stream& stream) {
    const size_t size = std::pow(largest_, std::sqrt(std::uniform_real_distribution<>()(random_)));
    const size_t alignment = random_() % 8 ? kAlignment : size_t{1} << random_() % 22;
    attempt([&] { model_.allocate(size, stream, alignment), ++successes; });
  }

  void capture(const Stream& stream) {
    announce_capture(+1);
    pretend_begin_capture(stream.handle);
    for (int step = 0; step < 6; ++step) {
      allocate(random_() % 3 ? stream : streams_[0]);
      if (random_() % 2) model_.free_one(random_());
    }
    graphs_.push_back(pretend_end_capture(stream.handle));
    announce_capture(-1);
    if (graphs_.size() > 2) pretend_destroy_graph(graphs_.front()), graphs_.erase(graphs_.begin());
  }

  Model& model_;
  std::mt19937 random_;
  const size_t largest_;
  std::vector<Stream> streams_{1};
  std::vector<void*> graphs_;
};

// The host's pages are that much smaller.
size_t scaled(const Setup& setup, size_t size) { return setup.memory == Memory::kHost ? size / 32 : size; }

void one_thread(const Setup& setup) {
  int refused = 0;
  for (unsigned seed = 0; seed < 6; ++seed) {
    // A large card gives large pages; a small one, or a limit, gives refusals.
    pretend_set_capacity(seed % 3 == 0 ? 8 * kCapacity : kCapacity);
    Model model(setup, seed % 3 == 1 ? scaled(setup, kCapacity / 2) : Gauges::kNoLimit);
    User user(model, seed, scaled(setup, 160 * kMiB));
    for (int step = 0; step < 600; ++step) user.step(), model.check_figures();
    CHECK(user.successes > 100 && !user.failures[Failure::Cause::kOther]);
    refused += user.failures[Failure::Cause::kLimit] + user.failures[Failure::Cause::kExhausted];
  }
  CHECK(refused > 0);
}

void many_threads(const Setup& setup) {
  for (const bool poison : {false, true}) {
    const size_t largest = poison ? kMiB / 8 : scaled(setup, 48 * kMiB);
    Model model(setup, poison ? Gauges::kNoLimit : scaled(setup, kCapacity / 2), poison);
    std::atomic<int> successes{0};
    std::vector<std::thread> threads;
    for (unsigned seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&, seed] {
        User user(model, seed, largest);
        for (int step = 0; step < 500; ++step) user.step();
        CHECK(!user.failures[Failure::Cause::kOther]);
        successes += user.successes;
      });
    }
    for (std::thread& thread : threads) thread.join();
    CHECK(successes > 20);
    model.check_figures();
  }
}

// The same script again and again, with the driver failing one call later each time.
void each_call_fails(const Setup& setup) {
  if (setup.memory == Memory::kHost) return;
  pretend_set_capacity(4 * kCapacity);
  for (const int status : {cu::kOutOfMemory, kUnknownError}) {
    int reported = 0;
    for (int call = 1, left = 0; !left; ++call) {
      Model model(setup, 160 * kMiB);
      User user(model, 7, 40 * kMiB);
      pretend_fail(call, status);
      for (int step = 0; step < 36; ++step) user.step();
      left = pretend_countdown();
      pretend_fail(0, 0);
      model.check_figures();
      CHECK(status == cu::kOutOfMemory ? !user.failures[Failure::Cause::kOther]
                                       : !user.failures[Failure::Cause::kExhausted]);
      reported += user.failures[Failure::Cause::kOther];
    }
    CHECK(status == cu::kOutOfMemory || reported > 10);
  }
}

void lost_context(const Setup& setup) {
  if (setup.memory == Memory::kHost) return;
  Model model(setup);
  const Stream stream = Stream::create(true);
  for (const size_t size : {size_t{100}, kMiB, 9 * kMiB}) model.allocate(size, stream);
  pretend_lose_context(kIllegalAddress);
  try {
    model.allocate(64 * kMiB, {});
    CHECK(!"it was refused");
  } catch (const Failure& failure) {
    CHECK(failure.cause == Failure::Cause::kOther && failure.status == kIllegalAddress);
  }
  while (model.free_one(0)) {
  }
  pretend_lose_context(0);
}

void stream_order(const Setup& setup) {
  if (setup.memory != Memory::kDevice || setup.kind == Kind::kCuda || setup.kind == Kind::kNone) return;
  Model model(setup);
  const Stream first = Stream::create(true), second = Stream::create(true);
  const size_t events = pretend_events_recorded(), waits = pretend_synchronizations();
  const Address address = model.allocate(128 * kMiB, first);
  for (int round = 0; round < 10; ++round)
    CHECK(model.free_one(0) && model.allocate(128 * kMiB, first) == address);
  CHECK(model.free_one(0) && pretend_events_recorded() == events);

  CHECK(model.allocate(128 * kMiB, second) == address && pretend_events_recorded() == events + 1);
  model.free_one(0);
  pretend_finish(second.handle);
  CHECK(model.allocate(128 * kMiB, first) == address && pretend_events_recorded() == events + 1);
  CHECK(pretend_synchronizations() == waits);
}

void moves_without_waiting(const Setup& setup) {
  if (setup.memory != Memory::kDevice || setup.kind != Kind::kPaged) return;
  Model model(setup, 128 * kMiB);
  const Stream own = Stream::create(true);
  const size_t waits = pretend_synchronizations();
  model.allocate(48 * kMiB, own);
  model.allocate(16 * kMiB, own), model.allocate(48 * kMiB, own);
  CHECK(model.free_one(2) && model.free_one(0));
  model.allocate(112 * kMiB, own);
  model.check_figures();
  // The pages go back, over the mappings that they left behind.
  CHECK(model.free_one(1) && model.allocate(64 * kMiB, own) && model.allocate(48 * kMiB, own));
  CHECK(model.free_one(0) && model.allocate(16 * kMiB, own));
  CHECK(pretend_synchronizations() == waits);
}

// With no announcement, as when a library other than CuPy captures.
void unannounced_capture(const Setup& setup) {
  if (setup.memory == Memory::kHost) return;
  for (const bool is_anchored : {true, false}) {
    Model model(setup);
    const Stream stream = Stream::create(is_anchored);
    pretend_begin_capture(stream.handle);
    const Address temporary = model.allocate(64 * kMiB, stream);
    CHECK(model.free_one(0) && !model.pool().trim());
    void* graph = pretend_end_capture(stream.handle);
    model.pool().trim();
    CHECK(model.allocate(64 * kMiB, stream) != temporary && model.pool().gauges().held >= 128 * kMiB);
    pretend_destroy_graph(graph);
  }
}

void streams_are_let_go(const Setup& setup) {
  if (setup.memory == Memory::kHost) return;
  Model model(setup);
  std::vector<std::weak_ptr<void>> lives;
  for (int round = 0; round < 300; ++round) {
    const Stream stream = Stream::create(true);
    model.allocate(1000, stream), model.free_one(0);
    pretend_finish(stream.handle);
    lives.push_back(stream.life);
  }
  CHECK(std::count_if(lives.begin(), lives.end(), [](const auto& life) { return !life.expired(); }) <= 3);
}

}  // namespace

int main(int count, char** arguments) {
  const std::map<std::string, void (*)(const Setup&)> scenarios{
      {"one_thread", one_thread},
      {"many_threads", many_threads},
      {"each_call_fails", each_call_fails},
      {"lost_context", lost_context},
      {"stream_order", stream_order},
      {"moves_without_waiting", moves_without_waiting},
      {"unannounced_capture", unannounced_capture},
      {"streams_are_let_go", streams_are_let_go}};
  CHECK(count == 2);
  for (const Setup& setup : kSetups) {
    std::fprintf(stderr, "%s\n", setup.name);
    pretend_set_capacity(kCapacity);
    scenarios.at(arguments[1])(setup);
  }
}
