#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cpu/cpu.h"
#include "kernels/reference/reference.h"
#include "lib/base/memory.h"
#include "lib/base/process.h"

/* oneDNN has asked the processor, and obeys ONEDNN_MAX_CPU_ISA, which thus governs us too. */
static const struct mn_simd *best_simd(void) {
#ifdef __x86_64__
    unsigned isa = dnnl_get_effective_cpu_isa();
    if ((isa & dnnl_cpu_isa_avx512_core) == dnnl_cpu_isa_avx512_core) return &mn_simd_avx512;
    if ((isa & dnnl_cpu_isa_avx2) == dnnl_cpu_isa_avx2) return &mn_simd_avx2;
#endif
    return &mn_simd_baseline;
}

/* oneDNN runs inside the thread pool's shares. OpenMP's settings belong to the calling thread. */
static void confine_onednn(void) {
    omp_set_dynamic(0);
    omp_set_num_threads(1);
}

static int choose(struct mn_device *device, const struct mn_op *op, struct mn_kernel *kernel,
                  struct mn_error *err) {
    const struct mn_cpu *cpu = (struct mn_cpu *)device;
    if (cpu->simd->choose(op, cpu->host.threads, kernel)) return MN_OK;
    switch (op->kind) {
    case MN_OP_GEMM: kernel->run = mn_dnnl_gemm; break;
    case MN_OP_POOL: kernel->run = mn_reference_pool; break; /* stochastic */
    case MN_OP_TOP_K: kernel->run = mn_reference_top_k; break;
    case MN_OP_GATHER: kernel->run = mn_reference_gather; break;
    case MN_OP_SCATTER: kernel->run = mn_reference_scatter; break;
    case MN_OP_CHECK: kernel->run = mn_reference_check; break;
    default: return mn_split_convolution(cpu, op, kernel, err);
    }
    return MN_OK;
}

static void close_cpu(struct mn_device *device) {
    struct mn_cpu *cpu = (struct mn_cpu *)device;
    mn_thread_pool_free(cpu->host.thread_pool);
    if (cpu->engine) dnnl_engine_destroy(cpu->engine);
    mn_host_device_clear(&cpu->host);
    free(cpu);
}

static int open_cpu(const struct mn_device_config *config, struct mn_device **out,
                    struct mn_error *err) {
    struct mn_cpu *cpu = mn_alloc(1, sizeof *cpu);
    cpu->host.device.backend = &mn_cpu_backend;
    cpu->host.threads = config->threads > 0 ? config->threads : mn_core_count();
    cpu->host.thread_pool = mn_thread_pool_new(cpu->host.threads, MN_IDLE_SPINS, confine_onednn);
    cpu->host.choose = choose;
    cpu->simd = best_simd();
    const dnnl_version_t *version = dnnl_version();
    snprintf(cpu->host.device.description, sizeof cpu->host.device.description,
             "CPU (oneDNN %d.%d.%d, %s, %d thread%s)", version->major, version->minor,
             version->patch, cpu->simd->name, cpu->host.threads, cpu->host.threads == 1 ? "" : "s");
    dnnl_status_t status = dnnl_engine_create(&cpu->engine, dnnl_cpu, 0);
    if (status == dnnl_success)
        *out = &cpu->host.device;
    else
        close_cpu(&cpu->host.device);
    return mn_dnnl_check(status, "start", err);
}

static int load(struct mn_device *device, const struct mn_program *program,
                struct mn_executable **out, struct mn_error *err) {
    confine_onednn();
    return mn_host_load(device, program, out, err);
}

static int run(struct mn_executable *executable, const struct mn_step *step, struct mn_fault *fault,
               struct mn_error *err) {
    confine_onednn();
    return mn_host_run(executable, step, fault, err);
}

const struct mn_backend mn_cpu_backend = {
    .open = open_cpu, .close = close_cpu, .load = load, .unload = mn_host_unload, .run = run};
