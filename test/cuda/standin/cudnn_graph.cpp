/* cuDNN's graph API. Every call goes on to the real library, with a description of the GPU in place
 * of the handle, so it is the real one that accepts a graph, ranks engines and builds plans. Only
 * executing is ours, from the attributes that were noted on the way. */
#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "convolution.hpp"
#include "real_cudnn.hpp"

using namespace standin;
using descriptor = cudnnBackendDescriptor_t;

namespace {

struct notes {
    cudnnBackendDescriptorType_t type;
    std::map<cudnnBackendAttributeName_t, std::string> attributes = {};
    bool has_run = false;
};

std::map<descriptor, notes> noted;

template <typename Value> std::vector<Value> list(descriptor of, cudnnBackendAttributeName_t name) {
    const std::string &bytes = noted.at(of).attributes.at(name);
    std::vector<Value> values(bytes.size() / sizeof(Value));
    memcpy(values.data(), bytes.data(), bytes.size());
    return values;
}

template <typename Value> Value one(descriptor of, cudnnBackendAttributeName_t name) {
    return list<Value>(of, name).at(0);
}

void note(descriptor on, cudnnBackendAttributeName_t name, const void *values, size_t bytes) {
    noted.at(on).attributes[name].assign((const char *)values, bytes);
}

size_t size_of(cudnnBackendAttributeType_t type) {
    switch (type) {
    case CUDNN_TYPE_BOOLEAN: return sizeof(bool);
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR: return 8;
    default: return 4;
    }
}

descriptor gpu_description() {
    static std::map<const model *, descriptor> made;
    const model &gpu = current_gpu();
    descriptor &description = made[&gpu];
    if (description) return description;
    char json[1024];
    int length = snprintf(
        json, sizeof json,
        R"({"deviceVer":%d,"deviceName":"%s","multiProcessorCount":%d,"warpSize":32,)"
        R"("regsPerBlock":65536,"maxSharedMemoryPerBlock":49152,"maxSharedMemoryPerBlockOptin":%d,)"
        R"("reservedSharedMemoryPerBlock":1024,"maxRegistersPerSM":65536,"maxCtasPerSM":32,)"
        R"("maxThreadsPerBlock":1024,"maxThreadsPerSM":2048,"pciDeviceId":0,"isTccDriver":0,)"
        R"("supportCoopLaunch":1,"l2CacheSize":%d,"smClockRateKHz":1500000,)"
        R"("memClockRateKHz":2000000,"maxGridSize":[2147483647,65535,65535],)"
        R"("maxBlockSize":[1024,1024,64],"totalGlobalMem":%zu,"cudaDeviceId":0,"driverVer":13000})",
        gpu.capability * 10, gpu.name, gpu.multiprocessors, gpu.shared_kb << 10, gpu.cache_mb << 20,
        gpu.memory_mb << 20);
    if (REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &description) ||
        REAL(cudnnBackendSetAttribute)(description, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                       CUDNN_TYPE_CHAR, length, json) ||
        REAL(cudnnBackendFinalize)(description))
        die("cuDNN refuses the description of the GPU");
    return description;
}

cudnnStatus_t describe_gpu(descriptor to, cudnnBackendAttributeName_t name) {
    descriptor description = gpu_description();
    return REAL(cudnnBackendSetAttribute)(to, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &description);
}

template <size_t size>
std::array<int64_t, size> padded(const std::vector<int64_t> &values, int64_t filler) {
    std::array<int64_t, size> all;
    all.fill(filler);
    std::copy(values.begin(), values.end(), all.begin());
    return all;
}

