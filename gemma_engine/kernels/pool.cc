// A job is one word that all threads watch, from which each works out its own range of the tasks. It takes
// from the front of that, so that it reads memory in one long stream, and then steals from the backs of
// others' on its node. So posting a job costs the same for any number of threads.
//
// The caller waits for tasks, and not for threads. So a thread that the system has descheduled, as it will on
// cores shared with Ray, delays nobody unless it holds a task or is alone on its node.
#include "pool.h"

#include <sched.h>

#include <cfenv>
#include <memory>

#include "kernels.h"
#include "waiting.h"

namespace gemma {
namespace {

constexpr int kApart = 128;     // bytes between what different threads write: Intel fetches lines in pairs
constexpr int kTeam = 8;        // threads that count their finished tasks together
constexpr int kNeighbours = 8;  // ranges that a thread looks at in every job

// The hardware threads of the core that a thread is pinned to, or none.
class Core {
 public:
  Core(const int32_t* cpus, int most) : cpus_(cpus, std::find(cpus, cpus + most, -1)) {}

#ifdef __linux__
  void pin() const {
    if (cpus_.empty()) return;
    cpu_set_t set;
    CPU_ZERO(&set);
    for (int cpu : cpus_) CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
  }

  // Moves the caller here without pinning it, since threads that it starts would be pinned too.
  void visit() const {
    if (cpus_.empty() || std::count(cpus_.begin(), cpus_.end(), sched_getcpu())) return;
    cpu_set_t before;
    if (sched_getaffinity(0, sizeof before, &before)) return;
    pin();
    sched_setaffinity(0, sizeof before, &before);
  }
#else
  void pin() const {}
  void visit() const {}
#endif

