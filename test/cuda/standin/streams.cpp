/* Streams, events and graphs. Nothing runs until the host waits, and then only streams and events
 * order it. A graph is the list of calls that were captured, played again on lanes of its own. */
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "standin.hpp"

namespace standin {

struct lane;

/* Reached when `on` has run `count` items. */
struct mark {
    std::shared_ptr<lane> on;
    size_t count = 0;
    bool is_reached() const;
};

struct item {
    mark awaited;
    std::function<void()> work;
};

struct lane : std::enable_shared_from_this<lane> {
    explicit lane(int stream_number) : rank(stream_number) {}
    int rank;
    std::deque<item> items;
    size_t done = 0;
    mark end() {
        return {shared_from_this(), done + items.size()};
    }
};

bool mark::is_reached() const {
    return !on || on->done >= count;
}

/* For each stream, how many of its captured nodes are known to come earlier. */
using history = std::map<cudaStream_t, size_t>;

struct step {
    enum { WORK, EDGE_FROM, EDGE_TO, EXTERNAL_RECORD } kind;
    int rank;
    cudaEvent_t event;
    std::function<void()> work;
};

} // namespace standin

using namespace standin;

struct CUstream_st {
    std::shared_ptr<lane> own;
};

struct CUevent_st {
    bool has_timing;
    mark recorded = {};
    std::shared_ptr<long> time = {};
    int capture_number = 0; /* if it was last recorded in one */
    history captured = {};
};

struct CUgraph_st {
    int origin_rank;
    std::vector<step> steps = {};
};

struct CUgraphExec_st : CUgraph_st {};