tensor tensor_of(descriptor layout, descriptor pack) {
    std::vector<int64_t> ids = list<int64_t>(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto id = std::find(ids.begin(), ids.end(), one<int64_t>(layout, CUDNN_ATTR_TENSOR_UNIQUE_ID));
    if (id == ids.end()) die("a variant pack lacks a tensor");
    tensor t = {list<void *>(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(id - ids.begin()),
                one<cudnnDataType_t>(layout, CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16,
                padded<5>(list<int64_t>(layout, CUDNN_ATTR_TENSOR_DIMENSIONS), 1),
                padded<5>(list<int64_t>(layout, CUDNN_ATTR_TENSOR_STRIDES), 1)};
    if ((uintptr_t)t.data % one<int64_t>(layout, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT))
        die("a tensor is less aligned than its descriptor says");
    size_t span = 1;
    for (int axis = 0; axis < 5; axis++) span += (t.dims[axis] - 1) * t.strides[axis];
    require_device_memory(t.data, span * (t.is_bf16 ? 2 : 4), "a convolution's tensor");
    return t;
}

/* Returns the chain's result. */
descriptor read_pointwise(const std::vector<descriptor> &operations, descriptor value,
                          descriptor pack, convolution &c) {
    for (size_t i = 1; i < operations.size(); i++) {
        descriptor operation = operations[i];
        auto mode = one<cudnnPointwiseMode_t>(
            one<descriptor>(operation, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR),
            CUDNN_ATTR_POINTWISE_MODE);
        if (one<descriptor>(operation, CUDNN_ATTR_OPERATION_POINTWISE_XDESC) != value ||
            !one<char>(value, CUDNN_ATTR_TENSOR_IS_VIRTUAL) || c.relu)
            die("only a chain of convolution, bias and ReLU is modelled");
        c.relu = mode == CUDNN_POINTWISE_RELU_FWD;
        if (mode == CUDNN_POINTWISE_ADD)
            c.bias =
                tensor_of(one<descriptor>(operation, CUDNN_ATTR_OPERATION_POINTWISE_BDESC), pack);
        value = one<descriptor>(operation, CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    }
    return value;
}

convolution read_graph(descriptor graph, descriptor pack) {
    auto operations = list<descriptor>(graph, CUDNN_ATTR_OPERATIONGRAPH_OPS);
    descriptor operation = operations[0];
    cudnnBackendDescriptorType_t type = noted.at(operation).type;
    convolution c = {};
    c.direction = type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR ? c.FORWARD
                  : type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR
                      ? c.DATA_GRADIENT
                      : c.FILTER_GRADIENT;
#define BY_DIRECTION(forward, data, filter)                                                        \
    std::array{CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_##forward,                                 \
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_##data,                                   \
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_##filter}[c.direction]
    c.alpha = one<float>(operation, BY_DIRECTION(ALPHA, ALPHA, ALPHA));
    c.beta = one<float>(operation, BY_DIRECTION(BETA, BETA, BETA));
    c.x = tensor_of(one<descriptor>(operation, BY_DIRECTION(X, DX, X)), pack);
    c.w = tensor_of(one<descriptor>(operation, BY_DIRECTION(W, W, DW)), pack);
    descriptor y = one<descriptor>(operation, BY_DIRECTION(Y, DY, DY));
    c.y = tensor_of(read_pointwise(operations, y, pack, c), pack);
    descriptor window = one<descriptor>(operation, BY_DIRECTION(CONV_DESC, CONV_DESC, CONV_DESC));
    if (one<cudnnConvolutionMode_t>(window, CUDNN_ATTR_CONVOLUTION_CONV_MODE) !=
        CUDNN_CROSS_CORRELATION)
        die("only cross-correlation is modelled");
    c.pad = padded<3>(list<int64_t>(window, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS), 0);
    c.stride = padded<3>(list<int64_t>(window, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES), 1);
    c.dilation = padded<3>(list<int64_t>(window, CUDNN_ATTR_CONVOLUTION_DILATIONS), 1);
    return c;
}

struct engine_facts {
    int64_t id = 0;
    bool uses_tensor_cores = false, is_deterministic = true, keeps_nan = false;

    explicit engine_facts(descriptor configuration) {
        descriptor engine;
        cudnnBackendNumericalNote_t all[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
        int64_t count;
        auto get = REAL(cudnnBackendGetAttribute);
        if (REAL(cudnnBackendCreateDescriptor)(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine) ||
            get(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                &count, &engine) ||
            get(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64, 1, &count, &id) ||
            get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, std::size(all),
                &count, all))
            die("cuDNN does not describe a plan's engine");
        uses_tensor_cores = std::count(all, all + count, CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
        is_deterministic = !std::count(all, all + count, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
        keeps_nan = std::count(all, all + count, CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP);
        REAL(cudnnBackendDestroyDescriptor)(engine);
    }
};

} // namespace

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, descriptor *out) {
    cudnnStatus_t status = REAL(cudnnBackendCreateDescriptor)(type, out);
    if (!status) noted[*out] = {type};
    return status;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(descriptor target) {
    noted.erase(target);
    return REAL(cudnnBackendDestroyDescriptor)(target);
}

cudnnStatus_t cudnnBackendSetAttribute(descriptor target, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    note(target, name, values, count * size_of(type));
    if (name == CUDNN_ATTR_OPERATIONGRAPH_HANDLE) return CUDNN_STATUS_SUCCESS;
    if (name == CUDNN_ATTR_EXECUTION_PLAN_HANDLE)
        return describe_gpu(target, CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP);
    if (name == CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH)
        describe_gpu(target, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP);
    return REAL(cudnnBackendSetAttribute)(target, name, type, count, values);
}

cudnnStatus_t cudnnBackendFinalize(descriptor target) {
    if (noted.at(target).type == CUDNN_BACKEND_TENSOR_DESCRIPTOR && refuses("channels-last") &&
        list<int64_t>(target, CUDNN_ATTR_TENSOR_STRIDES).back() != 1)
        return CUDNN_STATUS_NOT_SUPPORTED;
    if (noted.at(target).type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
        auto operations = list<descriptor>(target, CUDNN_ATTR_OPERATIONGRAPH_OPS);
        auto &attributes = noted.at(operations[0]).attributes;
        auto beta = CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA;
        bool is_fused = operations.size() > 1 ||
                        (attributes.count(beta) && one<float>(operations[0], beta) != 0);
        if (refuses("convolution") || (is_fused && refuses("fusion")))
            return CUDNN_STATUS_NOT_SUPPORTED;
    }
    if (noted.at(target).type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
        trace("cudnnBackendFinalize plan");
        if (forbid_in_capture()) return CUDNN_STATUS_EXECUTION_FAILED_CUDART;
    }
    return REAL(cudnnBackendFinalize)(target);
}

/* A configuration that the heuristics fill in is noted as belonging to their graph. */
cudnnStatus_t cudnnBackendGetAttribute(descriptor source, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
    for (int64_t i = 0; name == CUDNN_ATTR_ENGINEHEUR_RESULTS && i < room; i++) {
        descriptor graph = one<descriptor>(source, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
        note(((descriptor *)values)[i], CUDNN_ATTR_ENGINE_OPERATION_GRAPH, &graph, sizeof graph);
    }
    return REAL(cudnnBackendGetAttribute)(source, name, type, room, count, values);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, descriptor plan, descriptor pack) {
    if (!noted.at(plan).has_run && forbid_in_capture()) return CUDNN_STATUS_EXECUTION_FAILED_CUDART;
    noted.at(plan).has_run = true;
    descriptor configuration = one<descriptor>(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    convolution c =
        read_graph(one<descriptor>(configuration, CUDNN_ATTR_ENGINE_OPERATION_GRAPH), pack);
    engine_facts engine(configuration);
    c.is_tf32 = engine.uses_tensor_cores && !c.x.is_bf16;
    c.keeps_nan = engine.keeps_nan;
    trace(std::string("cudnnBackendExecute") + (c.bias || c.relu ? " fused" : "") +
          (c.x.is_bf16 ? " bf16"
           : c.is_tf32 ? " tf32"
                       : " f32") +
          (engine.is_deterministic ? "" : " nondeterministic"));

    int64_t count, bytes;
    if (cudnnStatus_t status = REAL(cudnnBackendGetAttribute)(
            plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &count, &bytes))
        return status;
    void *workspace = one<void *>(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
    if (bytes) require_device_memory(workspace, bytes, "a plan's workspace");
    auto work = [=] {
        memset(workspace, 0xff, std::min<int64_t>(bytes, 1 << 16));
        c.run();
    };
    /* Any cost will do that makes different engines win for different layers. */
    return queue_for(handle, work, 1 + (int)((engine.id + 1) * (c.w.dims[0] + c.x.dims[2]) % 7));
}