 private:
  std::vector<int32_t> cpus_;
};

struct alignas(8) Job {
  uint32_t number = 0;
  int32_t tasks = 0;
};

// How many tasks have been claimed from each end of a thread's range. In a later job, none has.
struct alignas(8) Claims {
  uint32_t job = 0;
  uint16_t front = 0, back = 0;
};

template <class T>
struct alignas(kApart) Lone : std::atomic<T> {
  Lone() : std::atomic<T>(T{}) {}
};

// As gemma_engine/kernels/pool.py reads it.
struct JobProfile {
  double start, tasks, seconds, longest_task;
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Pool {
 public:
  int size() const { return nodes().back().threads.end; }
  const std::vector<Node>& nodes() const { return pretended_.empty() ? nodes_ : pretended_; }

  std::shared_lock<std::shared_mutex> keep() { return std::shared_lock(arrangement_); }

  void arrange(std::vector<Node> nodes, std::vector<Core> cores) {
    std::lock_guard no_kernel(arrangement_);
    stopping_ = true;
    posted_.notify();
    for (auto& worker : workers_) worker.join();
    workers_.clear();
    stopping_ = false;

    nodes_ = std::move(nodes);
    cores_ = std::move(cores);
    claims_ = std::vector<Lone<Claims>>(cores_.size());
    finished_ = std::vector<Lone<uint64_t>>((cores_.size() + kTeam - 1) / kTeam);
    job_ = Job{};
    all_tasks_ = 0;
    for (const Node& node : nodes_) {
      for (int self = std::max(1, node.threads.begin); self < node.threads.end; ++self)
        workers_.emplace_back([this, self, node] { serve(self, node.threads); });
    }
  }

  void run(int count, RangeTask task, const void* closure) {
    if (!pretended_.empty()) return run_timed(count, task, closure);
    if (count <= 1 || workers_.empty()) return task(closure, {0, count});
    std::lock_guard one_caller(caller_);
    cores_[0].visit();
    task_ = task;
    closure_ = closure;
    bodies_ = count;
    std::fegetenv(&float_mode_);
    const Job job{job_.load().number + 1, std::min(count, kMostTasks)};
    all_tasks_ += job.tasks;
    job_ = job;
    posted_.notify();
    work_until(0, nodes_[0].threads, all_finished_, [this] { return finished() == all_tasks_; });
  }

  void start_profile(int threads) {
    pretended_ = {{0, {0, threads}}};
    profile_.clear();
  }

  const std::vector<JobProfile>& end_profile() {
    pretended_.clear();
    return profile_;
  }

 private:
  void serve(int self, Range node) {
    cores_[self].pin();
    while (!stopping_) {
      const uint32_t number = job_.load().number;
      work_until(self, node, posted_, [&] { return job_.load().number != number || stopping_; });
    }
  }

  // Looking at a range costs a cache miss, so the distant ones are left for a job that drags on.
  template <class Condition>
  void work_until(int self, Range node, Signal& signal, const Condition& holds) {
    work(self, node, kNeighbours);
    if (spin_until(holds)) return;
    work(self, node, node.size());
    signal.await(holds);
  }

  void work(int self, Range node, int ranges) {
    const Job job = job_;
    for (int i = 0; i < std::min(ranges, node.size()); ++i) {
      const int owner = node.begin + (self - node.begin + i) % node.size();
      if (dealt(job, owner).size() == 0) continue;
      int done = 0;
      for (Range tasks; claim(owner, owner == self, tasks); done += tasks.size()) {
        // A job's fields may be read only while holding its tasks, which keeps its caller waiting.
        if (self) std::fesetenv(&float_mode_);  // XLA flushes denormals, and no bit may tell which thread ran
        task_(closure_, Range{0, bodies_}.cut(tasks.begin, tasks.end, job_.load().tasks));
      }
      if (done == 0) continue;
      finished_[self / kTeam] += done;
      all_finished_.notify();
    }
  }

  Range dealt(Job job, int thread) const {
    return Range{0, job.tasks}.cut(thread, thread + 1, cores_.size());
  }

  // Many tasks at first and few at last, so that all threads end together.
  //
  // The claims are read before the job. If they are still the same when they are exchanged, then that job has
  // open tasks, and so cannot have ended in between.
  bool claim(int owner, bool from_front, Range& claimed) {
    Claims seen = claims_[owner], next;
    do {
      const Job job = job_;
      next = seen.job == job.number ? seen : Claims{job.number};
      const Range all = dealt(job, owner), open{all.begin + next.front, all.end - next.back};
      if (open.size() <= 0) return false;
      const int size = std::max(1, open.size() / 3);
      claimed = from_front ? Range{open.begin, open.begin + size} : Range{open.end - size, open.end};
      (from_front ? next.front : next.back) += size;
    } while (!claims_[owner].compare_exchange_weak(seen, next));
    return true;
  }

  uint64_t finished() const {
    uint64_t total = 0;
    for (const auto& team : finished_) total += team;
    return total;
  }

  void run_timed(int count, RangeTask task, const void* closure) {
    if (count == 0) return;
    double start = now();
    JobProfile& job = profile_.emplace_back(JobProfile{start, double(count), 0, 0});
    for (int index = 0; index < count; ++index) {
      task(closure, {index, index + 1});
      const double end = now();
      job.longest_task = std::max(job.longest_task, end - start);
      start = end;
    }
    job.seconds = start - job.start;
  }

  // Only the callers'.
  std::shared_mutex arrangement_;
  std::mutex caller_;
  uint64_t all_tasks_ = 0;
  std::vector<JobProfile> profile_;

  // Only read, while there are jobs.
  alignas(kApart) std::vector<Node> nodes_{{0, {0, 1}}};
  std::vector<Node> pretended_;
  std::vector<Core> cores_;
  std::vector<std::thread> workers_;
  std::vector<Lone<Claims>> claims_;      // for each thread
  std::vector<Lone<uint64_t>> finished_;  // tasks of all jobs, for each team
  std::atomic<bool> stopping_{false};

  // One cache miss tells a worker all of a job.
  alignas(kApart) std::atomic<Job> job_{Job{}};
  RangeTask task_ = nullptr;
  const void* closure_ = nullptr;
  int bodies_ = 0;
  std::fenv_t float_mode_;

  alignas(kApart) Signal posted_;
  alignas(kApart) Signal all_finished_;
};

Pool& pool() {
  static Pool* const never_destroyed = new Pool;  // a step may still be running when the process exits
  return *never_destroyed;
}

}  // namespace

alignas(kApart) std::atomic<bool> has_progressed{false};

int threads() { return pool().size(); }
const std::vector<Node>& nodes() { return pool().nodes(); }
std::shared_lock<std::shared_mutex> keep_threads() { return pool().keep(); }
void run_job(int count, RangeTask task, const void* closure) { pool().run(count, task, closure); }

}  // namespace gemma

using namespace gemma;

// A row for each thread, those of a node together: the node, and then the CPUs to pin it to, or -1.
GEMMA_EXPORT void gemma_arrange_threads(const int32_t* table, int count, int width) {
  std::vector<Node> nodes;
  std::vector<Core> cores;
  for (int thread = 0; thread < count; ++thread, table += width) {
    if (nodes.empty() || nodes.back().id != table[0]) nodes.push_back({table[0], {thread, thread}});
    ++nodes.back().threads.end;
    cores.emplace_back(table + 1, width - 1);
  }
  pool().arrange(std::move(nodes), std::move(cores));
}

GEMMA_EXPORT uint32_t gemma_progress() {
  static std::atomic<uint32_t> changes{0};
  return changes += has_progressed.exchange(false);
}

// From here to the end, jobs are cut as for so many threads, but the caller runs and times every task.
GEMMA_EXPORT void gemma_start_profile(int threads) { pool().start_profile(threads); }

GEMMA_EXPORT const void* gemma_end_profile(int64_t* jobs) {
  const std::vector<JobProfile>& profile = pool().end_profile();
  *jobs = profile.size();
  return profile.data();
}
