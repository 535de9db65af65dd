/* The work of `monsoon bench wire` and `bench sparse`, done by ps-lite at its best. Compile it
 * against a copy of ps-lite; ps_lite.py does, and starts it once in each of ps-lite's roles.
 *
 *     ps_lite BYTES PIECES SECONDS               dense
 *     ps_lite ROWS PIECES SECONDS WIDTH BATCHES  sparse
 *
 * A round is a ZPushPull for each piece, all in flight together. The server does vectorised SGD,
 * and answers a dense piece straight from its weights. Keys are sorted before the clock starts. The
 * one worker checks its results, and prints its figures as JSON. */
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <unordered_map>
#include <vector>

#include "ps/ps.h"

namespace {

using Clock = std::chrono::steady_clock;
using Pairs = ps::KVPairs<float>;

struct Work {
    size_t keys, width; /* of a round; a dense piece is one key */
    size_t pieces, batches;
    double seconds;
    bool is_sparse;
};

void descend(size_t count, const float *__restrict gradient, float *__restrict weights) {
    for (size_t i = 0; i < count; i++) weights[i] -= 0.5f * gradient[i];
}

class Store {
  public:
    explicit Store(const Work &work)
        : work_(work), weights_(work.batches * work.keys * work.width) {
        rows_.reserve(work.batches * work.keys);
    }

    void answer(const ps::KVMeta &meta, const Pairs &request, ps::KVServer<float> *server) {
        size_t width = work_.width;
        Pairs reply;
        reply.keys = request.keys;
        if (work_.is_sparse) {
            size_t count = request.vals.size();
            reply.vals.reset(new float[count], count, [](float *values) { delete[] values; });
        }
        /* Looking all rows up first lets their cache misses overlap. */
        found_.clear();
        for (ps::Key key : request.keys) found_.push_back(find(key));
        for (size_t i = 0; i < found_.size(); i++) {
            descend(width, request.vals.data() + i * width, found_[i]);
            if (work_.is_sparse)
                std::memcpy(reply.vals.data() + i * width, found_[i], width * sizeof(float));
            else
                reply.vals = ps::SArray<float>(found_[i], width);
        }
        server->Response(meta, reply);
    }

  private:
    float *find(ps::Key key) {
        float *&row = rows_[key];
        if (!row) row = weights_.data() + (rows_.size() - 1) * work_.width;
        return row;
    }

    Work work_;
    std::vector<float> weights_;
    std::unordered_map<ps::Key, float *> rows_;
    std::vector<float *> found_;
};

/* Distinct, and in no pattern. */
ps::Key key_of(uint64_t index) {
    uint64_t key = (index + 1) * 0x9e3779b97f4a7c15ULL;
    return key ^ key >> 29;
}

class Driver {
  public:
    explicit Driver(const Work &work)
        : work_(work), worker_(0, 0), gradients_(work.keys * work.width),
          weights_(work.keys * work.width) {
        for (size_t i = 0; i < gradients_.size(); i++) gradients_[i] = float(i % 61) * -2;
        for (size_t batch = 0; batch < work.batches; batch++) {
            ps::SArray<ps::Key> keys(work.keys);
            for (size_t i = 0; i < work.keys; i++) keys[i] = key_of(batch * work.keys + i);
            std::sort(keys.begin(), keys.end());
            batches_.push_back(keys);
        }
        for (size_t piece = 0; piece < work.pieces; piece++)
            pulled_.push_back(
                weights_.segment(start(piece) * work.width, start(piece + 1) * work.width));
    }

    void round(size_t number) {
        requests_.clear();
        for (size_t piece = 0; piece < work_.pieces; piece++) {
            size_t first = start(piece), end = start(piece + 1);
            requests_.push_back(worker_.ZPushPull(
                batches_[number % work_.batches].segment(first, end),
                gradients_.segment(first * work_.width, end * work_.width), &pulled_[piece]));
        }
        for (int request : requests_) worker_.Wait(request);
    }

    /* This also makes every row. */
    bool verify() {
        for (size_t number = 0; number < 2 * work_.batches; number++) {
            round(number);
            float pushes = float(1 + number / work_.batches);
            for (size_t i = 0; i < weights_.size(); i++)
                if (weights_[i] != pushes * float(i % 61)) return false;
        }
        return true;
    }

    void measure() {
        std::vector<double> times_us;
        Clock::time_point first = Clock::now(), latest = first;
        double seconds = 0;
        while (seconds < work_.seconds) {
            round(times_us.size());
            Clock::time_point now = Clock::now();
            times_us.push_back(std::chrono::duration<double, std::micro>(now - latest).count());
            latest = now;
            seconds = std::chrono::duration<double>(now - first).count();
        }
        std::sort(times_us.begin(), times_us.end());
        double rate = double(times_us.size()) / seconds;
        std::printf("{\"gb_per_second\": %g, \"rounds_per_second\": %g, \"p50_us\": %g}\n",
                    rate * 2 * double(weights_.size() * sizeof(float)) / 1e9, rate,
                    times_us[times_us.size() / 2]);
        std::fflush(stdout);
    }

  private:
    size_t start(size_t piece) const {
        return work_.keys * piece / work_.pieces;
    }

    Work work_;
    ps::KVWorker<float> worker_;
    ps::SArray<float> gradients_, weights_;
    std::vector<ps::SArray<ps::Key>> batches_;
    std::vector<ps::SArray<float>> pulled_;
    std::vector<int> requests_;
};

bool parse(int argc, char **argv, Work *work) {
    if (argc != 4 && argc != 6) return false;
    size_t size = std::strtoull(argv[1], nullptr, 10), pieces = std::strtoull(argv[2], nullptr, 10);
    if (pieces == 0) return false;
    *work = Work{pieces, size / sizeof(float) / pieces, pieces,
                 1,      std::strtod(argv[3], nullptr), argc == 6};
    if (work->is_sparse) {
        work->keys = size;
        work->width = std::strtoull(argv[4], nullptr, 10);
        work->batches = std::strtoull(argv[5], nullptr, 10);
    }
    return work->keys >= pieces && work->width > 0 && work->batches > 0 && work->seconds > 0;
}

} // namespace

int main(int argc, char **argv) {
    Work work{};
    if (!parse(argc, argv, &work)) {
        std::fputs("Usage: ps_lite BYTES PIECES SECONDS | ROWS PIECES SECONDS WIDTH BATCHES\n",
                   stderr);
        return 2;
    }
    ps::Start(0);
    bool is_right = true;
    if (ps::IsServer()) {
        Store store(work);
        ps::KVServer<float> server(0);
        server.set_request_handle(
            [&store](const ps::KVMeta &meta, const Pairs &request, ps::KVServer<float> *self) {
                store.answer(meta, request, self);
            });
        ps::Postoffice::Get()->Barrier(0, ps::kServerGroup + ps::kWorkerGroup);
        ps::Postoffice::Get()->Barrier(0, ps::kServerGroup + ps::kWorkerGroup);
    } else if (ps::IsWorker()) {
        Driver driver(work);
        ps::Postoffice::Get()->Barrier(0, ps::kServerGroup + ps::kWorkerGroup);
        is_right = driver.verify();
        if (is_right) driver.measure();
        ps::Postoffice::Get()->Barrier(0, ps::kServerGroup + ps::kWorkerGroup);
    }
    ps::Finalize(0, true);
    if (!is_right) std::fputs("ps-lite returned wrong weights\n", stderr);
    return is_right ? 0 : 1;
}