namespace standin {

static std::set<std::shared_ptr<lane>> busy_lanes;
static long clock_ticks;
static cudaError_t fault;

static struct {
    int number;
    cudaStream_t origin; /* NULL between captures */
    bool is_spoilt;
    std::map<cudaStream_t, history> members;
    CUgraph_st graph;
} capture;

static void push(const std::shared_ptr<lane> &on, item next) {
    on->items.push_back(std::move(next));
    busy_lanes.insert(on);
}

static void run_next(std::shared_ptr<lane> on) {
    item next = std::move(on->items.front());
    on->items.pop_front();
    if (on->items.empty()) busy_lanes.erase(on);
    if (next.work) next.work();
    on->done++;
}

static void run_until(mark goal) {
    while (!goal.is_reached()) {
        run_until(goal.on->items.front().awaited);
        run_next(goal.on);
    }
}

static void run_all_latest_streams_first() {
    while (!busy_lanes.empty()) {
        std::shared_ptr<lane> best;
        for (const auto &other : busy_lanes)
            if (other->items.front().awaited.is_reached() && (!best || other->rank > best->rank))
                best = other;
        run_next(best);
    }
}

static cudaError_t wait_for(const mark *goal) {
    if (cudaError_t status = forbid_in_capture()) return status;
    if (busy_lanes.empty()) return fault;
    open_device_memory(true);
    if (goal && !is_eager())
        run_until(*goal);
    else
        run_all_latest_streams_first();
    open_device_memory(false);
    return fault;
}

cudaError_t finish_everything() {
    return wait_for(nullptr);
}

bool is_capturing() {
    return capture.origin;
}

static cudaError_t spoil(cudaError_t status) {
    capture.is_spoilt = true;
    return status;
}

cudaError_t forbid_in_capture() {
    return is_capturing() ? spoil(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

static bool is_captured(cudaStream_t stream) {
    if (!stream) die("the default stream was used");
    return capture.members.count(stream);
}

static cudaError_t add_step(cudaStream_t stream, step next) {
    next.rank = stream->own->rank;
    if (next.kind == step::WORK || next.kind == step::EXTERNAL_RECORD)
        capture.members[stream][stream]++;
    if (capture.members.size() > 1 && refuses("capture")) /* once a second stream has joined */
        return spoil(cudaErrorStreamCaptureUnsupported);
    capture.graph.steps.push_back(std::move(next));
    return capture.is_spoilt ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t queue(cudaStream_t stream, std::function<void()> work, int cost) {
    auto timed = [work = std::move(work), cost, is_skipped = is_dry()] {
        if (!is_skipped && !fault) work();
        clock_ticks += cost;
    };
    if (is_captured(stream)) return add_step(stream, {step::WORK, 0, nullptr, timed});
    if (is_capturing()) die("work was queued on a stream that has not joined the capture");
    push(stream->own, {{}, timed});
    return fault;
}

static void record(cudaEvent_t event, const std::shared_ptr<lane> &on) {
    event->capture_number = 0;
    event->time = std::make_shared<long>();
    push(on, {{}, [time = event->time] { *time = clock_ticks; }});
    event->recorded = on->end();
}

} // namespace standin

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned, int) {
    STANDIN_CALL();
    static int count;
    *out = new CUstream_st{std::make_shared<lane>(count++)};
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    STANDIN_CALL();
    mark end = stream->own->end();
    return wait_for(&end);
}

cudaError_t cudaDeviceSynchronize() {
    STANDIN_CALL();
    return finish_everything();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
    STANDIN_CALL();
    *out = new CUevent_st{!(flags & cudaEventDisableTiming)};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    trace("cudaEventRecord");
    bool is_external = flags & cudaEventRecordExternal;
    if (!is_captured(stream)) {
        if (is_external) return cudaErrorIllegalState;
        record(event, stream->own);
        return fault;
    }
    if (is_external) return add_step(stream, {step::EXTERNAL_RECORD, 0, event, {}});
    event->capture_number = capture.number;
    event->captured = capture.members[stream];
    return add_step(stream, {step::EDGE_FROM, 0, event, {}});
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecordWithFlags(event, stream, cudaEventRecordDefault);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    STANDIN_CALL();
    if (is_capturing() && event->capture_number == capture.number) {
        history &known = capture.members[stream];
        for (const auto &[other, count] : event->captured)
            known[other] = std::max(known[other], count);
        return add_step(stream, {step::EDGE_TO, 0, event, {}});
    }
    if (is_captured(stream)) return spoil(cudaErrorStreamCaptureIsolation);
    if (event->capture_number) return cudaErrorCapturedEvent;
    push(stream->own, {event->recorded, {}});
    return fault;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    STANDIN_CALL();
    return event->capture_number ? cudaErrorCapturedEvent : wait_for(&event->recorded);
}

cudaError_t cudaEventElapsedTime(float *elapsed_ms, cudaEvent_t start, cudaEvent_t end) {
    for (cudaEvent_t event : {start, end}) {
        if (!event->has_timing || !event->time) return cudaErrorInvalidResourceHandle;
        if (!event->recorded.is_reached()) return cudaErrorNotReady;
    }
    *elapsed_ms = (float)(*end->time - *start->time) / 1000;
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    STANDIN_CALL();
    if (!stream || is_capturing()) return cudaErrorIllegalState;
    if (mode != cudaStreamCaptureModeThreadLocal) die("only thread-local capture is modelled");
    capture = {capture.number + 1, stream, false, {{stream, {}}}, {stream->own->rank}};
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *out) {
    STANDIN_CALL();
    if (stream != capture.origin) return cudaErrorStreamCaptureUnmatched;
    cudaError_t status = capture.is_spoilt ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
    for (auto &[member, known] : capture.members)
        if (!status && capture.members[stream][member] < known[member])
            status = cudaErrorStreamCaptureUnjoined;
    *out = status ? nullptr : new CUgraph_st(std::move(capture.graph));
    capture.origin = nullptr;
    capture.members.clear();
    return status;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long) {
    if (refuses("graphs")) return cudaErrorNotSupported;
    size_t nodes = 0;
    for (const step &next : graph->steps) nodes += next.kind == step::WORK;
    trace("cudaGraphInstantiate " + std::to_string(nodes));
    *out = new CUgraphExec_st{*graph};
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) {
    return forbid_in_capture();
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    STANDIN_CALL();
    if (cudaError_t status = forbid_in_capture()) return status;
    static long launches;
    if (++launches == std::stol(setting("FAULT_AT", "0")))
        push(stream->own, {{}, [] { fault = cudaErrorIllegalAddress; }});
    std::map<int, std::shared_ptr<lane>> lanes = {{graph->origin_rank, stream->own}};
    std::map<cudaEvent_t, mark> edges;
    for (const step &next : graph->steps) {
        std::shared_ptr<lane> &on = lanes[next.rank];
        if (!on) on = std::make_shared<lane>(next.rank);
        switch (next.kind) {
        case step::WORK: push(on, {{}, next.work}); break;
        case step::EDGE_FROM: edges[next.event] = on->end(); break;
        case step::EDGE_TO: push(on, {edges[next.event], {}}); break;
        case step::EXTERNAL_RECORD: record(next.event, on); break;
        }
    }
    return fault;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
    delete graph;
    return cudaSuccess;
}
